#include "launcher/policy/supervisor.h"

#include <signal.h>
#include <stdlib.h>

#include "config/base/clock.h"
#include "launcher/policy/dissent.h"
#include "launcher/policy/recovery.h"
#include "runtime/protocol/board.h"
#include "runtime/protocol/protocol.h"

#define DIAGNOSIS_NS (15 * NS_PER_S)
#define LEFTOVERS_NS (2 * NS_PER_S)
#define CULPRIT_NS (3 * NS_PER_S)
/* A large process can take long to die, and the rescue that waits for it is worth that. */
#define DYING_NS (600 * NS_PER_S)
/* News of a save holds for several ticks, so that even the shortest grace bridges two of them. */
#define NEWS_HOLDS_NS NS_PER_S

static int64_t earlier(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static void start_attempt(struct supervisor *s, int64_t now) {
    free(s->ranks);
    s->ranks = allocate((size_t)s->policy.workers, sizeof *s->ranks);
    for (int rank = 0; rank < s->policy.workers; rank++)
        s->ranks[rank].alive = true;
    s->phase = SUPERVISING;
    s->alive = s->policy.workers;
    s->linked = s->offered = 0;
    s->cause = (struct cause){.kind = CAUSE_NONE, .rank = -1};
    s->rescue = NO_RESCUE;
    s->forced = s->paused = s->lasting = s->interrupted = s->is_tainted = false;
    buffer_truncate(&s->digests, 0);
    s->wants_pause = s->warned;
    recovery_begin_attempt(s);
    s->started_ns = now;
    s->deadline_ns = NEVER;
    s->spared_until_ns = s->stalled_until_ns = now;
    s->extension = NOT_EXTENDED;
    s->highest_step = 0;
    supervisor_act(s, ACTION_START, -1, 0);
    if (s->warned)
        supervisor_act(s, ACTION_PAUSE, -1, 0);
}

static void prepare_attempt(struct supervisor *s, int64_t now) {
    if (!s->policy.gathers) {
        start_attempt(s, now);
        return;
    }
    s->phase = GATHERING;
    s->deadline_ns = NEVER;
    supervisor_act(s, ACTION_GATHER, -1, 0);
}

static bool is_between_attempts(const struct supervisor *s) {
    return s->phase == GATHERING || s->phase == BACKING_OFF;
}

static void decide(struct supervisor *s, int status) {
    s->phase = DECIDED;
    s->deadline_ns = s->stop_deadline_ns = s->hurry_at_ns = NEVER;
    supervisor_act(s, ACTION_VERDICT, -1, status);
}

static void kill_rank(struct supervisor *s, int rank) {
    s->ranks[rank].can_rescue = false;
    if (rank_is_present(&s->ranks[rank]) && !s->ranks[rank].killed)
        supervisor_act(s, ACTION_SIGNAL, rank, SIGKILL);
    s->ranks[rank].killed |= rank_is_present(&s->ranks[rank]);
}

static void force_end(struct supervisor *s) {
    s->forced = true;
    s->rescue = RELEASED;
    s->deadline_ns = s->stop_deadline_ns = s->hurry_at_ns = NEVER;
    for (int rank = 0; rank < s->policy.workers; rank++)
        kill_rank(s, rank);
    if (s->alive == 0) {
        s->phase = SWEEPING;
        supervisor_act(s, ACTION_SWEEP, -1, true);
    }
}

/* The process of a loss that has had its summary is gone, and the rank may have another. */
static bool is_culprit(const struct supervisor *s, int rank) {
    return rank == s->cause.rank && !s->recovery.cause_is_reported;
}

/* The culprit is left to finish its last words, and to give its own status. */
static void abort_attempt(struct supervisor *s, int64_t now) {
    s->rescue = AWAITING_OFFERS;
    s->deadline_ns = now + s->policy.grace_ns;
    supervisor_act(s, ACTION_ABORT, -1, 0);
    recovery_call_off(s, now);
    for (int rank = 0; rank < s->policy.workers; rank++) {
        if (s->ranks[rank].hung)
            kill_rank(s, rank);
        else if (!s->stop_signal && !(is_culprit(s, rank) && s->ranks[rank].alive))
            supervisor_act(s, ACTION_DISMISS, rank, 0);
    }
}

static void blame(struct supervisor *s, enum cause_kind kind, int rank, int status) {
    /* Workers may end in any way once told to stop, but a save that failed is a failure. */
    bool is_told_to_stop = s->stop_signal || s->interrupted;
    if (s->cause.kind == CAUSE_NONE && (!is_told_to_stop || kind == CAUSE_REPORTED))
        s->cause = (struct cause){kind, rank, status};
}

/* `obstacle` says why this is nothing to recover from in place. */
static void fail_attempt(struct supervisor *s, struct cause cause, enum obstacle obstacle,
                         int64_t now) {
    recovery_note_obstacle(s, obstacle);
    if (s->rescue == AWAITING_CULPRIT && !s->stop_signal)
        s->cause.kind = CAUSE_NONE;
    if (s->rescue == NO_RESCUE)
        recovery_blame_loss(s, obstacle == OBSTACLE_GAVE_UP);
    blame(s, cause.kind, cause.rank, cause.status);
    if (s->rescue == NO_RESCUE || s->rescue == AWAITING_CULPRIT)
        abort_attempt(s, now);
}

static void lose_worker(struct supervisor *s, enum cause_kind kind, int rank, int status,
                        int64_t now) {
    struct cause loss = {kind, rank, status};
    /* A hung Python worker dies of being asked for its stack. */
    if (!recovery_take_loss(s, loss, now))
        fail_attempt(s, loss, s->ranks[rank].hung ? NO_OBSTACLE : OBSTACLE_PEER_GONE, now);
}

static void end_diagnosis(struct supervisor *s, int64_t now) {
    if (!recovery_take_hung(s, now)) {
        abort_attempt(s, now);
        return;
    }
    s->cause = (struct cause){.kind = CAUSE_NONE, .rank = -1};
    s->rescue = NO_RESCUE;
    s->deadline_ns = NEVER;
    supervisor_act(s, ACTION_CARRY_ON, -1, 0);
}

/* A failing script often closes its connections first and prints why afterwards, so its peers may
 * die before it does. */
static void await_culprit(struct supervisor *s, struct event event, int64_t now) {
    if (s->rescue != NO_RESCUE)
        return;
    blame(s, CAUSE_EXITED, event.rank, event.code);
    s->rescue = AWAITING_CULPRIT;
    s->deadline_ns = now + earlier(CULPRIT_NS, s->policy.grace_ns);
}

static bool is_crash(int status) {
    int signal = status - EXIT_SIGNAL_BASE;
    return signal == SIGSEGV || signal == SIGBUS || signal == SIGILL || signal == SIGFPE ||
           signal == SIGABRT || signal == SIGKILL;
}

static void release(struct supervisor *s, int64_t now) {
    /* With nobody to let go, the wait is not renewed, but the time allowed for dying lapses. */
    int64_t due = now + s->policy.grace_ns;
    s->deadline_ns = s->offered > 0 ? due : earlier(s->deadline_ns, due);
    s->rescue = RELEASED;
    supervisor_act(s, ACTION_RELEASE, -1, 0);
    for (int rank = 0; !s->stop_signal && rank < s->policy.workers; rank++)
        if (s->ranks[rank].link == OFFERED && !is_culprit(s, rank))
            supervisor_act(s, ACTION_SIGNAL, rank, SIGTERM);
}

static void spare_workers(struct supervisor *s, int64_t now) {
    int64_t grace = s->policy.grace_ns;
    s->spared_until_ns = now + (grace > NEWS_HOLDS_NS ? grace : NEWS_HOLDS_NS);
}

/* Only once no linked worker can still be writing. Node 0's are preferred even when a step behind,
 * since what the others write may lie on a disk that the next attempt cannot see. */
static void choose_rescuer(struct supervisor *s, int64_t now) {
    int dissent = s->is_tainted ? NO_DISSENT : dissent_find(s);
    if (dissent != NO_DISSENT)
        supervisor_act(s, ACTION_REPORT_DISSENT, dissent, 0);
    s->is_tainted |= dissent != NO_DISSENT;
    s->rescuer = -1;
    for (int rank = 0; !s->is_tainted && rank < s->policy.workers; rank++) {
        if (rank == s->first_node_workers && s->rescuer >= 0)
            break;
        if (s->ranks[rank].can_rescue &&
            (s->rescuer < 0 || s->ranks[rank].offered_step > s->ranks[s->rescuer].offered_step))
            s->rescuer = rank;
    }
    if (s->rescuer < 0) {
        release(s, now);
        return;
    }
    s->rescue = RESCUING;
    s->deadline_ns = now + s->policy.grace_ns;
    spare_workers(s, now);
    supervisor_act(s, ACTION_RESCUE, s->rescuer, 0);
}

static void set_link(struct supervisor *s, int rank, enum link_state link) {
    struct rank_state *state = &s->ranks[rank];
    s->linked += (link == LINKED) - (state->link == LINKED);
    s->offered += (link == OFFERED) - (state->link == OFFERED);
    state->link = link;
    state->can_rescue = false;
}

static void on_exited(struct supervisor *s, struct event event, int64_t now) {
    struct rank_state *rank = &s->ranks[event.rank];
    bool outstayed_pause = s->paused && rank->killed;
    s->alive -= rank->alive;
    rank->alive = false;
    recovery_note_exit(s, event.rank, event.code);
    if (event.kind == EVENT_CANNOT_START) {
        fail_attempt(s, (struct cause){CAUSE_CANNOT_START, event.rank, event.code}, OBSTACLE_ERROR,
                     now);
        s->lasting |= s->cause.kind == CAUSE_CANNOT_START;
    } else if (is_culprit(s, event.rank)) {
        /* 1 says nothing, and is all that an exception gives. */
        bool says_more = event.code > (s->cause.kind == CAUSE_REPORTED);
        if (says_more && !rank->killed && s->cause.kind != CAUSE_HUNG)
            s->cause.status = event.code;
    } else if (rank->history.absence != NOT_ABSENT) {
        lose_worker(s, event.code ? CAUSE_EXITED : CAUSE_LEFT, event.rank,
                    event.code ? event.code : EXIT_FAILURE, now);
    } else if (s->stop_signal) {
        /* With its link open it was only a wrapper, and the trainer behind it goes on to save. */
        if (rank->link == NEVER_LINKED)
            lose_worker(s, CAUSE_EXITED, event.rank, event.code, now);
        else if (is_crash(event.code) && !rank->killed && s->cause.kind == CAUSE_NONE)
            s->cause = (struct cause){CAUSE_EXITED, event.rank, event.code};
    } else if (event.kind == EVENT_EXITED_FOR_PEER && s->linked == 0) {
        await_culprit(s, event, now);
    } else if (event.code != 0 && !outstayed_pause &&
               !(s->paused && event.code == EXIT_PREEMPTED)) {
        lose_worker(s, CAUSE_EXITED, event.rank, event.code, now);
    } else if (rank->link == LINKED && !outstayed_pause) {
        lose_worker(s, CAUSE_LEFT, event.rank, EXIT_FAILURE, now);
    }
}

static void on_left(struct supervisor *s, struct event event, int64_t now) {
    set_link(s, event.rank, UNLINKED);
    s->highest_step = max_u64(s->highest_step, event.step);
    if (s->rescue == RESCUING && event.rank == s->rescuer)
        s->rescue = AWAITING_OFFERS;
    recovery_note_left(s, event.rank, event.step);
    if (event.code == STAGE_TRAINING || (s->stop_signal && event.code == STAGE_OPENED) ||
        s->ranks[event.rank].history.absence != NOT_ABSENT)
        lose_worker(s, CAUSE_LEFT, event.rank, EXIT_FAILURE, now);
}

static void on_offer(struct supervisor *s, struct event event, int64_t now) {
    struct rank_state *rank = &s->ranks[event.rank];
    set_link(s, event.rank, OFFERED);
    rank->can_rescue = event.code && !rank->killed && rank->history.absence == NOT_ABSENT;
    rank->offered_step = event.step;
    if (s->rescue == NO_RESCUE || s->rescue == DIAGNOSING) /* It was asked to hurry, or gives up. */
        fail_attempt(s, (struct cause){CAUSE_LEFT, event.rank, EXIT_FAILURE},
                     OBSTACLE_STEP_GIVEN_UP, now);
}

static void on_evidence(struct supervisor *s, struct event event, int64_t now) {
    (void)now;
    if (event.kind == EVENT_DIGEST)
        buffer_append(&s->digests, &event, sizeof event);
    s->is_tainted |= event.kind == EVENT_TAINTED;
}

static void on_hung(struct supervisor *s, struct event event, int64_t now) {
    int rank = event.rank;
    if (supervisor_is_calm(s)) {
        blame(s, CAUSE_HUNG, rank, EXIT_HANG);
        s->rescue = DIAGNOSING;
        s->deadline_ns = now + DIAGNOSIS_NS;
        supervisor_act(s, ACTION_DIAGNOSE, -1, 0);
    }
    s->ranks[rank].hung |= s->rescue == DIAGNOSING;
}

static void on_node_lost(struct supervisor *s, struct event event, int64_t now) {
    bool had_work = false;
    for (int rank = event.rank; rank < event.rank + event.code; rank++) {
        had_work |=
            rank_is_present(&s->ranks[rank]) || s->ranks[rank].history.absence == ABSENT_UNREAPED;
        s->alive -= s->ranks[rank].alive;
        s->ranks[rank].alive = false;
        set_link(s, rank, UNLINKED);
        if (s->rescue == RESCUING && rank == s->rescuer)
            s->rescue = AWAITING_OFFERS;
    }
    if (had_work)
        fail_attempt(s, (struct cause){CAUSE_NODE_LOST, event.rank, EXIT_FAILURE},
                     OBSTACLE_MACHINE_LOST, now);
}

static void on_saving(struct supervisor *s, struct event event, int64_t now) {
    if (!event.code) {
        s->stalled_until_ns = now + NEWS_HOLDS_NS;
        return;
    }
    spare_workers(s, now);
    if (s->extension == EXTENDED && !s->forced) {
        s->extension = EXTENSION_ANNOUNCED;
        supervisor_act(s, ACTION_GRACE_EXTENDED, -1, 0);
    }
}

static void begin_stop(struct supervisor *s, int signal, int64_t now) {
    s->final = true;
    if (s->stop_signal || signal == 0)
        return;
    s->stop_signal = signal;
    if (!s->forced)
        s->stop_deadline_ns = now + s->policy.grace_ns;
}

static void on_signal(struct supervisor *s, struct event event, int64_t now) {
    int signal = event.code;
    bool first = !s->stop_signal, interrupt = signal == SIGINT && event.kind == EVENT_SIGNAL;
    bool impatient = signal == SIGQUIT || (interrupt && now - ECHO_NS >= s->first_interrupt_ns);
    if (interrupt)
        s->first_interrupt_ns = earlier(s->first_interrupt_ns, now);
    begin_stop(s, signal, now);
    if (is_between_attempts(s)) {
        decide(s, EXIT_SIGNAL_BASE + signal);
    } else if (impatient) {
        force_end(s);
    } else if (first && s->phase == SUPERVISING && !s->forced) {
        s->hurry_at_ns = now + s->policy.grace_ns / 2;
        supervisor_act(s, ACTION_ASK_STOP, -1, signal);
    }
}

/* Whether killing those that have not offered would let somebody else rescue. */
static bool laggards_block_rescue(const struct supervisor *s) {
    bool rescuer = false, laggard = false;
    for (int rank = 0; rank < s->policy.workers; rank++) {
        rescuer |= s->ranks[rank].can_rescue;
        laggard |= s->ranks[rank].link == LINKED && !s->ranks[rank].killed;
    }
    return rescuer && laggard;
}

static void put_off_for_save(struct supervisor *s, int64_t *deadline_ns, int64_t now) {
    if (now < *deadline_ns || now >= s->spared_until_ns)
        return;
    *deadline_ns = s->spared_until_ns;
    if (s->extension == NOT_EXTENDED)
        s->extension = EXTENDED;
}

static void on_timer(struct supervisor *s, struct event event, int64_t now) {
    (void)event;
    if (now >= s->hurry_at_ns) {
        s->hurry_at_ns = NEVER;
        supervisor_act(s, ACTION_HURRY, -1, 0);
    }
    bool only_aborts = s->rescue == DIAGNOSING || s->rescue == AWAITING_CULPRIT;
    put_off_for_save(s, &s->stop_deadline_ns, now);
    if (s->phase == SUPERVISING && !only_aborts)
        put_off_for_save(s, &s->deadline_ns, now);
    bool stop_is_due = now >= s->stop_deadline_ns, stalled = now < s->stalled_until_ns;
    if (now < s->deadline_ns && !stop_is_due)
        return;
    if (s->phase == BACKING_OFF) {
        prepare_attempt(s, now);
    } else if (s->rescue == DIAGNOSING && !stop_is_due) {
        end_diagnosis(s, now);
    } else if (only_aborts && !stop_is_due) {
        abort_attempt(s, now);
    } else if (s->rescue == AWAITING_OFFERS && !stop_is_due && laggards_block_rescue(s)) {
        supervisor_act(s, ACTION_GRACE_RAN_OUT, -1, stalled);
        s->deadline_ns = now + DYING_NS;
        for (int rank = 0; rank < s->policy.workers; rank++)
            if (s->ranks[rank].link == LINKED)
                kill_rank(s, rank);
    } else {
        if (s->phase == SUPERVISING)
            supervisor_act(s, ACTION_GRACE_RAN_OUT, -1, stalled);
        force_end(s);
    }
}

static void on_swept(struct supervisor *s, struct event event, int64_t now) {
    /* The warning reaches every process, and kills a trainer's wrapper or one that is starting. */
    if (s->warned && (s->policy.resumes || s->restarts.uses_runtime) &&
        s->cause.status == EXIT_SIGNAL_BASE + s->policy.warning_signal) {
        s->cause.kind = CAUSE_NONE;
        s->paused = true;
    }
    bool failed = s->cause.kind != CAUSE_NONE;
    s->lasting |= recovery_blames_batch(s);
    /* A program that has failed a check in its first step has shown that it can train. */
    uint64_t reached = max_u64(s->highest_step, s->is_tainted);
    s->decision = (struct restart_decision){.outcome = RESTART_NOT_WANTED};
    if (failed && !s->final && event.code == PARDON_NEWCOMER)
        s->decision.outcome = RESTART_FREE;
    else if (failed && !s->final && !s->lasting && event.code == PARDON_MACHINE)
        s->decision = restarts_pardon(&s->restarts, s->highest_step, s->policy.resumes);
    else if (failed && !s->final && !s->lasting)
        s->decision = restarts_decide(&s->restarts, reached, now - s->started_ns);
    else
        restarts_note_step(&s->restarts, s->highest_step);
    supervisor_act(s, ACTION_REPORT, -1,
                   s->cause.kind == CAUSE_EXITED && is_culprit(s, s->cause.rank) ? s->cause.rank
                                                                                 : -1);
    if (s->decision.outcome == RESTART_GRANTED || s->decision.outcome == RESTART_FREE) {
        s->phase = BACKING_OFF;
        s->deadline_ns = now + s->decision.delay_ns;
    } else if (failed) {
        decide(s, s->cause.status);
    } else if (s->paused && s->folder_removed) {
        decide(s, EXIT_FAILURE);
    } else if (s->paused && s->warned) {
        decide(s, EXIT_PREEMPTED);
    } else if (s->paused && !s->final) {
        prepare_attempt(s, now);
    } else {
        decide(s, s->stop_signal ? EXIT_SIGNAL_BASE + s->stop_signal : 0);
    }
}

static void on_joined(struct supervisor *s, struct event event, int64_t now) {
    (void)now;
    s->restarts.uses_runtime = event.kind == EVENT_JOINED;
    set_link(s, event.rank, s->restarts.uses_runtime ? LINKED : NEVER_LINKED);
}

static void on_left_late(struct supervisor *s, struct event event, int64_t now) {
    (void)now;
    s->highest_step = max_u64(s->highest_step, event.step);
}

static void on_failed(struct supervisor *s, struct event event, int64_t now) {
    bool is_first = s->cause.kind == CAUSE_NONE;
    fail_attempt(s, (struct cause){CAUSE_REPORTED, event.rank, event.code}, OBSTACLE_ERROR, now);
    s->lasting |= is_first && s->cause.kind == CAUSE_REPORTED && event.kind == EVENT_FAILED;
}

static void on_no_recovery(struct supervisor *s, struct event event, int64_t now) {
    fail_attempt(s, (struct cause){CAUSE_LEFT, event.rank, EXIT_FAILURE}, OBSTACLE_GAVE_UP, now);
}

static void on_stopping(struct supervisor *s, struct event event, int64_t now) {
    /* A worker that is dismissed just as it begins to train takes our own TERM for the user's. */
    if (event.code == SIGTERM && !s->stop_signal && s->rescue >= AWAITING_OFFERS)
        return;
    s->hurry_at_ns = NEVER;
    s->paused = event.code == LINK_PAUSED;
    if (!s->paused)
        begin_stop(s, event.code, now);
}

static void on_regroup(struct supervisor *s, struct event event, int64_t now) {
    (void)event, (void)now;
    s->wants_pause = true;
    if (supervisor_is_calm(s))
        supervisor_act(s, ACTION_PAUSE, -1, 0);
}

static void on_loop_ended(struct supervisor *s, struct event event, int64_t now) {
    (void)event;
    if (s->paused && s->rescue == NO_RESCUE)
        s->deadline_ns = earlier(s->deadline_ns, now + s->policy.grace_ns);
}

static void on_rescued(struct supervisor *s, struct event event, int64_t now) {
    if (s->rescue == RESCUING && event.rank == s->rescuer)
        release(s, now);
}

static void on_abandoned(struct supervisor *s, struct event event, int64_t now) {
    lose_worker(s, CAUSE_LEFT, event.rank, EXIT_FAILURE, now);
}

static void on_diagnosed(struct supervisor *s, struct event event, int64_t now) {
    (void)event;
    if (s->rescue == DIAGNOSING)
        end_diagnosis(s, now);
}

static void on_keeper_lost(struct supervisor *s, struct event event, int64_t now) {
    (void)event;
    fail_attempt(s, (struct cause){CAUSE_KEEPER_LOST, -1, EXIT_FAILURE}, OBSTACLE_MACHINE_LOST,
                 now);
}

/* A save at a step's boundary may need every rank, whereas a rescue needs only one. */
static void go_on_recovering(struct supervisor *s, int64_t now) {
    if (s->stop_signal || s->wants_pause) {
        s->interrupted = true;
        s->paused |= !s->stop_signal;
        abort_attempt(s, now);
    } else if (!recovery_advance(s, now)) {
        recovery_blame_loss(s, true);
        abort_attempt(s, now);
    }
}

/* The steps that follow from the counts alone, whichever event changed them. */
static void advance(struct supervisor *s, int64_t now) {
    if (s->rescue == NO_RESCUE && s->recovery.unsettled > 0)
        go_on_recovering(s, now);
    if (s->rescue == AWAITING_OFFERS && s->linked == 0)
        choose_rescuer(s, now);
    if (s->alive > 0 || (!s->forced && s->linked + s->offered > 0))
        return;
    s->phase = SWEEPING;
    s->hurry_at_ns = NEVER;
    /* After a stop, a trainer behind a dead wrapper has the rest of the grace to save. */
    s->deadline_ns =
        s->forced || s->stop_signal ? NEVER : now + earlier(LEFTOVERS_NS, s->policy.grace_ns);
    supervisor_act(s, ACTION_SWEEP, -1, s->forced);
}

static void on_warning(struct supervisor *s, struct event event, int64_t now) {
    (void)event, (void)now;
    if (!s->warned && s->phase == SUPERVISING)
        supervisor_act(s, ACTION_PAUSE, -1, 0);
    s->warned = s->wants_pause = true;
    if (is_between_attempts(s) && s->restarts.uses_runtime) {
        s->paused = true;
        decide(s, EXIT_PREEMPTED);
    }
}

/* The attempt in hand may still end well, since its program may have no more need of the folder. */
static void on_removal(struct supervisor *s, struct event event, int64_t now) {
    (void)event, (void)now;
    s->final = s->folder_removed = true;
    if (is_between_attempts(s))
        decide(s, EXIT_FAILURE);
}

static void on_gathered(struct supervisor *s, struct event event, int64_t now) {
    s->policy.workers = event.code;
    s->first_node_workers = event.rank;
    start_attempt(s, now);
}

static void on_gave_up(struct supervisor *s, struct event event, int64_t now) {
    (void)now;
    decide(s, event.code);
}

static void ignore(struct supervisor *s, struct event event, int64_t now) {
    (void)s, (void)event, (void)now;
}

/* Nothing is heard once the verdict has fallen, so DECIDED has no column. */
/* clang-format off */
static void (*const table[EVENT_KINDS][DECIDED])(struct supervisor *, struct event, int64_t) = {
    /*                         GATHERING       SUPERVISING     SWEEPING        BACKING_OFF */
    [EVENT_CANNOT_START] =    {ignore,         on_exited,      ignore,         ignore},
    [EVENT_EXITED] =          {ignore,         on_exited,      ignore,         ignore},
    [EVENT_EXITED_FOR_PEER] = {ignore,         on_exited,      ignore,         ignore},
    [EVENT_JOINED] =          {ignore,         on_joined,      ignore,         ignore},
    [EVENT_STATELESS] =       {ignore,         on_joined,      ignore,         ignore},
    [EVENT_LEFT] =            {ignore,         on_left,        on_left_late,   ignore},
    [EVENT_FAILED] =          {ignore,         on_failed,      ignore,         ignore},
    [EVENT_FAULTED] =         {ignore,         on_failed,      ignore,         ignore},
    [EVENT_STOPPING] =        {ignore,         on_stopping,    ignore,         ignore},
    [EVENT_OFFER] =           {ignore,         on_offer,       ignore,         ignore},
    [EVENT_RESCUED] =         {ignore,         on_rescued,     ignore,         ignore},
    [EVENT_SAVING] =          {ignore,         on_saving,      ignore,         ignore},
    [EVENT_ABANDONED] =       {ignore,         on_abandoned,   ignore,         ignore},
    [EVENT_HUNG] =            {ignore,         on_hung,        ignore,         ignore},
    [EVENT_DIAGNOSED] =       {ignore,         on_diagnosed,   ignore,         ignore},
    [EVENT_KEEPER_LOST] =     {ignore,         on_keeper_lost, ignore,         ignore},
    [EVENT_NODE_LOST] =       {ignore,         on_node_lost,   ignore,         ignore},
    [EVENT_REGROUP] =         {ignore,         on_regroup,     ignore,         ignore},
    [EVENT_LOOP_ENDED] =      {ignore,         on_loop_ended,  ignore,         ignore},
    [EVENT_RECOVERABLE] =     {ignore,         recovery_hear,  ignore,         ignore},
    [EVENT_IN_BATCH] =        {ignore,         recovery_hear,  ignore,         ignore},
    [EVENT_READY] =           {ignore,         recovery_hear,  ignore,         ignore},
    [EVENT_AWAITS] =          {ignore,         recovery_hear,  ignore,         ignore},
    [EVENT_REJOINED] =        {ignore,         recovery_hear,  ignore,         ignore},
    [EVENT_CANNOT_RECOVER] =  {ignore,         on_no_recovery, ignore,         ignore},
    [EVENT_DIGEST] =          {ignore,         on_evidence,    ignore,         ignore},
    [EVENT_TAINTED] =         {ignore,         on_evidence,    ignore,         ignore},
    [EVENT_SWEPT] =           {ignore,         ignore,         on_swept,       ignore},
    [EVENT_GATHERED] =        {on_gathered,    ignore,         ignore,         ignore},
    [EVENT_GAVE_UP] =         {on_gave_up,     ignore,         ignore,         ignore},
    [EVENT_TIMER] =           {on_timer,       on_timer,       on_timer,       on_timer},
    [EVENT_SIGNAL] =          {on_signal,      on_signal,      on_signal,      on_signal},
    [EVENT_RELAYED_SIGNAL] =  {on_signal,      on_signal,      on_signal,      on_signal},
    [EVENT_WARNING] =         {on_warning,     on_warning,     on_warning,     on_warning},
    [EVENT_FOLDER_REMOVED] =  {on_removal,     on_removal,     on_removal,     on_removal},
};
/* clang-format on */

void supervisor_handle(struct supervisor *s, struct event event, int64_t now) {
    if (s->phase != DECIDED)
        table[event.kind][s->phase](s, event, now);
    if (s->phase == SUPERVISING)
        advance(s, now);
}

bool supervisor_table_is_complete(void) {
    for (int cell = 0; cell < EVENT_KINDS * DECIDED; cell++)
        if (!table[cell / DECIDED][cell % DECIDED])
            return false;
    return true;
}

void supervisor_begin(struct supervisor *s, struct supervisor_policy policy, int64_t now) {
    *s = (struct supervisor){.policy = policy,
                             .restarts.budget = policy.max_restarts,
                             .first_interrupt_ns = NEVER,
                             .stop_deadline_ns = NEVER,
                             .hurry_at_ns = NEVER,
                             .first_node_workers = policy.workers};
    prepare_attempt(s, now);
}

int64_t supervisor_next_timer(const struct supervisor *s) {
    return earlier(earlier(s->deadline_ns, recovery_next_timer(s)),
                   earlier(s->stop_deadline_ns, s->hurry_at_ns));
}

bool supervisor_is_calm(const struct supervisor *s) {
    return s->phase == SUPERVISING && s->rescue == NO_RESCUE && !s->stop_signal;
}

void supervisor_free(struct supervisor *s) {
    free(s->ranks);
    buffer_free(&s->digests);
    buffer_free(&s->actions);
}
