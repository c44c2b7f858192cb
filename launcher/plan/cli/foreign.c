/* The flags of torchrun and `accelerate launch`. Each keeps its meaning or is refused by name. */
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/words.h"
#include "launcher/base/support.h"
#include "launcher/net/endpoint.h"
#include "launcher/plan/cli/accelerate.h"
#include "launcher/plan/cli/torchrun.h"

enum { TORCHRUN_RENDEZVOUS_PORT = 29400 };

/* For what is always so here. The flag's `help` says why. */
static int already_so(const struct flag_use *use) {
    (void)use;
    return 0;
}

static int switch_on(const struct flag_use *use) {
    return flag_set(use, use->flag->target, "true");
}

static int set_in_case(const struct flag_use *use, int (*to_case)(int)) {
    char *value = in_case(use->value, to_case);
    int result = flag_set(use, use->flag->target, value);
    free(value);
    return result;
}

static int set_upper(const struct flag_use *use) {
    return set_in_case(use, toupper);
}

static int set_precision(const struct flag_use *use) {
    return same_name(use->value, "fp8") ? accelerate_take_flag(use) : set_in_case(use, tolower);
}

static int set_threads(const struct flag_use *use) {
    if (use->value[strspn(use->value, "0123456789")] || strtol(use->value, NULL, 10) < 1)
        return fail(use->fault, "%s needs a number from 1 up, not \"%.80s\"", use->typed,
                    use->value);
    return flag_set_target(use);
}

static int set_processes_per_node(const struct flag_use *use) {
    use->request->is_torchruns = true;
    if (flag_set(use, "launch.rank_variables", "always") < 0)
        return -1;
    const struct hardware *hardware = use->request->hardware;
    bool has_gpus = hardware_visible_gpus(hardware, &use->request->settings) > 0;
    if (same_name(use->value, "gpu") && !has_gpus)
        return fail(use->fault, "%s gpu: no GPU is visible", use->typed);
    char cores[16];
    snprintf(cores, sizeof cores, "%d", hardware->cores);
    if (same_name(use->value, "cpu") || (same_name(use->value, "auto") && !has_gpus))
        return flag_set(use, "launch.workers", cores);
    return flag_set(use, "launch.workers", same_name(use->value, "gpu") ? "auto" : use->value);
}

static int set_endpoint(const struct flag_use *use) {
    /* Port 0 is a free one, which only a single machine can ask for. */
    if (ends_with(use->value, ":0"))
        return flag_set(use, "cluster.nodes", "1");
    struct endpoint endpoint;
    if (endpoint_parse(use->value, TORCHRUN_RENDEZVOUS_PORT, &endpoint, use->fault) < 0)
        return fail(use->fault, "%s: %s", use->typed, use->fault->text);
    char port[16];
    snprintf(port, sizeof port, "%d", endpoint.port);
    if (flag_set(use, "launch.master_addr", endpoint.host) < 0)
        return -1;
    return ends_with(use->value, port) ? flag_set_port_to(use, port) : 0;
}

static int set_total_processes(const struct flag_use *use) {
    use->request->workers_are_total = true;
    if (!use->request->expects_gpus && flag_set(use, "launch.rank_variables", "several") < 0)
        return -1;
    return flag_set(use, "launch.workers", use->value);
}

static int set_job_id(const struct flag_use *use) {
    return flag_set(use, "cluster.job_id", use->value) < 0 ? -1 : flag_set_target(use);
}

static int set_host_file(const struct flag_use *use) {
    char *path = format_text("%s%s", strchr(use->value, '/') ? "" : "./", use->value);
    int result = flag_set(use, "cluster.hosts", path);
    free(path);
    return result;
}

static int stand_alone(const struct flag_use *use) {
    const char *nodes = getenv("PET_NNODES");
    if (nodes && *nodes && !is_among(nodes, " 1 1:1 "))
        request_warn(use->request, "%s overrides PET_NNODES=%.40s, so this machine trains alone",
                     use->typed, nodes);
    use->request->standalone = use->request->is_torchruns = true;
    return flag_set(use, "cluster.nodes", "1");
}

static int skip_python(const struct flag_use *use) {
    use->request->without_python = true;
    return 0;
}

static int expect_gpus(const struct flag_use *use) {
    use->request->expects_gpus = "--multi-gpu";
    return flag_set(use, "launch.rank_variables", "always");
}

static int choose_redirects(const struct flag_use *use) {
    use->request->redirects = use->value;
    return 0;
}

static int choose_tee(const struct flag_use *use) {
    use->request->tee = use->value;
    return 0;
}

static int choose_shown_ranks(const struct flag_use *use) {
    use->request->shown_ranks = use->value;
    return 0;
}

const struct flag foreign_flags[] = {
    {"config-file", 0, "YAML", flag_set_target, "launch.accelerate_config",
     .help = "A configuration file of Accelerate's, which is asked what it means."},
    {"nproc-per-node", 0, "N", set_processes_per_node,
     .help = "`launch.workers`; also `gpu`, `cpu` (one per core) and `auto`."},
    {"num-processes", 0, "N", set_total_processes, .help = "Workers on all machines together."},
    {"gpu-ids", 0, "LIST", flag_set_target, "launch.gpus", .help = "`launch.gpus`."},
    {"multi-gpu", 0, NULL, expect_gpus, .help = "The default; warns if no GPU is visible."},
    {"enable-cpu-affinity", 0, NULL, switch_on, "launch.bind", .help = "`launch.bind`."},
    {"nnodes", 0, "N", flag_set_target, "cluster.nodes", .help = "`cluster.nodes`."},
    {"num-machines", 0, "N", flag_set_target, "cluster.nodes", .help = "`cluster.nodes`."},
    {"mpirun-hostfile", 0, "FILE", set_host_file, .help = "`cluster.hosts`."},
    {"machine-rank", 0, "R", flag_set_target, "cluster.node_rank", .help = "`cluster.node_rank`."},
    {"standalone", 0, NULL, stand_alone, .help = "One machine."},
    {"same-network", 0, NULL, already_so, .help = "Always so."},
    {"main-process-ip", 0, "HOST", flag_set_target, "launch.master_addr",
     .help = "`launch.master_addr`."},
    {"local-addr", 0, "HOST", already_so,
     .help = "Not needed: no machine's own name is ever looked up."},
    {"main-process-port", 0, "PORT", flag_set_port, .help = "`launch.master_port`; 0 is `auto`."},
    {"rdzv-endpoint", 0, "HOST:PORT", set_endpoint,
     .help = "`launch.master_addr` and `launch.master_port`."},
    {"rdzv-backend", 0, "NAME", already_so, .choices = " c10d static ",
     .help = "`c10d` or `static`, which do not differ here."},
    {"rdzv-id", 0, "ID", set_job_id, "env.TORCHELASTIC_RUN_ID",
     .help = "`cluster.job_id`, and TORCHELASTIC_RUN_ID."},
    {"rdzv-conf", 0, "KEY=VALUE,...", torchrun_configure_rendezvous,
     .help = "`cluster.join_timeout`, `cluster.last_call` and `cluster.peer_timeout`."},
    {"role", 0, "NAME", flag_set_target, "env.ROLE_NAME", .help = "Sets ROLE_NAME."},
    {"shutdown-timeout", 0, "TIME", flag_set_target, "supervisor.grace",
     .help = "`supervisor.grace`."},
    {"monitor-interval", 0, "TIME", already_so,
     .help = "Always met: an exit is noticed when it happens."},
    {"start-method", 0, "NAME", already_so, .choices = " spawn fork forkserver ",
     .help = "As in torchrun, a script is a new process under each."},
    {"no-python", 0, NULL, skip_python, .help = "Runs even a .py file directly."},
    {"redirects", 'r', "STREAMS", choose_redirects,
     .help =
         "Streams for the logs only: 1 is stdout, 2 stderr, 3 both; or per rank, as `0:1,1:3`."},
    {"tee", 't', "STREAMS", choose_tee, .help = "Streams for both the logs and the console."},
    {"local-ranks-filter", 0, "LIST", choose_shown_ranks,
     .help = "Only these ranks reach the console."},
    {"quiet", 'q', NULL, already_so, .help = "Always so: the launcher has no traceback to hide."},
    {"mixed-precision", 0, "MODE", set_precision, "env.ACCELERATE_MIXED_PRECISION",
     " no fp16 bf16 fp8 ",
     .help = "Sets ACCELERATE_MIXED_PRECISION: `no`, `fp16`, `bf16` or `fp8`."},
    {"num-cpu-threads-per-process", 0, "N", set_threads, "env.OMP_NUM_THREADS",
     .help = "Sets OMP_NUM_THREADS."},
    {"debug", 0, NULL, switch_on, "env.ACCELERATE_DEBUG_MODE",
     .help = "Sets ACCELERATE_DEBUG_MODE."},
    {"dynamo-backend", 0, "NAME", set_upper, "env.ACCELERATE_DYNAMO_BACKEND",
     .help = "Sets ACCELERATE_DYNAMO_BACKEND."},
    {"dynamo-mode", 0, "MODE", flag_set_target, "env.ACCELERATE_DYNAMO_MODE",
     .help = "Sets ACCELERATE_DYNAMO_MODE."},
    {"dynamo-use-fullgraph", 0, NULL, switch_on, "env.ACCELERATE_DYNAMO_USE_FULLGRAPH",
     .help = "Sets ACCELERATE_DYNAMO_USE_FULLGRAPH."},
    {"dynamo-use-dynamic", 0, NULL, switch_on, "env.ACCELERATE_DYNAMO_USE_DYNAMIC",
     .help = "Sets ACCELERATE_DYNAMO_USE_DYNAMIC."},
    {"dynamo-use-regional-compilation", 0, NULL, switch_on,
     "env.ACCELERATE_DYNAMO_USE_REGIONAL_COMPILATION",
     .help = "Sets ACCELERATE_DYNAMO_USE_REGIONAL_COMPILATION."},
    {"use-fsdp", 0, NULL, accelerate_take_flag,
     .help = "Accelerate is asked what this flag and those below mean."},
    {"use-deepspeed", 0, NULL, accelerate_take_flag, .help = "For DeepSpeed."},
    {"use-megatron-lm", 0, NULL, accelerate_take_flag, .help = "For Megatron-LM."},
    {"use-parallelism-config", 0, NULL, accelerate_take_flag, .help = "For parallelism."},
    {"fsdp-*", 0, "VALUE", accelerate_take_flag, .help = "For FSDP."},
    {"deepspeed-*", 0, "VALUE", accelerate_take_flag, .help = "For DeepSpeed."},
    {"zero*", 0, "VALUE", accelerate_take_flag, .help = "For DeepSpeed."},
    {"offload-*", 0, "VALUE", accelerate_take_flag, .help = "For DeepSpeed."},
    {"gradient-*", 0, "VALUE", accelerate_take_flag, .help = "For DeepSpeed."},
    {"megatron-lm-*", 0, "VALUE", accelerate_take_flag, .help = "For Megatron-LM."},
    {"parallelism-config-*", 0, "VALUE", accelerate_take_flag, .help = "For parallelism."},
    {"fp8-use-autocast-during-eval", 0, NULL, accelerate_take_flag, .help = "For FP8."},
    {"fp8-*", 0, "VALUE", accelerate_take_flag, .help = "For FP8."},
    {0},
};

const char *foreign_refusal(const char *name) {
    static const struct {
        const char *prefixes[8];
        const char *reason;
    } refusals[] = {
        {{"tpu", "no-tpu", "vm", "downcast-bf16", "main-training-function", "aws"},
         "accel-launch does not start TPU or SageMaker jobs"},
        {{"env"}, "use --set env.NAME=VALUE"},
        {{"numa-binding"}, "use --set launch.bind=on"},
        {{"virtual-local-rank"}, "all the job's GPUs stay visible to every worker"},
        {{"run-path"}, "each worker is a process of its own; leave the flag out"},
        {{"signals-to-handle"}, "INT, TERM and HUP stop the job, and USR1 and USR2 are passed on"},
        {{"logs-specs", "event-log-handler", "duplicate-std"},
         "the logs have one layout; see --log-dir"},
    };
    for (size_t i = 0; i < COUNT_OF(refusals); i++)
        for (const char *const *prefix = refusals[i].prefixes; *prefix; prefix++)
            if (starts_with_name(name, *prefix))
                return refusals[i].reason;
    return NULL;
}
