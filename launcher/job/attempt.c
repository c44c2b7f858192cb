/* One attempt's processes: starting them, and following the keeper's news of them. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "config/base/clock.h"
#include "config/base/memory.h"
#include "launcher/job/state.h"
#include "launcher/nodes/nodes.h"
#include "launcher/report/excerpt.h"
#include "launcher/system/gpu/monitor.h"
#include "launcher/system/process/inspect.h"
#include "runtime/protocol/protocol.h"

static void note_exit(struct job *job, int rank, int status) {
    struct attempt *attempt = &job->attempt;
    struct worker *worker = &attempt->workers[rank];
    links_catch_up(job, rank);
    mpi_host_catch_up(&job->mpi);
    if (worker->mpi_abort_status)
        status = W_EXITCODE(worker->mpi_abort_status, 0);
    worker->exited = true;
    worker->status = status;
    worker->stopped_by = 0;
    int code = WIFSIGNALED(status) ? EXIT_SIGNAL_BASE + WTERMSIG(status) : WEXITSTATUS(status);
    if (code == EXIT_SIGNAL_BASE + SIGKILL && !worker->killed)
        worker->killed_for_memory =
            memory_kills() > attempt->memory_kills ||
            inspect_killed_for_memory(worker->runtime_pid ? worker->runtime_pid : worker->pid,
                                      attempt->started_ns);
    /* Its peers would wait for it for ever. The runtime's own use of MPI is seen to by its link. */
    if (code == 0 && worker->in_mpi && !worker->runtime_pid && !attempt->aborted &&
        !job->stop_signal) {
        records_say(job, "warning", "rank %d exited without MPI_Finalize", rank);
        job_event(job, (struct event){.kind = EVENT_ABANDONED, .rank = rank});
    }
    if (code != 0) {
        stream_catch_up(&worker->streams[STREAM_ERR]);
        error_files_read(job, rank, code);
    }
    bool for_peer = code != 0 && excerpt_blames_peer(&worker->streams[STREAM_ERR].tail);
    job_event(job, (struct event){for_peer ? EVENT_EXITED_FOR_PEER : EVENT_EXITED, rank, code, 0});
}

static void note_no_start(struct job *job, int rank, int error) {
    struct worker *worker = &job->attempt.workers[rank];
    worker->exited = true;
    worker->start_error = error;
    int status = error == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN;
    job_event(job, (struct event){EVENT_CANNOT_START, rank,
                                  job->attempt.start_fault.text[0] ? EXIT_FAILURE : status, 0});
}

static void take_news(struct job *job, const struct news *news) {
    int rank = job->attempt.first + news->rank;
    struct worker *worker = &job->attempt.workers[rank];
    if (news->kind == NEWS_STARTED)
        worker->pid = news->value;
    else if (news->kind == NEWS_CANNOT_START)
        note_no_start(job, rank, news->value);
    else if (WIFSTOPPED(news->value) || WIFCONTINUED(news->value))
        worker->stopped_by = WIFSTOPPED(news->value) ? WSTOPSIG(news->value) : 0;
    else
        note_exit(job, rank, news->value);
    if (job->following && job->attempt.active)
        follower_send_facts(job, rank);
}

static void read_news(struct job *job) {
    struct attempt *attempt = &job->attempt;
    while (attempt->active && attempt->news) {
        struct news news;
        ssize_t size = read(attempt->news->fd, &news, sizeof news);
        if (size == 0)
            watch_close(&attempt->news);
        if (size != sizeof news)
            return;
        take_news(job, &news);
    }
}

static void on_news(void *job) {
    /* A signal sent to the whole job must count as a stop, not as a worker's failure. */
    signals_read(job);
    read_news(job);
}

static void close_input(struct job *job) {
    links_close(job);
    for (int rank = job->attempt.first; rank < job->attempt.end; rank++)
        for (int which = 0; which < STREAM_COUNT; which++)
            stream_close(&job->attempt.workers[rank].streams[which]);
}

void attempt_on_keeper_exit(struct job *job, int status) {
    struct attempt *attempt = &job->attempt;
    read_news(job);
    stacks_cancel(job);
    if (status != 0) {
        job_event(job, (struct event){.kind = EVENT_KEEPER_LOST, .rank = attempt->first});
        struct pid_list spared = job->strangers;
        hooks_spare(job->hooks, &spared);
        children_kill_all(&spared);
    }
    for (int rank = job->attempt.first; rank < job->attempt.end; rank++)
        if (!attempt->workers[rank].exited)
            note_exit(job, rank, SIGKILL);
    close_input(job);
    checkup_finish(job);
    /* The summary names the folder, and whether another attempt follows depends on it. */
    folder_find(job, &(struct fault){0});
    attempt->keeper.pid = 0;
    job_event(job, (struct event){.kind = EVENT_SWEPT});
}

/* Real pipes, since `echo >/dev/stderr` fails on the sockets that libuv would make. */
static int open_output(struct job *job, int rank, struct keeper_worker *worker) {
    const struct plan *plan = job->plan;
    for (int which = 0; which < STREAM_COUNT; which++) {
        int ends[2];
        if (pipe2(ends, O_CLOEXEC) < 0)
            return -1;
        stream_open(&job->attempt.workers[rank].streams[which], &job->console, which,
                    plan->hidden[rank - job->attempt.first] >> which & 1,
                    job->attempt.world > 1 ? rank : -1, ends[0]);
        worker->output_fds[which] = ends[1];
    }
    return 0;
}

static int cannot_start(struct fault *fault) {
    return fail(fault, "cannot start the workers: %s", strerror(errno));
}

static int prepare_worker(struct job *job, int rank, struct keeper_worker *worker,
                          struct environment *own, struct fault *fault) {
    const struct seat *seat = &job->seat;
    struct stat pipe;
    if (open_output(job, rank, worker) < 0 || fstat(worker->output_fds[STREAM_OUT], &pipe) < 0)
        return cannot_start(fault);
    struct attempt_facts facts = {.number = job->attempt_number,
                                  .port = seat->port,
                                  .link_name = job->attempt.link_name,
                                  .master = job->master,
                                  .world = seat->world,
                                  .first = seat->first,
                                  .machine = seat->machine,
                                  .machines = seat->machines};
    plan_rank_environment(job->plan, rank - seat->first, &facts, own);
    error_files_add_rank(job, rank, own);
    environment_set_number(own, OUTPUT_VARIABLE, (int64_t)pipe.st_ino);
    if (hosting_add_rank(job, rank, own, &worker->inherited_fd, fault) < 0)
        return -1;
    worker->environment = environment_compose(&job->plan->shared, own);
    return 0;
}

static int start_keeper(struct job *job, struct fault *fault) {
    const struct plan *plan = job->plan;
    size_t count = (size_t)plan->workers;
    struct keeper_task task = {.path = plan->program->path.text,
                               .argv = plan->program->argv,
                               .workers = allocate(count, sizeof *task.workers),
                               .count = plan->workers,
                               .inheritance = &job->inheritance,
                               .has_input = job->attempt.first == 0,
                               .terminal_group =
                                   job->shares_terminal && job->attempt.first == 0 ? getpgrp() : 0,
                               .lock_fds = {job->folder.lock_fd, job->folder.fd},
                               .scratch = {job->mpi.world_folder.text, job->mpi.folder.text,
                                           job->attempt.error_folder.text}};
    struct environment *own = allocate(count, sizeof *own);
    int result = 0;
    for (int rank = 0; rank < plan->workers; rank++) {
        task.workers[rank] =
            (struct keeper_worker){.processors = plan->processors ? &plan->processors[rank] : NULL,
                                   .output_fds = {-1, -1},
                                   .inherited_fd = -1};
        if (result == 0)
            result = prepare_worker(job, job->attempt.first + rank, &task.workers[rank], &own[rank],
                                    fault);
    }
    if (result == 0 && keeper_start(&job->attempt.keeper, &task) < 0)
        result = cannot_start(fault);
    for (size_t rank = 0; rank < count; rank++) {
        close_fd(&task.workers[rank].output_fds[STREAM_OUT]);
        close_fd(&task.workers[rank].output_fds[STREAM_ERR]);
        close_fd(&task.workers[rank].inherited_fd);
        free((void *)task.workers[rank].environment);
        environment_free(&own[rank]);
    }
    free(task.workers);
    free(own);

    return result;
}

static int launch(struct job *job, struct fault *fault) {
    struct attempt *attempt = &job->attempt;
    if (!job->following) {
        int claimed = port_claim(&attempt->port, plan_named_port(job->plan));
        if (claimed < 0)
            fault_set(fault, "cannot get a port for %s: %s",
                      settings_cite(job->settings, LAUNCH_MASTER_PORT).text, strerror(errno));
        job->seat.port = attempt->port.number;
        if (job->coordinator)
            coordinator_start_others(job);
        if (claimed < 0)
            return -1;
    }
    if (folder_find(job, fault) < 0)
        return -1;
    if (links_open(job) < 0)
        return cannot_start(fault);
    if (hosting_begin_attempt(job, fault) < 0 || start_keeper(job, fault) < 0)
        return -1;
    attempt->news = watch_start(&job->loop, attempt->keeper.news_fd, on_news, job);
    return 0;
}

void attempt_start(struct job *job) {
    struct attempt *attempt = &job->attempt;
    *attempt =
        (struct attempt){.active = true,
                         .world = job->seat.world,
                         .first = job->seat.first,
                         .end = job->seat.first + job->plan->workers,
                         .workers = allocate((size_t)job->seat.world, sizeof *attempt->workers),
                         .port.claim_fd = -1,
                         .keeper.orders_fd = -1,
                         .board_fd = -1,
                         .arena_fd = -1,
                         .memory_kills = memory_kills(),
                         .started_ns = clock_now_ns()};
    for (int rank = attempt->first; rank < attempt->end; rank++)
        snprintf(attempt->workers[rank].host, HOST_BYTES, "%.*s", HOST_BYTES - 1,
                 job->plan->request->hardware->host);
    checkup_start(job);
    error_files_open(job);
    monitor_begin_attempt();
    if (launch(job, &attempt->start_fault) == 0) {
        /* A worker may use the run folder at once, so the launcher's files must be there first. */
        records_begin_attempt(job);
        keeper_order(&attempt->keeper, ORDER_START, 0, 0);
        return;
    }
    close_input(job);
    for (int rank = job->attempt.first; rank < job->attempt.end; rank++)
        note_no_start(job, rank, EAGAIN);
}

void attempt_free(struct job *job) {
    struct attempt *attempt = &job->attempt;
    error_files_close(job);
    for (int rank = 0; rank < attempt->world; rank++) {
        struct worker *worker = &attempt->workers[rank];
        stream_free(&worker->streams[STREAM_OUT]);
        stream_free(&worker->streams[STREAM_ERR]);
        buffer_free(&worker->stack);
        free(worker->error);
    }
    watch_close(&attempt->news);
    close_fd(&attempt->keeper.orders_fd);
    port_release(&attempt->port);
    mpi_host_end_world(&job->mpi);
    board_unmap(attempt->board, job->plan->workers);
    health_free(&attempt->health);
    disk_watch_free(&attempt->disk);
    buffer_free(&attempt->hang);
    buffer_free(&attempt->bootstrap_here.id);
    buffer_free(&attempt->bootstrap_of_all.id);
    free(attempt->samples);
    free(attempt->timed);
    free(attempt->workers);
    free(attempt->why_no_rescue);
    free(attempt->lost_node);
    *attempt = (struct attempt){0};
}

/* A SIGCONT that is not needed can do harm: it cancels the stop that a tracer is waiting for, and
 * LeakSanitizer traces every sanitized program at its exit. */
static bool is_stopped(const struct job *job, int rank) {
    const struct worker *worker = &job->attempt.workers[rank];
    return (!worker->exited && inspect_status(worker->pid).stopped) ||
           inspect_status(attempt_main_process(job, rank, 0)).stopped;
}

void attempt_wake(struct job *job, int rank) {
    if (is_stopped(job, rank))
        attempt_signal(job, rank, SIGCONT);
}

void attempt_signal(struct job *job, int rank, int signal) {
    struct worker *worker = &job->attempt.workers[rank];
    bool ends = signal == SIGINT || signal == SIGTERM;
    worker->terminated |= ends && !worker->exited;
    worker->killed |= signal == SIGKILL;
    keeper_order(&job->attempt.keeper, ORDER_SIGNAL, rank - job->attempt.first, signal);
    if (ends) { /* a stopped process would not act on it */
        attempt_wake(job, rank);
        return;
    }
    /* The trainer may have left its wrapper's group. Its open link shows that the pid is still its.
     */
    if (worker->link && worker->runtime_pid != worker->pid &&
        getpgid(worker->runtime_pid) != worker->pid)
        kill(worker->runtime_pid, signal);
}

pid_t attempt_main_process(const struct job *job, int rank, int signal) {
    const struct worker *worker = &job->attempt.workers[rank];
    if (worker->link)
        return worker->runtime_pid;
    return worker->exited || worker->pid == 0 ? 0 : inspect_behind_shells(worker->pid, signal);
}
