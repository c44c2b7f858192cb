#include "launcher/system/process/keeper.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "config/base/clock.h"
#include "config/base/files.h"
#include "launcher/base/support.h"
#include "launcher/system/process/children.h"

/* Leftovers get this long to end by themselves: a `tee` is still writing its last lines. */
enum { LINGER_MS = 100 };

struct order {
    int32_t kind, rank, signal, unused;
};

struct keeping {
    struct keeper_task *task;
    pid_t self, launcher;
    int news_fd, orders_fd, null_fd;
    int64_t next_sweep_ns;
    struct pid_list asked; /* leftovers that have been sent TERM */
    int starting_rank, start_error;
    bool stays;
};

static void tell(const struct keeping *keeping, struct news news) {
    file_write_all(keeping->news_fd, &news, sizeof news);
}

static bool shares_terminal(const struct keeper_task *task, int rank) {
    return rank == 0 && task->terminal_group > 0;
}

/* Runs in the keeper's memory, while the keeper waits, until the exec. */
static int become_worker(void *argument) {
    struct keeping *keeping = argument;
    const struct keeper_task *task = keeping->task;
    int rank = keeping->starting_rank;
    const struct keeper_worker *worker = &task->workers[rank];
    setpgid(0, shares_terminal(task, rank) ? task->terminal_group : 0);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != keeping->self) /* it died before the line above took effect */
        return 1;
    prctl(PR_SET_PTRACER, keeping->launcher);
    if (((rank == 0 && task->has_input) || dup2(keeping->null_fd, STDIN_FILENO) >= 0) &&
        dup2(worker->output_fds[0], STDOUT_FILENO) >= 0 &&
        dup2(worker->output_fds[1], STDERR_FILENO) >= 0) {
        if (worker->inherited_fd >= 0)
            fcntl(worker->inherited_fd, F_SETFD, 0);
        setrlimit(RLIMIT_NOFILE, &task->inheritance->open_files);
        if (worker->processors)
            sched_setaffinity(0, sizeof *worker->processors, worker->processors);
        sigprocmask(SIG_SETMASK, &task->inheritance->signal_mask, NULL);
        execve(task->path, task->argv, worker->environment);
    }
    keeping->start_error = errno;
    return 1;
}

static void start_worker(struct keeping *keeping, int rank) {
    static _Alignas(16) char stack[64 * 1024];
    keeping->starting_rank = rank;
    pid_t pid = keeping->start_error ? -1
                                     : clone(become_worker, stack + sizeof stack,
                                             CLONE_VM | CLONE_VFORK | SIGCHLD, keeping);
    if (pid < 0 && !keeping->start_error)
        keeping->start_error = errno;
    if (keeping->start_error) {
        tell(keeping, (struct news){NEWS_CANNOT_START, rank, keeping->start_error, 0});
        return;
    }
    keeping->task->workers[rank].pid = pid;
    keeping->task->workers[rank].alive = true;
    tell(keeping, (struct news){NEWS_STARTED, rank, pid, 0});
}

/* Returns the lowest of our descriptors from `from` on, or INT_MAX. */
static int next_of_ours(const struct keeping *keeping, int from) {
    const struct keeper_task *task = keeping->task;
    const int own[] = {keeping->orders_fd, keeping->news_fd, keeping->null_fd, task->lock_fds[0],
                       task->lock_fds[1]};
    int next = INT_MAX;
    for (size_t i = 0; i < COUNT_OF(own); i++)
        next = own[i] >= from && own[i] < next ? own[i] : next;
    for (int i = 0; task->may_replace && i < 2 * task->count; i++) {
        int fd = task->workers[i / 2].output_fds[i % 2];
        next = fd >= from && fd < next ? fd : next;
    }
    return next;
}

static void close_between(int first, int end) {
#ifdef SYS_close_range
    if (first >= end || syscall(SYS_close_range, first, end - 1, 0) == 0)
        return;
#endif
    for (int fd = first, limit = getdtablesize(); fd < end && fd < limit; fd++)
        close(fd);
}

/* A copy of a pipe or socket kept here would hide its closing from the other end. */
static void close_all_but_ours(const struct keeping *keeping) {
    bool keeps_input = keeping->task->may_replace && keeping->task->has_input;
    for (int fd = keeps_input ? STDOUT_FILENO : STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        if (next_of_ours(keeping, fd) != fd)
            dup2(keeping->null_fd, fd);
    for (int last = STDERR_FILENO; last < INT_MAX;) {
        int next = next_of_ours(keeping, last + 1);
        close_between(last + 1, next);
        last = next;
    }
}

static void signal_worker(struct keeper_task *task, int rank, int signal) {
    struct keeper_worker *worker = &task->workers[rank];
    worker->terminated |= signal == SIGTERM && !shares_terminal(task, rank);
    siginfo_t info;
    /* A group outlives its leader, and its number is safe to use while it has a child of ours. */
    if (worker->pid > 0 && !shares_terminal(task, rank) &&
        waitid(P_PGID, (id_t)worker->pid, &info, WEXITED | WNOHANG | WNOWAIT) == 0)
        kill(-worker->pid, signal);
    if (worker->alive && getpgid(worker->pid) != worker->pid)
        kill(worker->pid, signal);
}

/* Returns what waitpid does. */
static pid_t reap(struct keeping *keeping, pid_t which) {
    int status = 0;
    struct rusage usage = {0};
    pid_t pid = wait4(which, &status, WNOHANG | WUNTRACED | WCONTINUED, &usage);
    for (int rank = 0; pid > 0 && rank < keeping->task->count; rank++) {
        struct keeper_worker *worker = &keeping->task->workers[rank];
        if (worker->alive && worker->pid == pid) {
            worker->alive = WIFSTOPPED(status) || WIFCONTINUED(status);
            tell(keeping,
                 (struct news){NEWS_STATUS, rank, status, (uint32_t)(usage.ru_maxrss / 1024)});
        }
    }
    return pid;
}

/* False once there is no child at all. */
static bool reap_all(struct keeping *keeping, int signals_fd) {
    /* waitpid goes by age, but a pending SIGCHLD names the child that died first. */
    struct signalfd_siginfo first;
    if (read(signals_fd, &first, sizeof first) == sizeof first && first.ssi_pid > 0)
        reap(keeping, (pid_t)first.ssi_pid);
    pid_t pid = 0;
    while ((pid = reap(keeping, -1)) > 0) {
    }
    return pid == 0;
}

static bool group_was_terminated(const struct keeper_task *task, pid_t group) {
    for (int rank = 0; rank < task->count; rank++)
        if (task->workers[rank].pid == group)
            return task->workers[rank].terminated;
    return false;
}

static void ask_leftovers_to_end(struct keeping *keeping) {
    struct pid_list children;
    children_list(&children);
    for (size_t i = 0; i < children.count; i++) {
        pid_t pid = children.pids[i];
        if (pid_list_has(&keeping->asked, pid))
            continue;
        if (!group_was_terminated(keeping->task, getpgid(pid)))
            kill(pid, SIGTERM);
        kill(pid, SIGCONT);
    }
    keeping->asked = children;
    keeping->next_sweep_ns = clock_now_ns() + LINGER_MS * NS_PER_MS;
}

static void replace_worker(struct keeping *keeping, int rank) {
    struct keeper_worker *worker = &keeping->task->workers[rank];
    signal_worker(keeping->task, rank, SIGKILL);
    worker->environment = worker->replacement_environment;
    worker->inherited_fd = -1;
    worker->terminated = false;
    keeping->start_error = 0;
    start_worker(keeping, rank);
}

/* False when it is time to kill what is left. */
static bool obey(struct keeping *keeping) {
    struct order order;
    if (read(keeping->orders_fd, &order, sizeof order) != sizeof order || order.kind == ORDER_KILL)
        return false;
    if (order.kind == ORDER_SWEEP)
        keeping->next_sweep_ns = clock_now_ns() + LINGER_MS * NS_PER_MS;
    else if (order.kind == ORDER_STAY)
        keeping->stays = true;
    else if (order.kind == ORDER_REPLACE)
        replace_worker(keeping, order.rank);
    else
        signal_worker(keeping->task, order.rank, order.signal);
    return true;
}

static void keep(struct keeping *keeping) {
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGCHLD);
    int signals_fd = signalfd(-1, &signals, SFD_NONBLOCK | SFD_CLOEXEC);
    struct pollfd watched[] = {{keeping->orders_fd, POLLIN, 0}, {signals_fd, POLLIN, 0}};
    while (signals_fd >= 0 &&
           (reap_all(keeping, signals_fd) || (keeping->stays && keeping->next_sweep_ns == NEVER))) {
        if (clock_now_ns() >= keeping->next_sweep_ns)
            ask_leftovers_to_end(keeping);
        poll(watched, COUNT_OF(watched), keeping->next_sweep_ns == NEVER ? -1 : LINGER_MS);
        if (watched[0].revents && !obey(keeping))
            break;
    }
    /* Whole groups first: that is atomic even against a worker that keeps forking. */
    for (int rank = 0; rank < keeping->task->count; rank++)
        signal_worker(keeping->task, rank, SIGKILL);
    children_kill_all(&(struct pid_list){0});
}

/* A living launcher keeps its end of the orders open until the keeper has exited. */
static void tidy_if_launcher_died(const struct keeping *keeping) {
    struct pollfd orders = {keeping->orders_fd, 0, 0};
    if (poll(&orders, 1, 0) != 1 || !(orders.revents & POLLHUP))
        return;
    for (size_t i = 0; i < COUNT_OF(keeping->task->scratch); i++)
        if (keeping->task->scratch[i][0])
            folder_remove(keeping->task->scratch[i]);
}

static _Noreturn void run_keeper(struct keeper_task *task, pid_t launcher, int orders_fd,
                                 int news_fd) {
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, NULL);
    setpgid(0, 0);
    prctl(PR_SET_NAME, "accel-keeper");
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    struct keeping keeping = {.task = task,
                              .self = getpid(),
                              .launcher = launcher,
                              .news_fd = news_fd,
                              .orders_fd = orders_fd,
                              .null_fd = open("/dev/null", O_RDONLY | O_CLOEXEC),
                              .next_sweep_ns = NEVER};
    struct order start;
    if (read(orders_fd, &start, sizeof start) == sizeof start)
        for (int rank = 0; rank < task->count; rank++)
            start_worker(&keeping, rank);
    close_all_but_ours(&keeping);
    keep(&keeping);
    tidy_if_launcher_died(&keeping);
    _exit(0);
}

int keeper_start(struct keeper *keeper, struct keeper_task *task) {
    int news[2] = {-1, -1}, orders[2] = {-1, -1};
    pid_t launcher = getpid();
    keeper->pid = pipe2(news, O_CLOEXEC) == 0 && pipe2(orders, O_CLOEXEC) == 0 ? fork() : -1;
    if (keeper->pid == 0) {
        close(orders[1]);
        run_keeper(task, launcher, orders[0], news[1]);
    }
    close_fd(&news[1]);
    close_fd(&orders[0]);
    if (keeper->pid < 0) {
        close_fd(&news[0]);
        close_fd(&orders[1]);
    }
    keeper->news_fd = news[0];
    keeper->orders_fd = orders[1];
    return keeper->pid < 0 ? -1 : 0;
}

void keeper_order(const struct keeper *keeper, enum order_kind kind, int rank, int signal) {
    /* A keeper that is gone has nothing left to signal. */
    if (keeper->orders_fd >= 0)
        file_write_all(keeper->orders_fd, &(struct order){(int32_t)kind, rank, signal, 0},
                       sizeof(struct order));
}
