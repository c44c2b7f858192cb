/* The launcher's own signals. They are blocked and read from a descriptor, not caught as libuv
 * would, since it matters who sent one, and since the workers must inherit what `nohup` has
 * ignored. */
#include <stdlib.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "config/base/clock.h"
#include "launcher/job/state.h"
#include "launcher/plan/starter.h"

static bool is_ignored(int signal) {
    struct sigaction action;
    return sigaction(signal, NULL, &action) == 0 && action.sa_handler == SIG_IGN;
}

int signals_open(struct job *job) {
    /* A shell ignores INT for a background job, but `kill -INT` should still stop it cleanly. */
    static const int always[] = {SIGINT, SIGTERM, SIGUSR1, SIGUSR2, SIGCHLD, SIGCONT};
    static const int unless_ignored[] = {SIGHUP, SIGQUIT, SIGTSTP, SIGTTIN};
    sigset_t watched;
    sigemptyset(&watched);
    for (size_t i = 0; i < COUNT_OF(always); i++)
        sigaddset(&watched, always[i]);
    for (size_t i = 0; i < COUNT_OF(unless_ignored); i++)
        if (!is_ignored(unless_ignored[i]))
            sigaddset(&watched, unless_ignored[i]);
    if (getenv(DELEGATED_VARIABLE))
        sigaddset(&watched, SIGALRM);
    sigset_t blocked = watched;
    sigaddset(&blocked, SIGPIPE);
    sigaddset(&blocked, SIGXFSZ);
    sigprocmask(SIG_BLOCK, &blocked, &job->inheritance.signal_mask);
    for (size_t i = 0; i < COUNT_OF(always); i++) {
        if (is_ignored(always[i]))
            signal(always[i], SIG_DFL);
        sigdelset(&job->inheritance.signal_mask, always[i]);
    }
    int fd = signalfd(-1, &watched, SFD_CLOEXEC | SFD_NONBLOCK);
    if (fd >= 0)
        job->signals = watch_start(&job->loop, fd, signals_read, job);
    return fd < 0 ? -1 : 0;
}

int signals_warning(const struct job *job) {
    if (!job->plan->placement.slurm.in_job ||
        settings_is(job->settings, SLURM_WARNING_SIGNAL, "off"))
        return 0;
    return settings_is(job->settings, SLURM_WARNING_SIGNAL, "USR1") ? SIGUSR1 : SIGUSR2;
}

static void reap_children(struct job *job) {
    int status = 0;
    for (pid_t pid = 0; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
        if (job->attempt.active && pid == job->attempt.keeper.pid)
            attempt_on_keeper_exit(job, status);
        else
            stacks_on_exit(job, pid);
        hooks_on_exit(job->hooks, pid, status);
    }
}

static void signal_all(struct job *job, int signal) {
    for (int rank = job->attempt.first; rank < job->attempt.end; rank++)
        attempt_signal(job, rank, signal);
}

/* To the program alone: by default these two would kill its wrapper and its data loaders. */
static void pass_on(struct job *job, int signal) {
    if (signal == signals_warning(job))
        job_event(job, (struct event){.kind = EVENT_WARNING});
    if (!job->attempt.active)
        return;
    if (signal == SIGUSR1 && job->attempt.board)
        atomic_fetch_add(&job->attempt.board->save_requests, 1);
    for (int rank = job->attempt.first; rank < job->attempt.end; rank++) {
        const struct worker *worker = &job->attempt.workers[rank];
        /* A restarted trainer that has yet to open its run would die of it. The board tells it. */
        bool too_early = job->uses_runtime && !worker->runtime_pid;
        pid_t pid = too_early ? 0 : attempt_main_process(job, rank, signal);
        if (pid > 0)
            kill(pid, signal);
    }
}

/* Stops the workers, then ourselves by the same signal, so that the shell reports it as usual. */
static void suspend(struct job *job, int signal) {
    int64_t since = clock_now_ns();
    signal_all(job, SIGSTOP);
    sigset_t only;
    sigemptyset(&only);
    sigaddset(&only, signal);
    raise(signal);
    pthread_sigmask(SIG_UNBLOCK, &only, NULL);
    pthread_sigmask(SIG_BLOCK, &only, NULL);
    signal_all(job, SIGCONT);
    job->suspended_ns += clock_now_ns() - since;
}

static void request_stop(struct job *job, const struct signalfd_siginfo *info) {
    int signal = info->ssi_signo == SIGALRM ? SIGTERM : (int)info->ssi_signo;
    if (job->status >= 0) {
        /* Hooks have a deadline of their own, and a first signal does not shorten it. */
        if (!job->stop_signal && !hooks_are_idle(job->hooks)) {
            job->stop_signal = signal;
            return;
        }
        /* A repeated TERM is no reason to cut off the last words, which are already on a timer. */
        if (signal != SIGTERM || !job->stop_signal)
            job_abandon(job);
        return;
    }
    job->terminal_interrupt = signal == SIGINT && info->ssi_code == SI_KERNEL;
    job_event(job, (struct event){.kind = EVENT_SIGNAL, .code = signal});
}

void signals_read(void *context) {
    struct job *job = context;
    struct signalfd_siginfo info;
    while (read(job->signals->fd, &info, sizeof info) == sizeof info) {
        int signal = (int)info.ssi_signo;
        if (signal == SIGCHLD)
            reap_children(job);
        else if (signal == SIGUSR1 || signal == SIGUSR2)
            pass_on(job, signal);
        else if (signal == SIGTSTP || signal == SIGTTIN)
            suspend(job, signal);
        else if (signal == SIGCONT)
            health_forgive(&job->attempt.health, job_now(job));
        else
            request_stop(job, &info);
    }
}
