/* The short commands. */
#include <errno.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "config/sources.h"
#include "launcher/commands/config/wizard.h"
#include "launcher/plan/plan.h"
#include "runtime/protocol/run_folder.h"

int config_resolve(struct settings *settings, const char *file, struct fault *fault) {
    struct fault warning = {""};
    int result =
        settings_init(settings, fault) < 0 ? -1 : sources_read(settings, file, &warning, fault);
    if (warning.text[0])
        complain("%s", warning.text);
    return result < 0 ? -1 : settings_check(settings, fault);
}

int config_show(const struct call *call, struct fault *fault) {
    struct settings settings;
    int result = config_resolve(&settings, call->file, fault);
    if (result == 0)
        plan_print_settings(&settings);
    for (size_t i = 0; result == 0 && i < settings.variable_count; i++) {
        const struct variable *variable = &settings.variables[i];
        printf("  env.%-23s = %-12s (%s)\n", variable->name, variable->setting.value.text,
               variable->setting.origin);
    }
    settings_free(&settings);
    return result;
}

int config_check(const struct call *call, struct fault *fault) {
    struct document document;
    int result = document_open(&document, call->count > 0 ? call->words[0] : call->file, fault);
    if (result == 0 && !document.exists)
        result = fail(fault, "there is no file %s", document.path.text);
    if (result == 0 && (result = document_check(&document, fault)) == 0)
        printf("%s is sound\n", document.path.text);
    document_free(&document);
    return result;
}

static int change(const struct call *call, const char *value, struct fault *fault) {
    struct document document;
    bool opened = document_open(&document, call->file, fault) == 0;
    if (!opened && document.exists)
        fault_set(fault, "%s\n  Mend that in an editor first.", fault->text);
    bool done = opened && document_set(&document, call->words[0], value, fault) == 0 &&
                document_save(&document, fault) == 0;
    if (done)
        printf("wrote %s\n", document.path.text);
    document_free(&document);
    return done ? 0 : -1;
}

int config_set(const struct call *call, struct fault *fault) {
    return change(call, call->words[1], fault);
}

int config_unset(const struct call *call, struct fault *fault) {
    return change(call, NULL, fault);
}

/* As comments: a value here would override a program's own default. */
static void list_settings(struct buffer *out) {
    for (enum setting_id id = 0; id < SETTING_COUNT; id++) {
        const struct setting_spec *spec = &setting_table[id];
        size_t size = strcspn(spec->name, ".");
        if (id == 0 || strncmp(spec->name, setting_table[id - 1].name, size + 1) != 0)
            buffer_printf(out, "\n[%.*s]\n", (int)size, spec->name);
        document_describe(id, out);
        buffer_printf(out, "%s%s =%s%s\n", id == LAUNCH_WORKERS ? "" : ";", setting_key(id),
                      spec->fallback ? " " : "", spec->fallback ? spec->fallback : "");
    }
}

int config_default(const struct call *call, struct fault *fault) {
    struct document document;
    int result = document_open(&document, call->file, fault);
    if (result == 0 && document.exists)
        result = fail(fault, "%s exists, and stays as it is; remove it, or name another with -c",
                      document.path.text);
    list_settings(&document.text);
    if (result == 0 && (result = document_save(&document, fault)) == 0)
        printf("wrote %s\n", document.path.text);
    document_free(&document);
    return result;
}

/* The user's settings say where it runs, and these say what. */
static int run_self_test(const struct call *call, const char *folder, const char *steps,
                         struct fault *fault) {
    struct path launcher = installed_file("bin/accel-launch"),
                worker = installed_file("libexec/accel/accel-self-test");
    const char *const fixed[] = {"--run-dir",
                                 folder,
                                 "--max-restarts=0",
                                 "--set=checkpoint.resume=auto",
                                 "--set=training.micro_batch=1",
                                 "--set=training.global_batch=1024",
                                 "--set=training.last_window=keep",
                                 "--set=training.clip_norm=off",
                                 "--set=training.loss_scale=off",
                                 "--set=training.reduction=exact",
                                 steps,
                                 worker.text};
    const char **argv = allocate((size_t)call->count + COUNT_OF(fixed) + 4, sizeof *argv),
               **next = argv;
    *next++ = launcher.text;
    if (call->file) {
        *next++ = "-c";
        *next++ = call->file;
    }
    for (int i = 0; i < call->count; i++)
        *next++ = call->words[i];
    memcpy((void *)next, (const void *)fixed, sizeof fixed);
    pid_t pid = 0;
    int status = 0, error = posix_spawn(&pid, *argv, NULL, NULL, (char **)argv, environ);
    free((void *)argv);
    if (error)
        return fail(fault, "cannot run %s: %s", launcher.text, strerror(error));
    waitpid(pid, &status, 0);
    return WIFEXITED(status) ? WEXITSTATUS(status) : EXIT_FAILURE;
}

int config_test(const struct call *call, struct fault *fault) {
    /* Here rather than in /tmp, since this is the disk that a run would use. */
    char folder[] = "accel-test-XXXXXX";
    if (!mkdtemp(folder))
        return fail(fault, "cannot make a folder here: %s", strerror(errno));
    setenv("ACCEL_SCHEDULER_KIND", "constant", 1);
    int status = run_self_test(call, folder, "--set=training.steps=2", fault);
    /* Not after --dry-run or --help. */
    bool has_run = run_folder_has_checkpoint(folder);
    if (status == 0 && has_run)
        status = run_self_test(call, folder, "--set=training.steps=4", fault);
    if (status == 0 || rmdir(folder) == 0)
        folder_remove(folder);
    else
        complain("the test failed; its records are in %s", folder);
    if (status == 0 && has_run)
        puts("The workers start, their sums are right, and a checkpoint comes back whole.");
    return status;
}
