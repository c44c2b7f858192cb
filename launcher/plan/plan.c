#include "launcher/plan/plan.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "config/base/number.h"
#include "launcher/cluster/delegate.h"
#include "launcher/cluster/token.h"
#include "launcher/mpi/linkage.h"
#include "launcher/support.h"
#include "runtime/protocol/protocol.h"

#define PYTHON_HOOK_FOLDER "libexec/accel/python"

enum { BOTH_STREAMS = 3 };

void plan_rank_environment(const struct plan *plan, int local, const struct attempt_facts *facts,
                           struct environment *own) {
    const struct settings *settings = &plan->request->settings;
    const struct placement *placement = &plan->placement;
    int rank = facts->first + local;
    int local_rank = placement->per_task ? placement->local_rank : local;
    int local_size = placement->per_task ? placement->local_tasks : plan->workers;
    const struct {
        const char *name, *for_mpi;
        int value;
    } numbers[] = {
        {"RANK", "OMPI_COMM_WORLD_RANK", rank},
        {"WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", facts->world},
        {"LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", local_rank},
        {"LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", local_size},
        {"ROLE_RANK", NULL, rank},
        {"ROLE_WORLD_SIZE", NULL, facts->world},
        {"GROUP_RANK", NULL, facts->machine},
        {"GROUP_WORLD_SIZE", NULL, facts->machines},
        {"MASTER_PORT", NULL, facts->port},
        {"TORCHELASTIC_RESTART_COUNT", NULL, facts->number},
        {"TORCHELASTIC_MAX_RESTARTS", NULL, (int)settings_count(settings, SUPERVISOR_MAX_RESTARTS)},
    };
    for (size_t i = 0; i < COUNT_OF(numbers); i++) {
        environment_set_number(own, numbers[i].name, numbers[i].value);
        if (plan->wants_mpi && numbers[i].for_mpi)
            environment_set_number(own, numbers[i].for_mpi, numbers[i].value);
    }
    if (plan->gpus > 0)
        environment_set_number(own, DEVICE_VARIABLE, plan->first_gpu + local);
    bool named =
        settings_has_number(settings, LAUNCH_MASTER_ADDR) && !placement->rendezvous_is_master;
    environment_set(own, "MASTER_ADDR",
                    named ? settings_text(settings, LAUNCH_MASTER_ADDR) : facts->master,
                    "the plan");
    char *link = format_text("%s:%d", facts->link_name, rank);
    environment_set(own, LINK_VARIABLE, link, "the plan");
    free(link);
}

/* Turns the workers that were asked for into this launcher's. */
static int divide_workers(struct plan *plan, struct fault *fault) {
    const struct placement *placement = &plan->placement;
    struct citation asked = settings_cite(&plan->request->settings, LAUNCH_WORKERS);
    int nodes = placement->most_nodes;
    if (plan->request->workers_are_total) {
        if (placement->least_nodes != nodes || plan->workers % nodes != 0)
            return fail(fault,
                        "%s cannot be shared evenly among %s%d machines; give each its own with -n",
                        asked.text, placement->least_nodes != nodes ? "up to " : "", nodes);
        plan->workers /= nodes;
    }
    if (placement->per_task && plan->workers > 1 && plan->workers != placement->local_tasks)
        return fail(fault,
                    "%s contradicts %s, which gives this machine %d task%s of one worker each",
                    asked.text,
                    placement->starter == STARTED_BY_SRUN ? "SLURM_STEP_TASKS_PER_NODE"
                                                          : "OMPI_COMM_WORLD_LOCAL_SIZE",
                    placement->local_tasks, plural((uint64_t)placement->local_tasks));
    if (placement->per_task)
        plan->workers = 1;
    return 0;
}

static int count_workers(struct plan *plan, struct fault *fault) {
    const struct settings *settings = &plan->request->settings;
    if (devices_find(plan, fault) < 0)
        return -1;
    if (plan->workers == 0)
        plan->workers = (int)settings_count(settings, LAUNCH_WORKERS);
    if (divide_workers(plan, fault) < 0)
        return -1;
    if (plan->workers == 0)
        plan->workers = (int)min_u64(max_u64((uint64_t)plan->gpus, 1), MOST_WORKERS);
    if (plan->gpus > 0 && plan->workers > plan->gpus)
        return fail(fault, "%s is more than the %d visible GPU%s; use fewer workers, or --cpu",
                    settings_cite(settings, LAUNCH_WORKERS).text, plan->gpus,
                    plural((uint64_t)plan->gpus));
    return 0;
}

static int add_user_variables(struct plan *plan, struct fault *fault) {
    const struct settings *settings = &plan->request->settings;
    struct environment ours = {0};
    plan_rank_environment(plan, 0, &(struct attempt_facts){.link_name = "", .master = ""}, &ours);
    int result = 0;
    for (size_t i = 0; result == 0 && i < settings->variable_count; i++) {
        const struct variable *variable = &settings->variables[i];
        if (environment_mentions(&ours, variable->name))
            result = fail(fault, "%s: the launcher sets %s itself; %s", variable->setting.origin,
                          variable->name,
                          strstr(variable->name, "MASTER")
                              ? "use launch.master_addr and launch.master_port"
                              : "remove it");
        environment_set(&plan->shared, variable->name, variable->setting.value.text,
                        variable->setting.origin);
    }
    environment_free(&ours);
    return result;
}

static void suggest(struct plan *plan, const char *name, const char *value) {
    if (!environment_get(&plan->shared, name))
        environment_set(&plan->shared, name, value, "default");
}

static void add_usual_variables(struct plan *plan) {
    const struct settings *settings = &plan->request->settings;
    const struct hardware *hardware = plan->request->hardware;
    /* For one worker too: a sum's bits may depend on the threads, so they must not follow -n. */
    suggest(plan, "OMP_NUM_THREADS", "1");
    suggest(plan, "PYTHONUNBUFFERED", "1");
    suggest(plan, "PYTHONFAULTHANDLER", "1");
    suggest(plan, "ROLE_NAME", "default");
    suggest(plan, "TORCHELASTIC_RUN_ID", "none");
    suggest(plan, "TORCH_NCCL_ASYNC_ERROR_HANDLING", "1");
    if (plan->gpus > 0) /* so that an index means what it does to nvidia-smi */
        suggest(plan, "CUDA_DEVICE_ORDER", "PCI_BUS_ID");
    /* If inherited, the workers would wait for a store that nobody hosts. */
    environment_set(&plan->shared, "TORCHELASTIC_USE_AGENT_STORE", "False", "the plan");

    if (plan->cards->warning.text[0] && !hardware_gpu_list(hardware, settings))
        devices_name_sound_cards(plan);
    if (!settings_is(settings, LAUNCH_GPUS, "all"))
        environment_set(&plan->shared, "CUDA_VISIBLE_DEVICES",
                        hardware_gpu_list(hardware, settings), settings->of[LAUNCH_GPUS].origin);
    if (settings_is(settings, LAUNCH_GPUS, "none") ||
        (plan->gpus == 0 && !hardware->other_accelerator)) {
        /* Without these, each of Accelerate's CPU workers silently trains alone. */
        suggest(plan, "ACCELERATE_USE_CPU", "true");
        suggest(plan, "ACCELERATE_TORCH_DEVICE", "cpu");
    }
}

static void add_to_list(struct plan *plan, const char *name, const char *item) {
    const char *others = environment_get(&plan->shared, name);
    char *list = others && *others ? format_text("%s:%s", others, item) : format_text("%s", item);
    environment_set(&plan->shared, name, list, "launch.inject");
    free(list);
}

/* Through the environment, so that it also reaches a Python behind a wrapper script. */
static int load_manager(struct plan *plan, struct fault *fault) {
    struct path folder = installed_file(PYTHON_HOOK_FOLDER);
    const char *origin = plan->request->settings.of[LAUNCH_MANAGED].origin;
    if (strchr(folder.text, ':'))
        return fail(fault, "%s: PYTHONPATH cannot name %s; install accel in a path without a colon",
                    origin, folder.text);
    struct path hook = path_join(folder.text, "sitecustomize.py");
    if (access(hook.text, R_OK) < 0)
        return fail(fault, "%s: cannot read %s: %s; install accel again", origin, hook.text,
                    strerror(errno));
    const char *others = environment_get(&plan->shared, "PYTHONPATH");
    char *path = others && *others ? format_text("%s:%s", folder.text, others)
                                   : format_text("%s", folder.text);
    environment_set(&plan->shared, "PYTHONPATH", path, origin);
    environment_set(&plan->shared, "ACCEL_PYTHON_HOOK", "1", origin);
    free(path);
    return 0;
}

/* torchrun's "3" for every rank, or "0:1,2:3". With `ranks_only` it is a list such as "0,2". */
static int parse_streams(const char *text, const char *flag, bool ranks_only, int workers,
                         uint8_t *streams, struct fault *fault) {
    char *copy = format_text("%s", text), *rest = copy;
    bool valid = true;
    while (valid && rest) {
        char *mask_text = strsep(&rest, ","), *rank_text = strsep(&mask_text, ":");
        int64_t rank = 0, mask = BOTH_STREAMS;
        valid = number_parse_count(rank_text + strspn(rank_text, " "), &rank);
        if (!ranks_only && !strpbrk(text, ":,")) {
            valid = valid && rank <= BOTH_STREAMS;
            memset(streams, (int)rank, (size_t)workers);
            break;
        }
        valid = valid && (ranks_only ? !mask_text
                                     : mask_text && number_parse_count(mask_text, &mask) &&
                                           mask <= BOTH_STREAMS);
        if (valid && rank < workers)
            streams[rank] = (uint8_t)mask;
    }
    free(copy);
    if (valid)
        return 0;
    return fail(fault, "%s needs %s, not \"%.80s\"", flag,
                ranks_only ? "ranks such as 0,2" : "0 to 3, or pairs such as 0:1,1:3", text);
}

static int route_output(struct plan *plan, struct fault *fault) {
    const struct request *request = plan->request;
    size_t count = (size_t)plan->workers;
    bool filtered = request->shown_ranks && *request->shown_ranks;
    uint8_t *teed = allocate(count, 1), *shown = allocate(count, 1);
    plan->hidden = allocate(count, 1);
    int result = 0;
    if (request->redirects)
        result = parse_streams(request->redirects, "--redirects", false, plan->workers,
                               plan->hidden, fault);
    if (result == 0 && request->tee)
        result = parse_streams(request->tee, "--tee", false, plan->workers, teed, fault);
    if (result == 0 && filtered)
        result = parse_streams(request->shown_ranks, "--local-ranks-filter", true, plan->workers,
                               shown, fault);
    for (size_t rank = 0; rank < count; rank++) {
        plan->needs_logs |= plan->hidden[rank] || teed[rank];
        plan->hidden[rank] &= (uint8_t)~teed[rank];
        if (filtered && !shown[rank])
            plan->hidden[rank] = BOTH_STREAMS;
    }
    free(teed);
    free(shown);
    return result;
}

static int fill_in(struct plan *plan, struct fault *fault) {
    const struct request *request = plan->request;
    const char *runtime = plan->runtime;
    if (placement_make(&plan->placement, request, fault) < 0)
        return -1;
    if (placement_delegates(&plan->placement))
        return 0;
    int mode = settings_word(&request->settings, LAUNCH_MODE);
    plan->wants_mpi =
        mode == MODE_MPI || (mode == MODE_AUTO && program_links_mpi(plan->program->path.text));
    if (count_workers(plan, fault) < 0 || devices_bind(plan, fault) < 0 ||
        add_user_variables(plan, fault) < 0 || route_output(plan, fault) < 0)
        return -1;
    add_usual_variables(plan);
    environment_set(&plan->shared, TOKEN_VARIABLE, NULL, "the plan");
    environment_set(&plan->shared, DELEGATED_VARIABLE, NULL, "the plan");
    if (runtime) {
        add_to_list(plan, "LD_PRELOAD", runtime);
        /* AddressSanitizer would refuse to start behind a preloaded library. */
        add_to_list(plan, "ASAN_OPTIONS", "verify_asan_link_order=0");
    }
    bool managed = settings_word(&request->settings, LAUNCH_MANAGED) == WORD_ON;
    return managed ? load_manager(plan, fault) : 0;
}

int plan_make(struct plan *plan, const struct request *request, const struct program *program,
              const char *runtime, struct fault *fault) {
    *plan = (struct plan){.request = request, .program = program, .runtime = runtime};
    return fill_in(plan, fault);
}

int plan_resize(struct plan *plan, const struct plan *old, int workers, struct fault *fault) {
    *plan = (struct plan){.request = old->request,
                          .program = old->program,
                          .runtime = old->runtime,
                          .workers = workers};
    if (old->gpus > 0 && workers > old->gpus)
        return fail(fault, "the job has only %d GPU%s", old->gpus, plural((uint64_t)old->gpus));
    if (old->wants_mpi)
        return fail(fault, "the program uses MPI itself, so stop it and start it again");
    return fill_in(plan, fault);
}

void plan_free(struct plan *plan) {
    environment_free(&plan->shared);
    placement_free(&plan->placement);
    free(plan->hidden);
    free(plan->cards);
    free(plan->processors);
}
