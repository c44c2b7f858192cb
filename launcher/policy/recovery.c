#include "launcher/policy/recovery.h"

#include <signal.h>

#include "runtime/protocol/protocol.h"

/* Its process is the one that was lost, and the user has yet to be told of it. */
static bool is_unreported(const struct rank_state *rank) {
    return rank->history.absence == ABSENT_LEAVING || rank->history.absence == ABSENT_UNREAPED;
}

static bool is_written_off(const struct rank_state *rank) {
    return is_unreported(rank) || rank->history.absence == ABSENT_FOR_GOOD;
}

static bool is_unsettled(enum absence absence) {
    return absence != NOT_ABSENT && absence != ABSENT_FOR_GOOD;
}

static void set_absence(struct supervisor *s, int rank, enum absence absence) {
    struct rank_history *history = &s->ranks[rank].history;
    s->recovery.unsettled += is_unsettled(absence) - is_unsettled(history->absence);
    history->absence = absence;
}

/* If its own process has exited, the signal is only for what that has left behind. */
static void end_process(struct supervisor *s, int rank) {
    struct rank_state *state = &s->ranks[rank];
    if (!state->killed && rank_is_present(state))
        supervisor_act(s, ACTION_SIGNAL, rank, SIGKILL);
    state->killed |= state->alive;
    state->can_rescue = false;
}

void recovery_begin_attempt(struct supervisor *s) {
    s->recovery = (struct recovery){.ended_ns = NEVER};
    for (int rank = 0; rank < s->policy.workers; rank++)
        s->ranks[rank].history.is_member = true;
}

void recovery_note_obstacle(struct supervisor *s, enum obstacle obstacle) {
    if (s->recovery.obstacle == NO_OBSTACLE && s->recovery.ended_ns == NEVER)
        s->recovery.obstacle = obstacle;
}

static void rejoin(struct supervisor *s, int rank, uint64_t step) {
    set_absence(s, rank, NOT_ABSENT);
    s->ranks[rank].history.rejoined_step = step;
    supervisor_act(s, ACTION_REPORT_RETURN, rank, 0);
}

void recovery_hear(struct supervisor *s, struct event event, int64_t now) {
    (void)now;
    struct rank_state *rank = &s->ranks[event.rank];
    if (event.kind == EVENT_RECOVERABLE) {
        s->recovery.is_wanted = true;
        rank->consent = event.code ? CONSENT_GIVEN : CONSENT_REFUSED;
    } else if (event.kind == EVENT_IN_BATCH) {
        rank->open_batch = (struct fatal_batch){.step = event.step, .number = event.code};
    } else if (event.kind == EVENT_AWAITS) {
        rank->awaits |= event.step == s->recovery.group;
    } else if (event.kind == EVENT_READY && rank->history.absence == ABSENT_STARTING) {
        set_absence(s, event.rank, ABSENT_READY);
        rank->history.owes_group = true;
        supervisor_act(s, ACTION_GROUP, -1, 0);
    } else if (event.kind == EVENT_REJOINED && rank->history.absence == ABSENT_REJOINING) {
        rejoin(s, event.rank, event.step);
    }
}

void recovery_note_left(struct supervisor *s, int rank, uint64_t step) {
    struct rank_state *state = &s->ranks[rank];
    struct recovery *recovery = &s->recovery;
    state->left_step = step;
    if (state->open_batch.number == 0 || recovery->ended_ns != NEVER) {
        state->open_batch.number = 0;
        return;
    }
    for (int other = 0; other < s->policy.workers && recovery->repeat.batch.number == 0; other++) {
        const struct fatal_batch *death = &s->ranks[other].history.death;
        if (death->number != state->open_batch.number || death->step != state->open_batch.step)
            continue;
        recovery->repeat.first = other;
        recovery->repeat.second = rank;
        recovery->repeat.batch = *death;
        recovery_note_obstacle(s, OBSTACLE_SAME_BATCH);
    }
    state->history.death = state->open_batch;
    state->history.death.was_killed =
        state->hung || state->exit_status == EXIT_SIGNAL_BASE + SIGKILL;
}

bool recovery_blames_batch(const struct supervisor *s) {
    const struct recovery *recovery = &s->recovery;
    return recovery->repeat.batch.number > 0 && !recovery->repeat.batch.was_killed &&
           !s->ranks[recovery->repeat.first].history.death.was_killed &&
           !s->ranks[recovery->repeat.second].history.death.was_killed;
}

static void announce_loss(struct supervisor *s, int rank) {
    s->ranks[rank].history.loss_was_killed = s->ranks[rank].killed;
    supervisor_act(s, ACTION_REPORT_LOSS, rank, 0);
}

/* An attempt that ends for a stop or a pause has no summary in which the loss could appear. */
static void report_if_interrupted(struct supervisor *s, int rank) {
    if (s->interrupted && s->cause.kind == CAUSE_NONE && is_unreported(&s->ranks[rank]) &&
        !s->ranks[rank].alive) {
        announce_loss(s, rank);
        set_absence(s, rank, ABSENT_FOR_GOOD);
    }
}

void recovery_note_exit(struct supervisor *s, int rank, int status) {
    struct rank_state *state = &s->ranks[rank];
    state->exit_status = status;
    if (state->open_batch.number > 0)
        state->history.death.was_killed |= status == EXIT_SIGNAL_BASE + SIGKILL;
    if (is_unreported(state) && status > 0 && !state->killed && !state->hung)
        state->history.loss.status = status;
    report_if_interrupted(s, rank);
}

/* `lost` is a rank that is being lost, as is any that hangs. The ranks agree at the start whether
 * they consent, so its word holds for those whose own has yet to arrive. */
static enum obstacle ask_members(const struct supervisor *s, int lost) {
    bool has_survivor = false, is_early = false, has_gone = false;
    for (int rank = 0; rank < s->policy.workers; rank++) {
        const struct rank_state *state = &s->ranks[rank];
        if (is_written_off(state))
            continue;
        if (state->consent == CONSENT_REFUSED)
            return OBSTACLE_REFUSED;
        bool is_lost = rank == lost || state->hung;
        is_early |= is_lost && state->consent == CONSENT_UNSAID && !state->history.is_replacement;
        if (is_lost || state->history.absence != NOT_ABSENT)
            continue;
        has_gone |= !state->alive || state->link != LINKED;
        has_survivor |= state->consent == CONSENT_GIVEN || !state->history.is_replacement;
    }
    return is_early       ? OBSTACLE_TOO_EARLY
           : has_gone     ? OBSTACLE_PEER_GONE
           : has_survivor ? NO_OBSTACLE
                          : OBSTACLE_NO_SURVIVOR;
}

/* `count` ranks are being lost at once, and this is one of them. */
static bool can_replace(struct supervisor *s, int rank, int count) {
    const struct restarts *restarts = &s->restarts;
    if (s->final || s->wants_pause)
        recovery_note_obstacle(s, OBSTACLE_ENDING);
    recovery_note_obstacle(s, ask_members(s, rank));
    if (restarts->budget != RESTARTS_AUTO && restarts->used + count > restarts->budget)
        recovery_note_obstacle(s, OBSTACLE_BUDGET);
    if (s->recovery.unsettled + count > MOST_ABSENT)
        recovery_note_obstacle(s, OBSTACLE_TOO_MANY);
    if (s->ranks[rank].history.is_last_straw)
        recovery_note_obstacle(s, OBSTACLE_BAD_MACHINE);
    return s->recovery.obstacle == NO_OBSTACLE;
}

/* A worker that has closed its link is left to finish its last words, and to give its own status.
 */
static void lose(struct supervisor *s, struct cause loss, int64_t now) {
    struct rank_state *state = &s->ranks[loss.rank];
    struct rank_history *history = &state->history;
    if (history->absence == NOT_ABSENT)
        history->absent_since_ns = now;
    set_absence(s, loss.rank, ABSENT_LEAVING);
    history->loss = loss;
    history->loss_number = ++s->recovery.losses;
    history->restart_number = ++s->restarts.used;
    history->exit_due_ns = now + s->policy.grace_ns;
    s->recovery.last_lost = loss.rank;
    if (state->hung || rank_has_open_link(state))
        end_process(s, loss.rank);
}

bool recovery_take_loss(struct supervisor *s, struct cause loss, int64_t now) {
    if (is_written_off(&s->ranks[loss.rank]))
        return true;
    if (!s->recovery.is_wanted)
        recovery_note_obstacle(s, OBSTACLE_TOO_EARLY);
    if (!s->recovery.is_wanted || s->rescue != NO_RESCUE || !can_replace(s, loss.rank, 1))
        return false;
    lose(s, loss, now);
    return true;
}

static bool is_newly_hung(const struct rank_state *rank) {
    return rank->hung && !is_written_off(rank);
}

bool recovery_take_hung(struct supervisor *s, int64_t now) {
    int count = 0;
    for (int rank = 0; rank < s->policy.workers; rank++)
        count += is_newly_hung(&s->ranks[rank]);
    if (!s->recovery.is_wanted || count == 0)
        return false;
    for (int rank = 0; rank < s->policy.workers; rank++)
        if (is_newly_hung(&s->ranks[rank]) && !can_replace(s, rank, count))
            return false;
    for (int rank = 0; rank < s->policy.workers; rank++)
        if (is_newly_hung(&s->ranks[rank]))
            lose(s, (struct cause){CAUSE_HUNG, rank, EXIT_HANG}, now);
    return true;
}

static void make_group(struct supervisor *s) {
    s->recovery.group++;
    for (int rank = 0; rank < s->policy.workers; rank++)
        s->ranks[rank].awaits = false;
    supervisor_act(s, ACTION_GROUP, -1, 0);
}

/* Only now is it known how far the process got. */
static void depart(struct supervisor *s, int rank) {
    struct rank_state *state = &s->ranks[rank];
    struct rank_history *history = &state->history;
    bool failed = history->is_replacement && state->left_step <= history->rejoined_step;
    history->failed_replacements = failed ? history->failed_replacements + 1 : 0;
    if (history->failed_replacements >= MOST_FAILED_REPLACEMENTS)
        recovery_note_obstacle(s, OBSTACLE_REPLACEMENTS_FAIL);
    set_absence(s, rank, ABSENT_UNREAPED);
    if (s->recovery.obstacle != NO_OBSTACLE)
        return;
    if (history->is_member)
        s->recovery.lost_in_batch = state->open_batch.number > 0;
    if (history->is_member || history->owes_group)
        make_group(s);
    history->is_member = history->owes_group = false;
}

static void replace(struct supervisor *s, int rank, int64_t now) {
    struct rank_state *state = &s->ranks[rank];
    *state = (struct rank_state){.alive = true, .history = state->history};
    s->alive++;
    set_absence(s, rank, ABSENT_STARTING);
    state->history.is_replacement = true;
    state->history.replaced_ns = now;
    state->history.rejoined_step = UINT64_MAX;
    supervisor_act(s, ACTION_REPLACE, rank, 0);
}

static bool is_anybody_training(const struct supervisor *s) {
    for (int rank = 0; rank < s->policy.workers; rank++)
        if (s->ranks[rank].history.absence == NOT_ABSENT && rank_has_open_link(&s->ranks[rank]))
            return true;
    return false;
}

static void dismiss_replacements(struct supervisor *s) {
    for (int rank = 0; rank < s->policy.workers; rank++) {
        const struct rank_state *state = &s->ranks[rank];
        if (state->history.absence == NOT_ABSENT || is_written_off(state))
            continue;
        /* One that is the cause is left to finish its last words, like any other. */
        if (rank != s->cause.rank || s->recovery.cause_is_reported)
            end_process(s, rank);
        set_absence(s, rank, ABSENT_FOR_GOOD);
    }
}

static void see_off(struct supervisor *s, int rank, int64_t now) {
    struct rank_state *state = &s->ranks[rank];
    if (state->history.absence == ABSENT_LEAVING && !rank_has_open_link(state))
        depart(s, rank);
    if (state->history.absence != ABSENT_UNREAPED || s->recovery.obstacle != NO_OBSTACLE)
        return;
    /* A replacement that was lost while it started may have opened its link since. */
    if (rank_is_present(state)) {
        if (!state->alive || now >= state->history.exit_due_ns)
            end_process(s, rank);
        return;
    }
    announce_loss(s, rank);
    if (is_anybody_training(s))
        replace(s, rank, now);
    else
        set_absence(s, rank, ABSENT_FOR_GOOD);
}

bool recovery_has_ready_rank(const struct supervisor *s) {
    for (int rank = 0; rank < s->policy.workers; rank++)
        if (s->ranks[rank].history.absence == ABSENT_READY)
            return true;
    return false;
}

bool recovery_all_members_await(const struct supervisor *s) {
    for (int rank = 0; rank < s->policy.workers; rank++) {
        const struct rank_state *state = &s->ranks[rank];
        if (state->history.is_member && (!state->awaits || is_written_off(state)))
            return false;
    }
    return s->recovery.unsettled > 0;
}

static void admit_the_ready(struct supervisor *s) {
    for (int rank = 0; rank < s->policy.workers; rank++) {
        if (s->ranks[rank].history.absence != ABSENT_READY)
            continue;
        set_absence(s, rank, ABSENT_REJOINING);
        s->ranks[rank].history.is_member = true;
    }
    make_group(s);
}

bool recovery_advance(struct supervisor *s, int64_t now) {
    for (int rank = 0; rank < s->policy.workers && s->recovery.obstacle == NO_OBSTACLE; rank++)
        see_off(s, rank, now);
    if (s->recovery.obstacle != NO_OBSTACLE)
        return false;
    if (!is_anybody_training(s))
        dismiss_replacements(s);
    else if (recovery_has_ready_rank(s) && recovery_all_members_await(s))
        admit_the_ready(s);
    return true;
}

void recovery_blame_loss(struct supervisor *s, bool or_last) {
    const struct rank_history *first = NULL;
    if (s->cause.kind != CAUSE_NONE || s->stop_signal || s->recovery.losses == 0)
        return;
    for (int rank = 0; rank < s->policy.workers; rank++) {
        const struct rank_history *history = &s->ranks[rank].history;
        if (is_unreported(&s->ranks[rank]) && (!first || history->loss_number < first->loss_number))
            first = history;
    }
    s->recovery.cause_is_reported = !first && or_last;
    if (first || or_last)
        s->cause = first ? first->loss : s->ranks[s->recovery.last_lost].history.loss;
}

void recovery_call_off(struct supervisor *s, int64_t now) {
    if (s->recovery.ended_ns != NEVER)
        return;
    s->recovery.ended_ns = now;
    /* The restart that follows a failure does the work of the replacements that are under way. */
    if (!s->interrupted)
        s->restarts.used -= s->recovery.unsettled;
    dismiss_replacements(s);
    for (int rank = 0; rank < s->policy.workers; rank++)
        report_if_interrupted(s, rank);
}

int64_t recovery_next_timer(const struct supervisor *s) {
    int64_t due = NEVER;
    if (s->phase != SUPERVISING || s->rescue != NO_RESCUE || s->recovery.unsettled == 0)
        return due;
    for (int rank = 0; rank < s->policy.workers; rank++) {
        const struct rank_state *state = &s->ranks[rank];
        if (state->history.absence == ABSENT_UNREAPED && state->alive && !state->killed &&
            state->history.exit_due_ns < due)
            due = state->history.exit_due_ns;
    }
    return due;
}
