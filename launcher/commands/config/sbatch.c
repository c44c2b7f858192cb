/* A batch script that saves and requeues before its time is up. */
#include <stdio.h>
#include <string.h>

#include "config/base/number.h"
#include "launcher/commands/config/wizard.h"
#include "launcher/plan/cli/flags.h"
#include "launcher/plan/program.h"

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

static void add_resources(struct buffer *script, const struct request *request,
                          char *const *options, int count) {
    const struct settings *settings = &request->settings;
    int gpus = (int)settings_count(settings, SLURM_GPUS_PER_NODE),
        workers = (int)settings_count(settings, LAUNCH_WORKERS);
    bool by_cluster = settings->of[CLUSTER_NODES].layer > settings->of[SLURM_NODES].layer &&
                      !settings_is(settings, CLUSTER_NODES, "auto");
    const char *nodes = settings_text(settings, by_cluster ? CLUSTER_NODES : SLURM_NODES);
    int64_t sharers = 0;
    if (request->workers_are_total && number_parse_count(nodes, &sharers) && sharers > 0)
        workers = (int)divide_up((uint64_t)workers, (uint64_t)sharers);
    if (gpus == 0 && request->expects_gpus)
        gpus = workers;
    if (!gives(options, count, "--nodes"))
        buffer_printf(script, "#SBATCH --nodes=%s\n",
                      strchr(nodes, ':') ? strchr(nodes, ':') + 1 : nodes);
    buffer_puts(script, "#SBATCH --ntasks-per-node=1\n");
    if (gpus > 0 && !gives(options, count, "--gres") && !gives(options, count, "--gpus"))
        buffer_printf(script, "#SBATCH --gres=gpu:%d\n", gpus);
    int asked = gpus_in(options, count);
    gpus = asked > 0 ? asked : gpus;
    if (!gives(options, count, "--cpus-per-"))
        buffer_printf(script, "#SBATCH --cpus-per-task=%d\n",
                      workers > 0 ? workers
                      : gpus > 0  ? gpus
                                  : 1);
    if (!settings_is(settings, SLURM_WARNING_SIGNAL, "off") && !gives(options, count, "--signal"))
        buffer_printf(script, "#SBATCH --signal=B:%s@%.0f\n",
                      settings_text(settings, SLURM_WARNING_SIGNAL),
                      120 + settings_real(settings, SUPERVISOR_GRACE) - 25);
    if (settings_word(settings, SLURM_REQUEUE) == WORD_ON)
        buffer_puts(script, "#SBATCH --requeue\n");
    buffer_puts(script, "#SBATCH --open-mode=append\n");
    if (strchr(settings_text(settings, CLUSTER_NODES), ':'))
        buffer_puts(script, "#SBATCH --no-kill\n");
}

static void add_command(struct buffer *script, const struct request *request) {
    const char *found = request->config_file ? NULL : request->settings.file;
    struct path file;
    buffer_puts(script, "\n# With exec, the launcher gets Slurm's warning. It calls srun if there "
                        "are several nodes.\nexec ");
    buffer_shell_word(script, installed_file("bin/accel-launch").text);
    if (found && realpath(found, file.text)) {
        buffer_puts(script, " -c ");
        buffer_shell_word(script, file.text);
    }
    buffer_puts(script, " ");
    append_command(script, request->argv + 1, request->argc - 1);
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
    struct buffer script = {0};
    buffer_puts(&script, "#!/bin/sh\n");
    add_resources(&script, request, options, count);
    int result = 0;
    for (int i = 0; result == 0 && i < count; i++)
        result = add_option(&script, options[i], fault);
    add_command(&script, request);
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
                 write_script(&request, call->words, options, fault) == 0;
    request_free(&request);
    free((void *)argv);
    return sound ? 0 : -1;
}
