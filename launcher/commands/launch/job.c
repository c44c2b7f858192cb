#include "launcher/commands/launch/job.h"

#include <errno.h>
#include <string.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "launcher/base/watch.h"
#include "launcher/commands/launch/node.h"
#include "launcher/commands/launch/signals.h"
#include "launcher/coordinator/coordinator.h"

enum { TICK_MS = 1000 / TICKS_PER_S };
/* After a stop, for a reader of our output. Otherwise a slow one gets all of it. */
#define LAST_WORDS_NS (2 * NS_PER_S)
/* For errands, of which the longest that ends by itself asks Slurm for a requeue. */
#define LAST_ERRANDS_NS (60 * NS_PER_S)

struct job {
    const struct plan *plan;
    uv_loop_t loop;
    uv_timer_t tick;
    uv_prepare_t before_waiting;
    struct console console;
    struct services services;
    struct hooks *hooks;
    struct watch *signals;
    struct node *node;
    bool warned_of_output;

    int status; /* -1 until the verdict */
    bool is_urgent, was_signalled;
    int64_t hooks_ended_ns; /* after the verdict; or 0 */
};

/* Leaves without waiting for output that nobody reads, or for a disk. */
static _Noreturn void abandon(struct job *job) {
    hooks_close(job->hooks);
    _exit(job->status);
}

static void on_end(void *context, int status, bool is_urgent) {
    struct job *job = context;
    job->status = status;
    job->is_urgent = is_urgent;
    hooks_finish(job->hooks);
}

static void leave_when_done(struct job *job) {
    int64_t now = services_now(&job->services);
    if (job->status < 0 || !hooks_are_idle(job->hooks))
        return;
    job->hooks_ended_ns = job->hooks_ended_ns ? job->hooks_ended_ns : now;
    int64_t waited_ns = now - job->hooks_ended_ns;
    bool has_errands = !errands_are_done(job->services.errands),
         has_output = !console_is_drained(&job->console);
    if (!has_errands && !has_output)
        uv_stop(&job->loop);
    else if (job->is_urgent ? waited_ns >= LAST_WORDS_NS && !node_is_needed(job->node)
                            : waited_ns >= LAST_ERRANDS_NS && !has_output)
        abandon(job);
}

static void before_waiting(uv_prepare_t *handle) {
    struct job *job = handle->data;
    errands_collect(job->services.errands);
    node_deliver(job->node);
    console_hold(&job->console, false);
    leave_when_done(job);
}

static void reap_children(struct job *job, struct agent *agent) {
    int status = 0;
    for (pid_t pid = 0; (pid = waitpid(-1, &status, WNOHANG | WUNTRACED | WCONTINUED)) > 0;) {
        if (WIFEXITED(status) || WIFSIGNALED(status))
            hooks_on_exit(job->hooks, pid, status);
        if (agent)
            agent_on_child(agent, pid, status);
    }
}

static void suspend(struct job *job, struct agent *agent, int signal) {
    int64_t since = clock_now_ns();
    if (agent)
        agent_signal_all(agent, SIGSTOP);
    signals_suspend(signal);
    if (agent)
        agent_signal_all(agent, SIGCONT);
    job->services.suspended_ns += clock_now_ns() - since;
}

static void request_stop(struct job *job, int signal, bool from_terminal) {
    struct agent *agent = node_agent(job->node);
    if (job->status < 0 && agent)
        agent_on_stop(agent, from_terminal);
    /* Hooks have a deadline of their own, which a first signal does not shorten. Nor is a repeated
     * TERM a reason to cut off the last words, which are already on a timer. */
    bool is_first = !job->is_urgent && !job->was_signalled;
    bool waits =
        node_is_needed(job->node) || (is_first ? !hooks_are_idle(job->hooks) : signal == SIGTERM);
    if (job->status < 0)
        node_report_signal(job->node, EVENT_SIGNAL, signal);
    else if (!waits)
        abandon(job);
    job->is_urgent |= job->status >= 0;
    job->was_signalled = true;
}

static void read_signals(void *context) {
    struct job *job = context;
    struct agent *agent = node_agent(job->node);
    struct signalfd_siginfo info;
    while (read(job->signals->fd, &info, sizeof info) == sizeof info) {
        int signal = (int)info.ssi_signo;
        if (signal == plan_warning_signal(job->plan))
            node_report_signal(job->node, EVENT_WARNING, 0);
        if (signal == SIGCHLD)
            reap_children(job, agent);
        else if (signal == SIGTSTP || signal == SIGTTIN)
            suspend(job, agent, signal);
        else if (signal == SIGCONT)
            node_forgive(job->node);
        else if (signal != SIGUSR1 && signal != SIGUSR2)
            request_stop(job, signal == SIGALRM ? SIGTERM : signal,
                         signal == SIGINT && info.ssi_code == SI_KERNEL);
        else if (agent)
            agent_pass_on(agent, signal);
    }
}

static void on_tick(uv_timer_t *timer) {
    struct job *job = timer->data;
    /* After SIGSTOP the timer fires before the SIGCONT is read that excuses the gap. */
    if (job->signals)
        read_signals(job);
    errands_collect(job->services.errands);
    node_tick(job->node);
}

static void on_drained(uv_async_t *wake) {
    struct job *job = wake->data;
    int error = sink_take_error(&job->console.sinks[STREAM_OUT]);
    if (error && error != EPIPE && !job->warned_of_output)
        console_say(&job->console, "cannot write the output: %s; the job goes on", strerror(error));
    job->warned_of_output |= error != 0;
    if (job->status < 0 &&
        (error == EPIPE || sink_take_error(&job->console.sinks[STREAM_ERR]) == EPIPE))
        request_stop(job, SIGPIPE, false);
    if (node_agent(job->node))
        agent_on_drained(node_agent(job->node));
}

static void on_warning(void *context, const char *text) {
    const struct job *job = context;
    node_warn(job->node, text);
}

static int raise_file_limit(const struct plan *plan, struct rlimit *before, struct fault *fault) {
    getrlimit(RLIMIT_NOFILE, before);
    rlim_t wanted = plan_open_files(plan, MOST_WORKERS) + 2 * (rlim_t)plan->placement.most_nodes +
                    MOST_STRANGERS + MOST_SPARES + before->rlim_cur;
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){min_u64(wanted, before->rlim_max), before->rlim_max});
    return plan_check_workers(plan, plan->workers, fault);
}

static void open_job(struct job *job, struct role *role) {
    const struct plan *plan = job->plan;
    struct inheritance inheritance;
    struct fault fault;
    console_open(&job->console, &job->loop, on_drained, job);
    job->console.on_warning = on_warning;
    job->services = (struct services){.loop = &job->loop,
                                      .console = &job->console,
                                      .errands = errands_open(&job->loop, &job->console)};
    job->hooks = hooks_open(&job->loop, &plan->request->settings,
                            (struct hook_calls){.on_warning = on_warning, .context = job});
    placement_warn(&plan->placement);
    bool is_sound = raise_file_limit(plan, &inheritance.open_files, &fault) == 0 &&
                    role_choose(role, plan, &fault) == 0;
    int fd = signals_open(&inheritance.signal_mask);
    if (fd >= 0)
        job->signals = watch_start(&job->loop, fd, read_signals, job);
    else if (is_sound)
        fault_set(&fault, "cannot watch for signals: %s", strerror(errno));
    job->node = node_open((struct node_setup){.services = &job->services,
                                              .plan = plan,
                                              .hooks = job->hooks,
                                              .inheritance = inheritance,
                                              .role = role,
                                              .read_signals = read_signals,
                                              .on_end = on_end,
                                              .context = job},
                          is_sound && fd >= 0 ? NULL : &fault);
    uv_timer_init(&job->loop, &job->tick);
    uv_prepare_init(&job->loop, &job->before_waiting);
    job->tick.data = job->before_waiting.data = job;
    uv_update_time(&job->loop);
    uv_timer_start(&job->tick, on_tick, TICK_MS, TICK_MS);
    uv_prepare_start(&job->before_waiting, before_waiting);
}

static void close_job(struct job *job) {
    watch_close(&job->signals);
    uv_close((uv_handle_t *)&job->tick, NULL);
    uv_close((uv_handle_t *)&job->before_waiting, NULL);
    node_close(job->node);
    hooks_close(job->hooks);
    errands_close(job->services.errands);
    console_close(&job->console);
    uv_run(&job->loop, UV_RUN_DEFAULT);
    uv_loop_close(&job->loop);
}

/* libuv would abort without a word. */
static void *allocate_for_libuv(size_t size) {
    return allocate(1, size);
}

static void *reallocate_for_libuv(void *memory, size_t size) {
    return must_have(realloc(memory, size));
}

int job_run(const struct plan *plan) {
    struct job job = {.plan = plan, .status = -1};
    struct role role = {.listener_fd = -1};
    uv_replace_allocator(allocate_for_libuv, reallocate_for_libuv, allocate, free);
    int error = uv_loop_init(&job.loop);
    if (error < 0) {
        complain("cannot start the event loop: %s", uv_strerror(error));
        return EXIT_FAILURE;
    }
    open_job(&job, &role);
    /* The loop polls once more after uv_stop, and may then begin something new. */
    do
        uv_run(&job.loop, UV_RUN_DEFAULT);
    while (!errands_are_done(job.services.errands) || !console_is_drained(&job.console));
    close_job(&job);
    role_free(&role);
    return job.status;
}
