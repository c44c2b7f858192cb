#include "launcher/commands/launch/signals.h"

#include <stdlib.h>
#include <sys/signalfd.h>

#include "launcher/plan/starter.h"

bool signals_is_ignored(int signal) {
    struct sigaction action;
    return sigaction(signal, NULL, &action) == 0 && action.sa_handler == SIG_IGN;
}

int signals_open(sigset_t *for_workers) {
    /* A shell ignores INT for a background job, but `kill -INT` should still stop it cleanly. */
    static const int always[] = {SIGINT, SIGTERM, SIGUSR1, SIGUSR2, SIGCHLD, SIGCONT};
    static const int unless_ignored[] = {SIGHUP, SIGQUIT, SIGTSTP, SIGTTIN};
    sigset_t watched;
    sigemptyset(&watched);
    for (size_t i = 0; i < COUNT_OF(always); i++)
        sigaddset(&watched, always[i]);
    for (size_t i = 0; i < COUNT_OF(unless_ignored); i++)
        if (!signals_is_ignored(unless_ignored[i]))
            sigaddset(&watched, unless_ignored[i]);
    if (getenv(DELEGATED_VARIABLE))
        sigaddset(&watched, SIGALRM);
    sigset_t blocked = watched;
    sigaddset(&blocked, SIGPIPE);
    sigaddset(&blocked, SIGXFSZ);
    sigprocmask(SIG_BLOCK, &blocked, for_workers);
    for (size_t i = 0; i < COUNT_OF(always); i++) {
        if (signals_is_ignored(always[i]))
            signal(always[i], SIG_DFL);
        sigdelset(for_workers, always[i]);
    }
    return signalfd(-1, &watched, SFD_CLOEXEC | SFD_NONBLOCK);
}

void signals_suspend(int signal) {
    sigset_t only;
    sigemptyset(&only);
    sigaddset(&only, signal);
    raise(signal);
    pthread_sigmask(SIG_UNBLOCK, &only, NULL);
    pthread_sigmask(SIG_BLOCK, &only, NULL);
}
