#include "launcher/commands/launch/rehearsal.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "launcher/base/command_line.h"
#include "launcher/commands/launch/signals.h"
#include "runtime/protocol/trial.h"

enum { SECONDS_BEFORE_HINT = 60 };

static struct command_line compose(const struct rehearsal *rehearsal,
                                   const struct request *request) {
    const struct settings *settings = &request->settings;
    struct command_line line = {0};
    for (int i = 0; i < request->options_end; i++)
        add_words(&line, request->argv[i]);
    command_line_make_harmless(&line, settings);
    add_words(&line, "--run-dir", rehearsal->folder.text, "-n",
              format_text("%d", rehearsal->workers));
    if (settings_has(settings, LAUNCH_LOG_DIR))
        add_words(&line, "--log-dir", format_text("%s/logs", rehearsal->folder.text));
    if (settings_word(settings, CHECKPOINT_RESUME) != RESUME_AUTO)
        add_words(&line, "--set=checkpoint.resume=auto");
    if (rehearsal->reference_workers)
        add_words(&line,
                  format_text("--set=training.reference_workers=%s", rehearsal->reference_workers));
    command_line_add(&line, (const char *const *)request->argv + request->options_end);
    return line;
}

/* In a session of its own, so that a terminal's Ctrl-C reaches it once, from us. */
static _Noreturn void become_launcher(const struct rehearsal *rehearsal,
                                      const struct request *request, const sigset_t *mask,
                                      pid_t parent) {
    struct command_line line = compose(rehearsal, request);
    char *trial = format_text("%s%" PRIu64, rehearsal->ends_in_kill ? TRIAL_KILL : TRIAL_END,
                              rehearsal->steps);
    int log = open(rehearsal->log.text, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    int nothing = open("/dev/null", O_RDONLY | O_CLOEXEC);
    if (log >= 0 && nothing >= 0 && setsid() >= 0 && prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 &&
        getppid() == parent && setenv(TRIAL_VARIABLE, trial, 1) == 0 &&
        dup2(nothing, STDIN_FILENO) >= 0 && dup2(log, STDOUT_FILENO) >= 0 &&
        dup2(log, STDERR_FILENO) >= 0 && sigprocmask(SIG_SETMASK, mask, NULL) == 0)
        execv(installed_file("bin/accel-launch").text, (char **)line.words);
    complain("cannot start a run: %s", strerror(errno));
    _exit(EXIT_CANNOT_RUN);
}

static void hint_if_silent(const struct rehearsal *rehearsal) {
    if (access(path_join(rehearsal->folder.text, trace_name_of(0).text).text, F_OK) < 0)
        complain("the program has not begun a step yet; its output is in %s. One that does not use "
                 "the runtime, such as a Trainer script without --managed, runs to its end",
                 rehearsal->log.text);
}

/* A scratch run is not worth saving, so any request to stop becomes QUIT. */
static int await_launcher(const struct rehearsal *rehearsal, pid_t pid, const sigset_t *signals,
                          int *stop_signal) {
    const struct timespec *patience = &(struct timespec){.tv_sec = SECONDS_BEFORE_HINT};
    int status = 0;
    while (waitpid(pid, &status, WNOHANG) == 0) {
        int signal = sigtimedwait(signals, NULL, patience);
        if (signal < 0 && errno == EAGAIN) {
            hint_if_silent(rehearsal);
            patience = NULL;
        } else if (signal > 0 && signal != SIGCHLD) {
            *stop_signal = signal;
            kill(pid, SIGQUIT);
        }
    }
    return exit_status_of(status);
}

int rehearsal_run(const struct rehearsal *rehearsal, const struct request *request,
                  int *stop_signal) {
    static const int stops[] = {SIGINT, SIGTERM, SIGHUP, SIGQUIT};
    sigset_t signals, before;
    sigemptyset(&signals);
    sigaddset(&signals, SIGCHLD);
    signal(SIGCHLD, SIG_DFL);
    /* A script's `&` ignores these, and the launcher would then ignore our QUIT. */
    signal(SIGINT, SIG_DFL);
    signal(SIGQUIT, SIG_DFL);
    for (size_t i = 0; i < COUNT_OF(stops); i++)
        sigaddset(&signals, stops[i]);
    if (signals_is_ignored(SIGHUP))
        sigdelset(&signals, SIGHUP); /* as under nohup */
    sigprocmask(SIG_BLOCK, &signals, &before);
    pid_t parent = getpid(), pid = fork();
    if (pid == 0)
        become_launcher(rehearsal, request, &before, parent);
    if (pid < 0)
        complain("cannot start a run: %s", strerror(errno));
    int status = pid < 0 ? EXIT_CANNOT_RUN : await_launcher(rehearsal, pid, &signals, stop_signal);
    sigprocmask(SIG_SETMASK, &before, NULL);
    return status;
}
