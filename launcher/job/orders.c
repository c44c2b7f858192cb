/* This machine's part of the supervisor's actions, whether they were decided here or on node 0. */
#include "launcher/job/state.h"
#include "runtime/protocol/protocol.h"

void orders_resume_streams(struct job *job) {
    for (int rank = job->attempt.first; rank < job->attempt.end; rank++)
        for (int which = 0; which < STREAM_COUNT; which++)
            stream_resume(&job->attempt.workers[rank].streams[which]);
}

static void let_workers_write(struct job *job) {
    job->console.may_drop = true;
    orders_resume_streams(job);
}

static void ask_to_stop(struct job *job, int signal) {
    /* The workers have no terminal or reader to lose; for them these are plain stops. */
    int passed = signal == SIGINT ? SIGINT : SIGTERM;
    job->stop_signal = signal;
    let_workers_write(job);
    if (job->attempt.board)
        atomic_store(&job->attempt.board->stop_signal, passed);
    for (int rank = job->attempt.first; rank < job->attempt.end; rank++) {
        if (rank == 0 && job->shares_terminal && job->terminal_interrupt) /* it has it already */
            attempt_wake(job, rank);
        else
            attempt_signal(job, rank, passed);
    }
}

static void abort_waits(struct job *job) {
    struct attempt *attempt = &job->attempt;
    bool first_time = !attempt->aborted;
    attempt->aborted = true;
    let_workers_write(job);
    if (!attempt->board || !first_time)
        return;
    for (int rank = attempt->first; rank < attempt->end; rank++)
        if (attempt->workers[rank].link)
            attempt->workers[rank].phase = page_get(attempt_page(attempt, rank)->phase);
    atomic_store(&attempt->board->aborted, 1);
    board_ring(attempt->board);
}

static void dismiss(struct job *job, int rank) {
    const struct status_page *page =
        job->attempt.workers[rank].link ? attempt_page(&job->attempt, rank) : NULL;
    if (page && page_get(page->stage) == STAGE_TRAINING && page_get(page->service) == SERVICE_FULL)
        attempt_wake(job, rank);
    else
        attempt_signal(job, rank, SIGTERM);
}

static void sweep(struct job *job, bool by_force) {
    job->attempt.sweeping = true;
    keeper_order(&job->attempt.keeper, by_force ? ORDER_KILL : ORDER_SWEEP, 0, 0);
    if (job->attempt.keeper.pid <= 0)
        job_event(job, (struct event){.kind = EVENT_SWEPT});
}

void orders_carry_out(struct job *job, struct action action) {
    struct attempt *attempt = &job->attempt;
    if (action.rank >= 0 && !attempt_has(attempt, action.rank))
        return;
    switch (action.kind) {
    case ACTION_START:
        job->console.may_drop = false;
        attempt_start(job);
        break;
    case ACTION_SIGNAL:
        attempt_signal(job, action.rank, action.code);
        break;
    case ACTION_DISMISS:
        dismiss(job, action.rank);
        break;
    case ACTION_ASK_STOP:
        ask_to_stop(job, action.code);
        break;
    case ACTION_PAUSE:
    case ACTION_HURRY:
        if (attempt->board)
            atomic_store(
                action.kind == ACTION_PAUSE ? &attempt->board->pause : &attempt->board->hurry, 1);
        break;
    case ACTION_ABORT:
        abort_waits(job);
        break;
    case ACTION_RESCUE:
        attempt->workers[action.rank].rescuing = true;
        links_order(job, action.rank, LINK_RESCUE);
        break;
    case ACTION_RELEASE:
        for (int rank = attempt->first; rank < attempt->end; rank++)
            links_order(job, rank, LINK_RELEASE);
        break;
    case ACTION_DIAGNOSE:
        checkup_diagnose(job);
        break;
    case ACTION_SHOW_STACKS:
        control_read_stacks(job);
        break;
    case ACTION_SWEEP:
        sweep(job, action.code);
        break;
    case ACTION_REPORT:
        attempt_free(job);
        job->attempt_number++;
        break;
    case ACTION_GATHER:
    case ACTION_GRACE_EXTENDED:
    case ACTION_GRACE_RAN_OUT:
    case ACTION_VERDICT:
        break;
    }
}
