/* accel-launch: settings -> plan -> job. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "launcher/base/support.h"
#include "launcher/commands/launch/delegate.h"
#include "launcher/commands/launch/job.h"
#include "launcher/commands/launch/verify.h"
#include "launcher/plan/cli/help.h"
#include "runtime/protocol/trial.h"

#define RUNTIME_LIBRARY "libaccel.so.0"

/* Otherwise a pipe or a lock could land on a standard stream's number. */
static void fill_closed_streams(void) {
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        if (fcntl(fd, F_GETFD) < 0 && open("/dev/null", O_RDWR) < 0)
            _exit(EXIT_FAILURE);
}

/* NULL if there is to be no injection. */
static const char *find_runtime(const struct settings *settings, struct path *path) {
    if (settings_word(settings, LAUNCH_INJECT) == WORD_OFF)
        return NULL;
    struct path folder = installed_file("lib");
    *path = path_join(folder.text, RUNTIME_LIBRARY);
    if (access(path->text, R_OK) < 0) {
        complain("cannot inject %s: %s; going on without it", path->text, strerror(errno));
        return NULL;
    }
    /* LD_PRELOAD has no way to quote, so such a path goes by a descriptor that we keep open. It is
     * the folder's, because a wheel's libaccel finds its libraries relative to its own path. */
    if (strpbrk(path->text, " :$"))
        snprintf(path->text, sizeof path->text, "/proc/%d/fd/%d/" RUNTIME_LIBRARY, (int)getpid(),
                 open(folder.text, O_PATH | O_CLOEXEC));
    return path->text;
}

static int follow_plan(const struct plan *plan) {
    /* Its short runs are this same command, and have the variable. */
    if (plan->request->verifies && plan->request->kind == REQUEST_RUN && !getenv(TRIAL_VARIABLE))
        return verify_run(plan);
    if (placement_delegates(&plan->placement) && plan->request->kind == REQUEST_RUN)
        return delegate_run(plan);
    const struct buffer *warnings = &plan->request->warnings;
    bool speaks = plan->placement.node_rank <= 0 || !placement_shares_console(&plan->placement);
    for (size_t at = 0; speaks && at < warnings->size; at += strlen(warnings->data + at) + 1)
        complain("%s", warnings->data + at);
    const struct hardware *hardware = plan->request->hardware;
    if (plan->workers > hardware->cores && hardware->confined)
        complain("%d workers are confined to %d CPU%s, and will take turns; ask for more, as with "
                 "srun's --cpus-per-task or mpirun's --bind-to none",
                 plan->workers, hardware->cores, plural((uint64_t)hardware->cores));
    devices_warn(plan);
    if (plan->request->expects_gpus && plan->gpus == 0 &&
        !plan->request->hardware->other_accelerator)
        complain("%s asks for GPUs, but none is visible; the workers run on the CPU",
                 plan->request->expects_gpus);
    if (plan->request->kind == REQUEST_RUN)
        return job_run(plan);
    plan_print(plan);
    return 0;
}

static int launch(struct request *request) {
    struct fault fault;
    struct program program = {0};
    struct plan plan = {0};
    struct path runtime;
    int status = request_resolve(request, request->config_file, &fault) < 0
                     ? EXIT_WRONG_SETTING
                     : program_find(&program, request, &fault);
    if (status == 0 &&
        plan_make(&plan, request, &program, find_runtime(&request->settings, &runtime), &fault) < 0)
        status = EXIT_WRONG_SETTING;
    if (status == 0)
        status = follow_plan(&plan);
    else
        complain("%s", fault.text);
    plan_free(&plan);
    free((void *)program.argv);
    return status;
}

int main(int argc, char **argv) {
    end_when_memory_runs_out();
    fill_closed_streams();
    struct hardware hardware;
    hardware_detect(&hardware);
    struct request request;
    struct fault fault;
    int status = 0;
    if (request_parse(&request, argc, argv, &hardware, &fault) < 0) {
        complain("%s", fault.text);
        status = EXIT_WRONG_SETTING;
    } else if (request.kind == REQUEST_HELP) {
        help_print();
    } else if (request.kind == REQUEST_HELP_SETTINGS) {
        help_print_settings();
    } else if (request.kind == REQUEST_VERSION) {
        puts("accel-launch " ACCEL_RELEASE);
    } else {
        status = launch(&request);
    }
    request_free(&request);
    return status;
}
