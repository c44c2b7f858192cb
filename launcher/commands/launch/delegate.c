#include "launcher/commands/launch/delegate.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "config/base/clock.h"
#include "config/sources.h"
#include "launcher/base/support.h"
#include "launcher/net/token.h"
#include "launcher/plan/starter.h"

#define LAST_WORDS_S 15
#define PUSH_EVERY_NS (5 * NS_PER_S)

static _Noreturn void become_tool(struct buffer *words, const sigset_t *mask) {
    char **argv = allocate(words->size, sizeof *argv);
    for (size_t at = 0, count = 0; at < words->size; at += strlen(words->data + at) + 1)
        argv[count++] = words->data + at;
    /* Out of the terminal's reach: a Ctrl-C must come through us. */
    setsid();
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    sigprocmask(SIG_SETMASK, mask, NULL);
    /* Node 0's summary explains a failure. This is --quiet, a flag that Open MPI 5 would reject. */
    setenv("OMPI_MCA_orte_execute_quiet", "1", 0);
    execvp(words->data, argv);
    complain("cannot run %s, which is to start the other machines' launchers: %s", words->data,
             strerror(errno));
    _exit(EXIT_NOT_FOUND);
}

struct delegation {
    const struct plan *plan;
    pid_t tool;
    struct path verdict_file;
    int stop;
    int64_t give_up_at_ns, ask_again_at_ns;
};

/* False if there is no such step yet. */
static bool stop_step(const struct slurm *slurm) {
    static char script[] =
        "step=$(squeue -hs -j \"$1\" -o '%i %j' | sed -n \"s/ accel-$PPID\\$//p\") && "
        "[ -n \"$step\" ] && scancel --signal=TERM $step";
    char *argv[] = {"sh", "-c", script, "sh", (char *)slurm->job, NULL};
    pid_t pid = 0;
    int status = 1;
    return posix_spawnp(&pid, *argv, NULL, NULL, argv, environ) == 0 &&
           waitpid(pid, &status, 0) == pid && status == 0;
}

static void allow(struct delegation *delegation, double seconds) {
    int64_t due = clock_now_ns() + ns_from_seconds(seconds);
    delegation->give_up_at_ns = due < delegation->give_up_at_ns ? due : delegation->give_up_at_ns;
}

/* The launchers keep the grace, and extend it for a save, so a deadline here would kill that save.
 * The request is repeated instead, since the first may have come before they had started. */
static bool ask_to_stop(struct delegation *delegation) {
    const struct plan *plan = delegation->plan;
    delegation->ask_again_at_ns =
        clock_now_ns() +
        ns_from_seconds(settings_real(&plan->request->settings, SUPERVISOR_GRACE) + LAST_WORDS_S);
    return plan->placement.starter == TO_CALL_SRUN ? stop_step(&plan->placement.slurm)
                                                   : kill(delegation->tool, SIGALRM) == 0;
}

static void pass_on(struct delegation *delegation, int signal) {
    if (signal == SIGUSR1 || signal == SIGUSR2) {
        kill(delegation->tool, signal);
    } else if (signal == SIGQUIT || (signal == SIGINT && delegation->stop == SIGINT)) {
        delegation->stop = delegation->stop ? delegation->stop : signal;
        allow(delegation, 0);
    } else if (signal > 0 && signal != SIGCHLD && !delegation->stop) {
        delegation->stop = signal;
        if (!ask_to_stop(delegation))
            allow(delegation, 0);
    }
}

/* The launchers wait for their hooks after the verdict, and ending the tool would kill those. */
static double time_after_verdict(const struct settings *settings) {
    return LAST_WORDS_S +
           (settings_have_hooks(settings) ? settings_real(settings, HOOKS_TIMEOUT) : 0);
}

static int wait_for_tool(struct delegation *delegation, const sigset_t *watched) {
    int status = 0, verdict = -1;
    for (int pushes = 0;;) {
        bool ended = waitpid(delegation->tool, &status, WNOHANG) == delegation->tool;
        verdict = (int)file_figure(delegation->verdict_file.text, "status ", 256);
        if (ended)
            break;
        if (verdict < 256)
            allow(delegation, time_after_verdict(&delegation->plan->request->settings));
        if (clock_now_ns() >= delegation->ask_again_at_ns)
            ask_to_stop(delegation);
        if (clock_now_ns() - pushes * PUSH_EVERY_NS >= delegation->give_up_at_ns)
            kill(delegation->tool, pushes++ ? SIGKILL : SIGTERM);
        pass_on(delegation, sigtimedwait(watched, NULL, &(struct timespec){.tv_nsec = 500000000}));
    }
    int code = exit_status_of(status);
    if (verdict == 256 && code != 0 && !delegation->stop &&
        delegation->plan->placement.starter == TO_CALL_MPIRUN)
        complain("mpirun ended with status %d; if nothing above says why, check that ssh reaches "
                 "each host without a password, and that it has Open MPI and this accel",
                 code);
    code = verdict < 256 ? verdict : code;
    return delegation->stop && code > EXIT_SIGNAL_BASE ? EXIT_SIGNAL_BASE + delegation->stop : code;
}

/* One that cannot be run, or that names no maker, is left to speak for itself. */
static int check_mpirun(struct fault *fault) {
    /* NOLINTNEXTLINE(cert-env33-c): the command is a constant. */
    FILE *pipe = popen("mpirun --version 2>&1 </dev/null", "re");
    if (!pipe)
        return 0;
    struct buffer version = {0};
    file_read_rest(fileno(pipe), 1 << 16, &version);
    pclose(pipe);
    const char *text = buffer_text(&version);
    const char *maker = strstr(text, "Intel(R) MPI") ? "Intel MPI"
                        : strstr(text, "HYDRA")      ? "MPICH or MVAPICH"
                                                     : NULL;
    buffer_free(&version);
    return maker
               ? fail(
                     fault,
                     "--hosts needs the mpirun of Open MPI, but the one in PATH is that of %s; put "
                     "Open MPI's before it, or start a launcher on each machine with --nodes and "
                     "--rendezvous",
                     maker)
               : 0;
}

int delegate_run(const struct plan *plan) {
    struct fault fault;
    struct buffer token = {0}, words = {0};
    int loaded = token_load(&plan->request->settings, &token, &fault);
    setenv(TOKEN_VARIABLE, buffer_text(&token), 1);
    buffer_free(&token);
    if (loaded < 0 || (plan->placement.starter == TO_CALL_MPIRUN && check_mpirun(&fault) < 0)) {
        complain("%s", fault.text);
        return EXIT_WRONG_SETTING;
    }
    struct delegation delegation = {.plan = plan,
                                    .verdict_file = sources_personal_file("verdict-XXXXXX"),
                                    .give_up_at_ns = NEVER,
                                    .ask_again_at_ns = NEVER};
    folder_make(sources_personal_file(".").text);
    close_fd(&(int){mkstemp(delegation.verdict_file.text)});
    setenv(DELEGATED_VARIABLE, delegation.verdict_file.text, 1);
    starter_command(plan, &words);

    static const int signals[] = {SIGINT, SIGTERM, SIGQUIT, SIGUSR1, SIGUSR2, SIGCHLD};
    sigset_t watched, previous;
    sigemptyset(&watched);
    for (size_t i = 0; i < COUNT_OF(signals); i++)
        sigaddset(&watched, signals[i]);
    if (signal(SIGHUP, SIG_IGN) != SIG_IGN) /* not under nohup */
        sigaddset(&watched, SIGHUP);
    signal(SIGCHLD, SIG_DFL);
    sigprocmask(SIG_BLOCK, &watched, &previous);
    delegation.tool = fork();
    if (delegation.tool == 0)
        become_tool(&words, &previous);
    buffer_free(&words);
    if (delegation.tool < 0)
        complain("cannot start a process: %s", strerror(errno));
    int status = delegation.tool < 0 ? EXIT_FAILURE : wait_for_tool(&delegation, &watched);
    unlink(delegation.verdict_file.text);
    return status;
}
