/* A batch script that saves and requeues before its time is up. */
#include <stdio.h>
#include <string.h>

#include "config/base/number.h"
#include "launcher/cli/request.h"
#include "launcher/plan/program.h"
#include "launcher/wizard/wizard.h"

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

static void add_resources(struct buffer *script, const struct settings *settings,
                          bool workers_are_total, char *const *options, int count) {
    int gpus = (int)settings_count(settings, SLURM_GPUS_PER_NODE),
        workers = (int)settings_count(settings, LAUNCH_WORKERS);
    bool by_cluster = settings->of[CLUSTER_NODES].layer > settings->of[SLURM_NODES].layer &&
                      !settings_is(settings, CLUSTER_NODES, "auto");
    const char *nodes = settings_text(settings, by_cluster ? CLUSTER_NODES : SLURM_NODES);
    int64_t sharers = 0;
    if (workers_are_total && number_parse_count(nodes, &sharers) && sharers > 0)
        workers = (int)divide_up((uint64_t)workers, (uint64_t)sharers);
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

static void add_command(struct buffer *script, const struct settings *settings, char *const *words,
                        int count) {
    struct path file;
    buffer_puts(script, "\n# With exec, the launcher gets Slurm's warning. It calls srun if there "
                        "are several nodes.\nexec ");
    buffer_shell_word(script, installed_file("bin/accel-launch").text);
    if (settings->file && realpath(settings->file, file.text)) {
        buffer_puts(script, " -c ");
        buffer_shell_word(script, file.text);
    }
    buffer_puts(script, " ");
    append_command(script, words, count);
    buffer_puts(script, "\n");
}

/* The launcher's flags bear on what must be reserved. A file among them is theirs to pass on. */
static int resolve(struct settings *settings, bool *workers_are_total, const char *file,
                   char *const *words, int count, struct fault *fault) {
    char **argv = allocate((size_t)count + 2, sizeof *argv);
    argv[0] = "accel-launch";
    memcpy((void *)(argv + 1), (const void *)words, (size_t)count * sizeof *argv);
    struct hardware hardware;
    struct request request;
    hardware_detect(&hardware);
    bool sound =
        request_parse(&request, count + 1, argv, &hardware, fault) == 0 &&
        request_resolve(&request, request.config_file ? request.config_file : file, fault) == 0;
    *settings = request.settings;
    request.settings = (struct settings){0};
    *workers_are_total = request.workers_are_total;
    if (request.config_file) {
        free(settings->file);
        settings->file = NULL;
    }
    request_free(&request);
    free((void *)argv);
    return sound ? 0 : -1;
}

int config_sbatch(const struct call *call, struct fault *fault) {
    int options = 0;
    while (options < call->count && starts_with(call->words[options], "--") &&
           call->words[options][2])
        options++;
    int first = options + (options < call->count && strcmp(call->words[options], "--") == 0);
    struct settings settings = {0};
    struct buffer script = {0};
    bool workers_are_total = false;
    int result = 0;
    if (first == call->count || (first == options && *call->words[first] == '-'))
        result = fail(fault, "usage: accel-config sbatch [--OPTION=VALUE...] [-- LAUNCHER_OPTIONS] "
                             "PROGRAM [ARGS...]");
    if (result == 0)
        result = resolve(&settings, &workers_are_total, call->file, call->words + first,
                         call->count - first, fault);
    if (result == 0 &&
        (settings_has(&settings, CLUSTER_HOSTS) || settings_has(&settings, CLUSTER_RENDEZVOUS)))
        result = fail(fault, "Slurm chooses the machines, so remove %s",
                      settings_cite(&settings, settings_has(&settings, CLUSTER_HOSTS)
                                                   ? CLUSTER_HOSTS
                                                   : CLUSTER_RENDEZVOUS)
                          .text);
    static const char *const switches[] = {"--exclusive",  "--hold",       "--no-kill",
                                           "--no-requeue", "--overcommit", "--oversubscribe",
                                           "--contiguous"};
    buffer_puts(&script, "#!/bin/sh\n");
    if (result == 0)
        add_resources(&script, &settings, workers_are_total, call->words, options);
    for (int i = 0; result == 0 && i < options; i++) {
        const char *option = call->words[i];
        if (!strchr(option, '=') && !gives((char *const *)switches, COUNT_OF(switches), option))
            result = fail(fault, "write %.80s=VALUE, with an equals sign", option);
        else
            result = add_option(&script, option, fault);
    }
    if (result == 0) {
        add_command(&script, &settings, call->words + first, call->count - first);
        fputs(buffer_text(&script), stdout);
    }
    buffer_free(&script);
    settings_free(&settings);
    return result;
}
