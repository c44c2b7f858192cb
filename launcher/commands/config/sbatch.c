/* A batch script that saves and requeues before its time is up, and resumes if it is submitted
 * again. */
#include <inttypes.h>
#include <sodium.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "config/base/number.h"
#include "launcher/commands/config/slurm_terms.h"
#include "launcher/commands/config/wizard.h"
#include "launcher/plan/cli/flags.h"
#include "launcher/plan/slurm.h"
#include "runtime/protocol/run_folder.h"

/* sbatch reads these lines itself, with quoting rules of its own and no way to escape. */
static int add_option(struct buffer *script, const char *option, struct fault *fault) {
    const char *equals = strchr(option, '=');
    int size = (int)strcspn(option, "=");
    for (const char *next = option; *next; next++)
        if ((unsigned char)*next < ' ' || strchr(next < option + size ? "\"\\'# " : "\"\\", *next))
            return fail(
                fault,
                "a batch script cannot hold the option %.*s as it is; give it to sbatch itself",
                (int)strcspn(option, "=\n"), option);
    const char *quote = equals && strpbrk(equals, " #'") ? "\"" : "";
    buffer_printf(script, "#SBATCH %.*s%s%s%s%s\n", size, option, equals ? "=" : "", quote,
                  equals ? equals + 1 : "", quote);
    return 0;
}

static bool gives(char *const *options, int count, const char *prefix) {
    for (int i = 0; i < count; i++)
        if (starts_with(options[i], prefix))
            return true;
    return false;
}

/* 0 unless an option ends in it, as --gres=gpu:a100:8 does. */
static int gpus_in(char *const *options, int count) {
    for (int i = 0; i < count; i++) {
        const char *option = options[i], *colon = strrchr(option, ':');
        int64_t gpus = 0;
        if ((starts_with(option, "--gpus-per-node=") || starts_with(option, "--gres=gpu")) &&
            !strchr(option, ',') &&
            number_parse_count((colon ? colon : strchr(option, '=')) + 1, &gpus))
            return (int)min_u64((uint64_t)gpus, MOST_WORKERS);
    }
    return 0;
}

struct node_counts {
    int64_t used, asked;
};

/* The last one counts, as it does for sbatch. */
static const char *value_of(char *const *options, int count, const char *prefix) {
    while (count-- > 0)
        if (starts_with(options[count], prefix))
            return options[count] + strlen(prefix);
    return NULL;
}

static int count_nodes(const struct settings *settings, const char *option,
                       struct node_counts *nodes, struct fault *fault) {
    int64_t spares = (int64_t)settings_count(settings, SLURM_SPARES);
    nodes->used = slurm_terms_count_nodes(settings, fault);
    if (nodes->used < 0)
        return -1;
    nodes->asked = nodes->used + spares;
    if (!option || spares == 0 || settings_has_number(settings, CLUSTER_NODES))
        return 0;
    /* The option says how many Slurm gives, or in a range how many at least. */
    nodes->used = strtoll(option, NULL, 10) - spares;
    if (nodes->used < 1)
        return fail(fault, "--nodes=%.80s leaves no node beside %s; ask for more", option,
                    settings_cite(settings, SLURM_SPARES).text);
    return 0;
}

static int count_cpus(const struct settings *settings, int workers, int gpus) {
    if (gpus > 0 && settings->of[SLURM_CPUS_PER_GPU].layer != LAYER_DEFAULT)
        workers = gpus;
    return (workers > 0 ? workers : (int)max_u64((uint64_t)gpus, 1)) *
           (int)settings_count(settings, SLURM_CPUS_PER_GPU);
}

static void add_resources(struct buffer *script, const struct request *request,
                          struct node_counts nodes, char *const *options, int count) {
    const struct settings *settings = &request->settings;
    int gpus = (int)settings_count(settings, SLURM_GPUS_PER_NODE),
        workers = (int)settings_count(settings, LAUNCH_WORKERS);
    if (request->workers_are_total)
        workers = (int)divide_up((uint64_t)workers, (uint64_t)nodes.used);
    if (gpus == 0 && request->expects_gpus)
        gpus = workers;
    if (!gives(options, count, "--nodes"))
        buffer_printf(script, "#SBATCH --nodes=%" PRId64 "\n", nodes.asked);
    buffer_puts(script, "#SBATCH --ntasks-per-node=1\n");
    if (gpus > 0 && !gives(options, count, "--gres") && !gives(options, count, "--gpus"))
        buffer_printf(script, "#SBATCH --gres=gpu:%d\n", gpus);
    int asked = gpus_in(options, count);
    if (!gives(options, count, "--cpus-per-"))
        buffer_printf(script, "#SBATCH --cpus-per-task=%d\n",
                      count_cpus(settings, workers, asked > 0 ? asked : gpus));
}

static void add_terms(struct buffer *script, const struct settings *settings, char *const *options,
                      int count) {
    for (const struct slurm_term *term = slurm_terms; term->option; term++)
        if (settings_has(settings, term->id) && !gives(options, count, term->option))
            buffer_printf(script, "#SBATCH %s%s\n", term->option,
                          settings_text(settings, term->id));
    if (!settings_is(settings, SLURM_WARNING_SIGNAL, "off") && !gives(options, count, "--signal"))
        buffer_printf(script, "#SBATCH --signal=B:%s@%.0f\n",
                      settings_text(settings, SLURM_WARNING_SIGNAL),
                      slurm_warning_lead_s(settings));
    if (settings_word(settings, SLURM_REQUEUE) == WORD_ON)
        buffer_puts(script, "#SBATCH --requeue\n");
    buffer_puts(script, "#SBATCH --open-mode=append\n");
    if (strchr(settings_text(settings, CLUSTER_NODES), ':') ||
        settings_count(settings, SLURM_SPARES) > 0)
        buffer_puts(script, "#SBATCH --no-kill\n");
}

/* Each script gets a name of its own. One that came from the command would make a sweep that edits
 * the file and prints the script again resume its previous run. */
static struct path new_run_folder(bool changes_directory) {
    char stamp[32];
    time_t now = time(NULL);
    struct tm local;
    struct path name, here;
    strftime(stamp, sizeof stamp, "%Y%m%d-%H%M%S", localtime_r(&now, &local));
    snprintf(name.text, sizeof name.text, RUNS_FOLDER "/%s-%06" PRIx32, stamp,
             randombytes_random() & 0xffffff);
    return changes_directory || !getcwd(here.text, sizeof here.text)
               ? name
               : path_join(here.text, name.text);
}

/* The script itself looks for an array, since --array may also be given to sbatch. */
static void add_run_folder(struct buffer *script, const struct settings *settings,
                           bool changes_directory) {
    buffer_puts(script,
                "\n# Submitting this script again resumes the run in this folder. Each task "
                "of an array has its own.\nrun_dir=");
    buffer_shell_word(script, settings_has(settings, LAUNCH_RUN_DIR)
                                  ? settings_text(settings, LAUNCH_RUN_DIR)
                                  : new_run_folder(changes_directory).text);
    /* The variable overrides everything but a flag, as it does for the launcher. */
    buffer_printf(script,
                  "\nrun_dir=${%s}${SLURM_ARRAY_TASK_ID:+/task-$SLURM_ARRAY_TASK_ID}\n"
                  "printf 'run folder %%s\\n' \"$run_dir\" >&2\n",
                  settings->of[LAUNCH_RUN_DIR].layer == LAYER_FLAG
                      ? "run_dir"
                      : "ACCEL_LAUNCH_RUN_DIR:-$run_dir");
}

static void add_command(struct buffer *script, const struct request *request,
                        struct node_counts nodes) {
    const struct settings *settings = &request->settings;
    const char *found = request->config_file ? NULL : settings->file;
    struct path file;
    buffer_puts(script, "\n# With exec, the launcher gets Slurm's warning. It calls srun if there "
                        "are several nodes.\nexec ");
    buffer_shell_word(script, installed_file("bin/accel-launch").text);
    if (found && realpath(found, file.text)) {
        buffer_puts(script, " -c ");
        buffer_shell_word(script, file.text);
    }
    buffer_puts(script, request->options_end > 1 ? " " : "");
    append_command(script, request->argv + 1, request->options_end - 1);
    /* These follow the user's flags, since the last of two flags counts. */
    if (settings_count(settings, SLURM_SPARES) > 0 && !settings_has_number(settings, CLUSTER_NODES))
        buffer_printf(script, " --nodes %" PRId64, nodes.used);
    buffer_puts(script, " --run-dir \"$run_dir\" ");
    append_command(script, request->argv + request->options_end,
                   request->argc - request->options_end);
    buffer_puts(script, "\n");
}

static int check_machines(const struct settings *settings, struct fault *fault) {
    static const enum setting_id chosen[] = {CLUSTER_HOSTS, CLUSTER_RENDEZVOUS, CLUSTER_NODE_RANK};
    struct buffer list = {0};
    for (size_t i = 0; i < COUNT_OF(chosen); i++)
        /* The rank in a file of Accelerate's gives way inside the job. */
        if (settings_has_number(settings, chosen[i]) &&
            (chosen[i] != CLUSTER_NODE_RANK || settings->of[chosen[i]].layer == LAYER_FILE))
            buffer_printf(&list, "%s%s", list.size ? " and " : "",
                          settings_cite(settings, chosen[i]).text);
    int result = list.size ? fail(fault, "Slurm chooses the machines, so remove %s", list.data) : 0;
    buffer_free(&list);
    return result;
}

static int check_option(const char *option, struct fault *fault) {
    static const char *const switches[] = {"--exclusive",  "--hold",       "--no-kill",
                                           "--no-requeue", "--overcommit", "--oversubscribe",
                                           "--contiguous"};
    char name[64];
    snprintf(name, sizeof name, "%.*s", (int)strcspn(option + 2, "="), option + 2);
    if (flag_exists(name) && !is_among(name, " nodes gpus quiet "))
        return fail(fault, "--%s is a flag of accel-launch, not of sbatch; put -- before it", name);
    if (!strchr(option, '=') && !gives((char *const *)switches, COUNT_OF(switches), option))
        return fail(fault, "write %.80s=VALUE, with an equals sign", option);
    return 0;
}

static int write_script(const struct request *request, char *const *options, int count,
                        struct fault *fault) {
    struct node_counts nodes;
    if (count_nodes(&request->settings, value_of(options, count, "--nodes="), &nodes, fault) < 0)
        return -1;
    struct buffer script = {0};
    buffer_puts(&script, "#!/bin/sh\n");
    add_resources(&script, request, nodes, options, count);
    add_terms(&script, &request->settings, options, count);
    int result = 0;
    for (int i = 0; result == 0 && i < count; i++)
        result = add_option(&script, options[i], fault);
    add_run_folder(&script, &request->settings, gives(options, count, "--chdir"));
    add_command(&script, request, nodes);
    if (result == 0)
        fputs(buffer_text(&script), stdout);
    buffer_free(&script);
    return result;
}

int config_sbatch(const struct call *call, struct fault *fault) {
    int options = 0;
    while (options < call->count && starts_with(call->words[options], "--") &&
           call->words[options][2])
        if (check_option(call->words[options++], fault) < 0)
            return -1;
    int first = options + (options < call->count && strcmp(call->words[options], "--") == 0);
    if (first == call->count || (first == options && *call->words[first] == '-'))
        return fail(fault, "usage: accel-config sbatch [--OPTION=VALUE...] [-- LAUNCHER_OPTIONS] "
                           "PROGRAM [ARGS...]");
    /* The launcher's flags bear on what must be reserved. */
    int argc = call->count - first + 1;
    char **argv = allocate((size_t)argc + 1, sizeof *argv);
    argv[0] = "accel-launch";
    memcpy((void *)(argv + 1), (const void *)(call->words + first),
           (size_t)(argc - 1) * sizeof *argv);
    struct hardware hardware;
    struct request request;
    hardware_detect(&hardware);
    bool sound = request_parse(&request, argc, argv, &hardware, fault) == 0 &&
                 request_resolve(&request, request.config_file ? request.config_file : call->file,
                                 fault) == 0 &&
                 check_machines(&request.settings, fault) == 0 &&
                 slurm_terms_check(&request.settings, fault) == 0 &&
                 write_script(&request, call->words, options, fault) == 0;
    request_free(&request);
    free((void *)argv);
    return sound ? 0 : -1;
}
