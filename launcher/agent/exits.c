#include "launcher/agent/exits.h"

#include <errno.h>
#include <sys/wait.h>
#include <unistd.h>

#include "config/base/memory.h"
#include "launcher/agent/error_files.h"
#include "launcher/agent/links.h"
#include "launcher/agent/reporting.h"
#include "launcher/agent/stacks.h"
#include "launcher/agent/tidying.h"
#include "launcher/report/excerpt.h"
#include "launcher/system/process/inspect.h"

/* A keeper that Slurm suspends along with the launcher is continued along with it too. */
enum { TICKS_BEFORE_WAKING_KEEPER = 3, TICKS_FOR_READING = 2 * TICKS_PER_S };

struct reading {
    struct errand errand;
    struct path folder, logs;
    int rank, code;
    json_t *error;
};

/* Returns the worker's status as a shell gives it. */
static int note_exit(struct agent *agent, int rank, int status) {
    struct attempt *attempt = &agent->attempt;
    struct worker *worker = attempt_worker(attempt, rank);
    struct worker_facts *facts = &worker->facts;
    links_catch_up(attempt, rank);
    mpi_host_catch_up(agent->mpi);
    if (facts->mpi_abort_status)
        status = W_EXITCODE(facts->mpi_abort_status, 0);
    facts->exited = true;
    facts->status = status;
    facts->stopped_by = 0;
    int code = exit_status_of(status);
    if (code == EXIT_SIGNAL_BASE + SIGKILL && !worker->killed)
        facts->killed_for_memory = memory_kills() > attempt->memory_kills ||
                                   inspect_killed_for_memory(facts_pid(facts), attempt->started_ns);
    /* Its peers would wait for it for ever. The runtime's own use of MPI is seen to by its link. */
    if (code == 0 && facts->in_mpi && !facts->runtime_pid && !attempt->aborted &&
        !agent->is_stopping) {
        tell_user(agent, "warning", "rank %d exited without MPI_Finalize", rank);
        tell_of_rank(agent, EVENT_ABANDONED, rank, 0, 0);
    }
    if (code != 0)
        stream_catch_up(&worker->streams[STREAM_ERR]);
    /* The keeper's copy of each pipe hides its end from us. */
    for (int which = 0; attempt->may_replace && attempt->stage == RUNNING && which < STREAM_COUNT;
         which++) {
        stream_catch_up(&worker->streams[which]);
        stream_finish_line(&worker->streams[which]);
    }
    return code;
}

static void tell_exit(struct agent *agent, int rank, int code) {
    const struct worker *worker = attempt_worker(&agent->attempt, rank);
    bool for_peer = code != 0 && excerpt_blames_peer(&worker->streams[STREAM_ERR].tail);
    /* A rank that is replaced in place has its summary at once. */
    if (agent->attempt.is_recoverable && (code != 0 || worker->facts.stage != STAGE_ENDED))
        tell_last_words(agent, rank);
    tell_of_rank(agent, for_peer ? EVENT_EXITED_FOR_PEER : EVENT_EXITED, rank, code, 0);
}

static void read_error_file(struct errand *errand) {
    struct reading *reading = (struct reading *)errand;
    reading->error =
        error_files_read(&reading->folder, &reading->logs, reading->rank, reading->code);
}

static void on_error_file_read(struct errand *errand);

static void take_exit(struct agent *agent, int rank, int status) {
    struct attempt *attempt = &agent->attempt;
    int code = note_exit(agent, rank, status);
    if (code == 0 || attempt->has_stalled_reading) {
        tell_exit(agent, rank, code);
        return;
    }
    struct reading *reading = allocate(1, sizeof *reading);
    *reading = (struct reading){
        .errand = {.work = read_error_file, .done = on_error_file_read, .owner = agent},
        .folder = attempt->error_folder,
        .logs = site_log_folder(&agent->site),
        .rank = rank,
        .code = code};
    watch_pause(attempt->news, true);
    attempt->errand = &reading->errand;
    attempt->errand_ticks = 0;
    errand_run(agent->setup.services->errands, &reading->errand);
}

static void note_no_start(struct agent *agent, int rank, int error, int status) {
    struct worker_facts *facts = &attempt_worker(&agent->attempt, rank)->facts;
    facts->exited = true;
    facts->start_error = error;
    tell_of_rank(agent, EVENT_CANNOT_START, rank, status, 0);
}

static void take_news(struct agent *agent, const struct news *news) {
    int rank = agent->attempt.first + news->rank;
    struct worker_facts *facts = &attempt_worker(&agent->attempt, rank)->facts;
    if (news->kind == NEWS_STARTED) {
        facts->pid = news->value;
        tell_facts(agent, rank);
    } else if (news->kind == NEWS_CANNOT_START) {
        note_no_start(agent, rank, news->value,
                      news->value == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN);
    } else if (WIFSTOPPED(news->value) || WIFCONTINUED(news->value)) {
        facts->stopped_by = WIFSTOPPED(news->value) ? WSTOPSIG(news->value) : 0;
        tell_facts(agent, rank);
    } else {
        facts->peak_mib = news->peak_mib;
        take_exit(agent, rank, news->value);
    }
}

static void finish_with_keeper(struct agent *agent) {
    struct attempt *attempt = &agent->attempt;
    stacks_cancel(agent);
    if (attempt->keeper_status != 0) {
        tell_of_rank(agent, EVENT_KEEPER_LOST, attempt->first, 0, 0);
        struct pid_list spared = agent->strangers;
        hooks_spare(agent->setup.hooks, &spared);
        children_kill_all(&spared);
    }
    for (int rank = attempt->first; rank < attempt->end; rank++)
        if (!attempt_worker(attempt, rank)->facts.exited)
            tell_exit(agent, rank, note_exit(agent, rank, SIGKILL));
    tidying_begin(agent);
}

static void read_news(struct agent *agent) {
    struct attempt *attempt = &agent->attempt;
    while (attempt->news && !attempt->errand) {
        struct news news;
        ssize_t size = read(attempt->news->fd, &news, sizeof news);
        if (size == 0)
            watch_close(&attempt->news);
        if (size != sizeof news)
            break;
        take_news(agent, &news);
    }
    if (attempt->stage == RUNNING && attempt->keeper.pid == 0 && !attempt->errand)
        finish_with_keeper(agent);
}

static void go_on_after(struct agent *agent, const struct reading *reading) {
    agent->attempt.errand = NULL;
    tell_exit(agent, reading->rank, reading->code);
    watch_pause(agent->attempt.news, false);
    read_news(agent);
}

static void on_error_file_read(struct errand *errand) {
    struct reading *reading = (struct reading *)errand;
    struct agent *agent = errand->owner;
    if (agent) {
        error_files_keep(agent, reading->rank, reading->error);
        go_on_after(agent, reading);
    }
    json_decref(reading->error);
    free(reading);
}

void exits_on_news(void *context) {
    struct agent *agent = context;
    agent->setup.read_signals(agent->setup.context);
    read_news(agent);
}

void exits_on_keeper(struct agent *agent, int status) {
    struct attempt *attempt = &agent->attempt;
    attempt->keeper_stopped_ticks = WIFSTOPPED(status);
    if (WIFSTOPPED(status) || WIFCONTINUED(status))
        return;
    attempt->keeper.pid = 0;
    attempt->keeper_status = status;
    read_news(agent);
}

void exits_without_keeper(struct agent *agent, int signal) {
    struct attempt *attempt = &agent->attempt;
    errand_abandon(attempt->errand);
    stacks_cancel(agent);
    for (int rank = attempt->first; rank < attempt->end; rank++) {
        attempt_worker(attempt, rank)->facts.terminated = signal != 0;
        if (signal)
            tell_exit(agent, rank, note_exit(agent, rank, signal));
        else
            note_no_start(agent, rank, EAGAIN, EXIT_FAILURE);
    }
    tidying_begin(agent);
}

void exits_tick(struct agent *agent) {
    struct attempt *attempt = &agent->attempt;
    if (attempt->keeper_stopped_ticks > 0 &&
        ++attempt->keeper_stopped_ticks > TICKS_BEFORE_WAKING_KEEPER) {
        tell_user(agent, "warning",
                  "accel-keeper (pid %d) had been stopped, so that no worker could be watched or "
                  "signalled; it has been sent SIGCONT",
                  (int)attempt->keeper.pid);
        kill(attempt->keeper.pid, SIGCONT);
        attempt->keeper_stopped_ticks = 0;
    }
    if (attempt->stage == RUNNING && attempt->errand &&
        ++attempt->errand_ticks > TICKS_FOR_READING) {
        attempt->has_stalled_reading = true;
        errand_abandon(attempt->errand);
        go_on_after(agent, (struct reading *)attempt->errand);
    }
}
