/* An agent and its workers. They step only together, so one that is missing stalls the rest. */
#include <signal.h>

#include "runtime/protocol/board.h"
#include "runtime/protocol/protocol.h"
#include "tests/unit/simulated.h"

/* A bad node that has to be tolerated would otherwise take hours to spend a large budget. */
#define BAD_UNTIL_NS (90 * NS_PER_S)
enum { STEPS_PER_COMMIT = 4, STEPS_OF_A_BAD_NODE = 3 };

void sim_report(struct launcher *l, enum event_kind kind, int rank, int code) {
    const struct gang *gang = l->agent.gang;
    struct event event = {kind, rank, code, gang && gang->steps_here > 0 ? gang->step : 0};
    fifo_push(&l->agent.events, &event, sizeof event);
}

void sim_start_workers(struct launcher *l, struct part part) {
    struct cluster *c = l->cluster;
    struct simulated_agent *agent = &l->agent;
    require(c, !agent->gang, "two attempts at once");
    require(c, part.attempt > l->last_attempt, "an agent sees an attempt's number again");
    require(c, part.workers >= 1 && part.workers <= l->applicant.most_workers, "an unfit share");
    l->last_attempt = part.attempt;
    l->is_founder |= part.attempt == 0;
    struct gang *gang = c->gangs;
    while (gang->term != l->connection->term || gang->attempt != part.attempt)
        gang = gang->older;
    *agent = (struct simulated_agent){.gang = gang, .part = part, .events = agent->events};
    for (int i = 0; i < part.workers; i++)
        agent->workers[i].state = STARTING;
}

static void set_state(struct launcher *l, int i, enum puppet_state state) {
    struct simulated_agent *agent = &l->agent;
    struct puppet *worker = &agent->workers[i];
    agent->gang->training += (state == TRAINING) - (worker->state == TRAINING && !worker->is_hung);
    worker->state = state;
    if (state == GONE && agent->part.first_rank + i == 0 && l->cluster->publisher == agent->gang)
        l->cluster->publisher = NULL;
}

void sim_hang(struct launcher *l, struct puppet *worker) {
    if (worker->state != TRAINING || worker->is_hung)
        return;
    worker->is_hung = true;
    l->agent.gang->training--;
}

void sim_end_workers(struct launcher *l) {
    for (int i = 0; l->agent.gang && i < l->agent.part.workers; i++)
        set_state(l, i, GONE);
    l->agent.gang = NULL;
}

static void leave(struct launcher *l, int i, enum stage stage, int status) {
    int rank = l->agent.part.first_rank + i;
    if (l->agent.workers[i].state != STARTING)
        sim_report(l, EVENT_LEFT, rank, (int)stage);
    sim_report(l, EVENT_EXITED, rank, status);
    set_state(l, i, GONE);
}

static void report_error(struct launcher *l, int i) {
    sim_report(l, EVENT_FAILED, l->agent.part.first_rank + i, EXIT_FAILURE);
    leave(l, i, STAGE_TRAINING, EXIT_FAILURE);
}

static void open_run(struct launcher *l, int i) {
    int rank = l->agent.part.first_rank + i;
    if (l->flaw == CANNOT_START && l->number % 2) {
        sim_report(l, EVENT_CANNOT_START, rank, EXIT_NOT_FOUND);
        set_state(l, i, GONE);
        return;
    }
    sim_report(l, EVENT_JOINED, rank, 0);
    set_state(l, i, TRAINING);
    if (l->flaw == CANNOT_START)
        report_error(l, i);
    else if (rank == 0)
        sim_resume(l->cluster, l->agent.gang);
    if (l->agent.workers[i].signal == SIGTERM)
        sim_report(l, EVENT_STOPPING, rank, SIGTERM);
}

static bool is_at_end(const struct cluster *c, const struct gang *gang) {
    return gang->end_code || gang->step == c->total_steps;
}

/* Rank 0 stands for all, and nobody leaves before its last commit. */
static void step(struct launcher *l) {
    struct cluster *c = l->cluster;
    struct gang *gang = l->agent.gang;
    if (gang->training < gang->world)
        return;
    if (gang->step < c->total_steps) {
        gang->step++;
        gang->steps_here++;
    }
    gang->progress_ns = c->now;
    if (gang->step < c->total_steps)
        gang->end_code = gang->stop_signal ? gang->stop_signal : gang->wants_pause * LINK_PAUSED;
    gang->is_saving = is_at_end(c, gang) || gang->step % STEPS_PER_COMMIT == 0;
}

/* A slow disk can hold a commit back until long after its term has ended. */
static void save(struct launcher *l) {
    struct cluster *c = l->cluster;
    struct gang *gang = l->agent.gang;
    if (c->now < l->disk_stalls_until_ns)
        return;
    gang->is_saving = false;
    if (sim_commit(c, gang))
        gang->has_ended = is_at_end(c, gang);
    else
        report_error(l, 0);
}

static void train(struct launcher *l, int i) {
    const struct gang *gang = l->agent.gang;
    int rank = l->agent.part.first_rank + i;
    if (rank == 0 && gang->is_saving) {
        save(l);
    } else if (gang->has_ended) {
        if (gang->end_code)
            sim_report(l, EVENT_STOPPING, rank, gang->end_code);
        leave(l, i, STAGE_ENDED, gang->end_code == LINK_PAUSED ? EXIT_PREEMPTED : 0);
    } else if (l->agent.is_aborted) {
        sim_report(l, EVENT_OFFER, rank, gang->steps_here > 0);
        set_state(l, i, WAITING);
    } else if (l->flaw == CRASHES && l->cluster->now < BAD_UNTIL_NS &&
               gang->steps_here >= STEPS_OF_A_BAD_NODE) {
        l->cluster->program_failed = true;
        leave(l, i, STAGE_TRAINING, EXIT_SIGNAL_BASE + SIGSEGV);
    } else if (rank == 0) {
        step(l);
    }
}

static void finish_rescue(struct launcher *l, int i) {
    struct cluster *c = l->cluster;
    if (l->sees_folder)
        c->rescued = max_u64(c->rescued, l->agent.gang->step);
    c->tallies[RESCUES]++;
    sim_report(l, EVENT_RESCUED, l->agent.part.first_rank + i, true);
    set_state(l, i, WAITING);
}

static void run_worker(struct launcher *l, int i) {
    struct cluster *c = l->cluster;
    const struct puppet *worker = &l->agent.workers[i];
    /* A worker that is starting may just have put its handler for TERM in place. */
    if (worker->signal && (worker->signal != SIGTERM || (worker->state == STARTING && roll(c, 4))))
        leave(l, i, STAGE_TRAINING, EXIT_SIGNAL_BASE + worker->signal);
    else if (worker->state == STARTING)
        open_run(l, i);
    else if (worker->state == TRAINING && !worker->is_hung)
        train(l, i);
    else if (worker->state == WRITING && roll(c, 4) == 0)
        finish_rescue(l, i);
    else if (worker->state == WAITING && l->agent.is_released)
        leave(l, i, STAGE_TRAINING, EXIT_FAILURE);
}

void sim_run_workers(struct launcher *l) {
    struct simulated_agent *agent = &l->agent;
    if (!agent->gang || agent->is_swept)
        return;
    bool any = false;
    for (int i = 0; i < agent->part.workers; i++) {
        any |= agent->workers[i].state != GONE;
        if (agent->workers[i].state != GONE && roll(l->cluster, 2))
            run_worker(l, i);
    }
    agent->is_swept = !any;
    if (agent->is_swept)
        sim_report(l, EVENT_SWEPT, 0, 0);
}

static void obey_for_rank(struct launcher *l, struct action action) {
    int i = action.rank - l->agent.part.first_rank;
    if (i < 0 || i >= l->agent.part.workers)
        return;
    struct puppet *worker = &l->agent.workers[i];
    if (action.kind == ACTION_SIGNAL && worker->signal != SIGKILL)
        worker->signal = action.code;
    else if (action.kind == ACTION_DISMISS && worker->state == STARTING && !worker->signal)
        worker->signal = SIGTERM;
    else if (action.kind == ACTION_RESCUE && worker->state == WAITING)
        worker->state = WRITING;
}

void sim_obey(struct launcher *l, struct action action) {
    struct simulated_agent *agent = &l->agent;
    require(l->cluster, agent->gang, "an action between attempts");
    switch (action.kind) {
    case ACTION_PAUSE:
        agent->gang->wants_pause = true;
        break;
    case ACTION_ASK_STOP:
        agent->gang->stop_signal = action.code;
        break;
    case ACTION_HURRY:
    case ACTION_ABORT:
        agent->is_aborted = true;
        break;
    case ACTION_RELEASE:
        agent->is_released = true;
        break;
    case ACTION_DIAGNOSE:
        sim_report(l, EVENT_DIAGNOSED, 0, 0);
        break;
    case ACTION_SWEEP:
        if (agent->is_swept)
            sim_report(l, EVENT_SWEPT, 0, 0);
        break;
    case ACTION_REPORT:
        require(l->cluster, agent->is_swept, "a report while workers are left");
        agent->gang = NULL;
        break;
    default:
        obey_for_rank(l, action);
    }
}
