#include "launcher/policy/follower.h"

#include <signal.h>

/* Those with later places wait a little longer, so that few reach for the lease at once. */
#define TURN_NS (400 * NS_PER_MS)
enum { LAST_TURN = 8 };
/* A refused connection is good evidence, and the lease then has only to bear it out. */
enum { BEATS_OF_THE_DEAD = 4 };

static void emit(struct follower *f, struct output output) {
    fifo_push(&f->outputs, &output, sizeof output);
}

static void emit_kind(struct follower *f, enum output_kind kind) {
    emit(f, (struct output){.kind = kind});
}

static void read_lease(struct follower *f, int64_t now) {
    if (f->asked_ns == NEVER)
        f->asked_ns = now;
    emit_kind(f, OUTPUT_READ_LEASE);
}

static void end(struct follower *f, enum ending ending, int status) {
    f->state = ENDED;
    f->ending = ending;
    emit(f, (struct output){.kind = OUTPUT_EXIT, .code = status});
}

static bool can_succeed(const struct follower *f) {
    return f->shares_folder && f->policy.may_succeed;
}

static void seek(struct follower *f, int64_t now) {
    f->state = SEEKING;
    f->seeking_since_ns = now;
    f->next_reminder_ns = 0;
    f->dialed_term = f->held_office ? 0 : f->term;
    f->holder_is_dead = false;
    emit_kind(f, OUTPUT_DIAL);
}

/* There is no coordinator, and no worker is left. */
static void go_on_alone(struct follower *f, int status, int64_t now) {
    if (f->stop_signal)
        end(f, END_STOPPED, status ? status : EXIT_SIGNAL_BASE + f->stop_signal);
    else if (can_succeed(f) || f->policy.is_elastic || !f->has_place)
        seek(f, now);
    else
        end(f, END_ALONE, status ? status : EXIT_FAILURE);
}

static void supervise_own(struct follower *f, struct event event, int64_t now) {
    supervisor_handle(&f->own, event, now);
    const struct action *actions = (const struct action *)f->own.actions.data;
    for (size_t i = 0; i < f->own.actions.size / sizeof *actions; i++) {
        f->running &= actions[i].kind != ACTION_REPORT;
        if (actions[i].kind == ACTION_VERDICT)
            go_on_alone(f, actions[i].code, now);
        else
            emit(f, (struct output){.kind = OUTPUT_ACTION, .action = actions[i]});
    }
    buffer_truncate(&f->own.actions, 0);
}

static void wind_down(struct follower *f, int64_t now) {
    const struct part *part = &f->part;
    int end_rank = part->first_rank + part->workers;
    f->state = ORPHANED;
    supervisor_free(&f->own);
    supervisor_begin(
        &f->own, (struct supervisor_policy){.workers = part->world, .grace_ns = f->policy.grace_ns},
        now);
    buffer_truncate(&f->own.actions, 0); /* The attempt has started already. */
    f->own.final = true;
    for (size_t i = 0; i < f->past.size / sizeof(struct event); i++)
        supervisor_handle(&f->own, ((const struct event *)f->past.data)[i], now);
    supervisor_handle(&f->own, (struct event){EVENT_NODE_LOST, 0, part->first_rank, 0}, now);
    supervisor_handle(&f->own, (struct event){EVENT_NODE_LOST, end_rank, part->world - end_rank, 0},
                      now);
    /* A former coordinator may have had all the ranks, and then has lost none. */
    if (supervisor_is_calm(&f->own))
        supervisor_handle(&f->own, (struct event){.kind = EVENT_KEEPER_LOST}, now);
    supervise_own(f, (struct event){.kind = EVENT_TIMER}, now);
}

static void on_lost(struct follower *f, struct input input, int64_t now) {
    emit(f, (struct output){OUTPUT_LOST, input.code, .ns = now - f->heard_ns});
    f->held_office = f->is_local;
    f->is_local = false;
    f->lease.term = 0; /* What we read of it long ago says nothing about its heartbeat now. */
    if (f->running)
        wind_down(f, now);
    else
        go_on_alone(f, 0, now);
}

static void on_accepted(struct follower *f, struct input input, int64_t now) {
    f->state = FOLLOWING;
    f->is_local = input.code;
    f->has_joined = true;
    if (input.lease->instance != f->instance) {
        f->shares_folder = f->lease.term > 0 && f->lease.instance == input.lease->instance;
        f->part.attempt = -1;
    }
    f->term = input.lease->term;
    f->instance = input.lease->instance;
    f->heard_ns = now;
    if (can_succeed(f) && !f->is_local)
        emit_kind(f, OUTPUT_CAN_SUCCEED);
    if (f->warned)
        emit(f, (struct output){.kind = OUTPUT_EVENT, .event.kind = EVENT_WARNING});
}

static void on_folder(struct follower *f, struct input input, int64_t now) {
    (void)input;
    f->has_folder = true;
    if (f->state == FOLLOWING && f->is_local)
        f->shares_folder = f->term > 0;
    else
        read_lease(f, now);
}

static void on_start(struct follower *f, struct input input, int64_t now) {
    f->running = f->has_place = true;
    f->is_proven |= input.part.attempt == 0;
    f->started_ns = now;
    f->part = input.part;
    f->highest_step = 0;
    buffer_truncate(&f->past, 0);
}

static void on_spare(struct follower *f, struct input input, int64_t now) {
    (void)input, (void)now;
    f->has_place = false;
}

/* A supervisor of our own neither diagnoses nor recovers, and news of a save comes again on every
 * tick. These are also the events that may come any number of times. */
static bool is_passing(enum event_kind kind) {
    return kind == EVENT_SAVING || kind == EVENT_DIAGNOSED || kind == EVENT_RECOVERABLE ||
           kind == EVENT_IN_BATCH || kind == EVENT_READY || kind == EVENT_AWAITS ||
           kind == EVENT_REJOINED;
}

static void remember(struct follower *f, struct event event) {
    if (f->running && !is_passing(event.kind))
        buffer_append(&f->past, &event, sizeof event);
}

/* A supervisor of our own then takes the replacement for the rank's first process. */
static void forget_process(struct follower *f, int rank) {
    struct event *events = (struct event *)f->past.data;
    size_t kept = 0;
    for (size_t i = 0; i < f->past.size / sizeof *events; i++) {
        enum event_kind kind = events[i].kind;
        bool is_of_process = kind == EVENT_JOINED || kind == EVENT_LEFT || kind == EVENT_EXITED ||
                             kind == EVENT_EXITED_FOR_PEER || kind == EVENT_ABANDONED;
        if (!is_of_process || events[i].rank != rank)
            events[kept++] = events[i];
    }
    buffer_truncate(&f->past, kept * sizeof *events);
}

static void on_action(struct follower *f, struct input input, int64_t now) {
    (void)now;
    /* If the coordinator is lost now, the stop still holds. */
    if (input.action.kind == ACTION_ASK_STOP) {
        f->stop_signal = input.action.code;
        remember(f, (struct event){.kind = EVENT_RELAYED_SIGNAL, .code = input.action.code});
    }
    if (input.action.kind == ACTION_REPLACE)
        forget_process(f, input.action.rank);
    f->running &= input.action.kind != ACTION_REPORT;
    emit(f, (struct output){.kind = OUTPUT_ACTION, .action = input.action});
}

static void on_verdict(struct follower *f, struct input input, int64_t now) {
    (void)now;
    end(f, END_VERDICT, input.code);
}

static void take_note(struct follower *f, struct event event, int64_t now) {
    f->warned |= event.kind == EVENT_WARNING;
    if (event.kind == EVENT_JOINED || event.kind == EVENT_STATELESS)
        f->uses_runtime = event.kind == EVENT_JOINED;
    if (event.kind == EVENT_LEFT)
        f->highest_step = max_u64(f->highest_step, event.step);
    if (event.kind == EVENT_SWEPT && f->running)
        f->is_proven |= attempt_got_going(f->uses_runtime, f->highest_step, now - f->started_ns);
    if (event.kind != EVENT_SIGNAL)
        return;
    f->stop_signal = f->stop_signal ? f->stop_signal : event.code;
    if (event.code == SIGINT && f->first_interrupt_ns == NEVER)
        f->first_interrupt_ns = now;
    f->impatient |=
        event.code == SIGQUIT || (event.code == SIGINT && now - f->first_interrupt_ns >= ECHO_NS);
}

/* A stop for a launcher with no part in the job is for that launcher alone. */
static void on_event_idle(struct follower *f, struct input input, int64_t now) {
    take_note(f, input.event, now);
    if (input.event.kind == EVENT_SIGNAL)
        end(f, END_STOPPED, EXIT_SIGNAL_BASE + input.event.code);
}

static void on_event(struct follower *f, struct input input, int64_t now) {
    struct event event = input.event;
    bool relays_signal = event.kind == EVENT_SIGNAL && !f->is_local;
    if (relays_signal && !f->has_place) {
        on_event_idle(f, input, now);
        return;
    }
    take_note(f, event, now);
    if (relays_signal)
        event = (struct event){EVENT_RELAYED_SIGNAL, 0, f->impatient ? SIGQUIT : event.code, 0};
    remember(f, event);
    emit(f, (struct output){.kind = OUTPUT_EVENT, .event = event});
}

static void on_event_alone(struct follower *f, struct input input, int64_t now) {
    take_note(f, input.event, now);
    supervise_own(f, input.event, now);
}

static void on_refused(struct follower *f, struct input input, int64_t now) {
    (void)input, (void)now;
    f->holder_is_dead = true;
    if ((f->has_place || (f->has_joined && f->policy.is_closed)) && !can_succeed(f))
        end(f, END_REFUSED, EXIT_FAILURE);
}

static void note_lease(struct follower *f, struct input input, int64_t now) {
    const struct lease *lease = input.lease;
    f->shares_folder |= f->has_joined && lease->term > 0 && lease->instance == f->instance;
    /* Under srun no other job has ever had this one's identity, so node 0 may die before we meet.
     */
    f->shares_folder |= f->policy.is_closed && lease->term > 0 && lease->job == f->policy.job;
    if (lease->term != f->lease.term || lease->beat != f->lease.beat)
        f->unchanged_since_ns = now;
    f->lease = *lease;
    f->asked_ns = NEVER;
}

static void on_lease_led(struct follower *f, struct input input, int64_t now) {
    note_lease(f, input, now);
    if (can_succeed(f) && !f->is_local)
        emit_kind(f, OUTPUT_CAN_SUCCEED);
}

int64_t follower_longest_patience_ns(int64_t peer_timeout_ns) {
    return 2 * peer_timeout_ns + LAST_TURN * TURN_NS;
}

static int64_t patience_with_lease(const struct follower *f) {
    int64_t timeout = f->policy.peer_timeout_ns;
    int turn = f->has_place && f->part.place < LAST_TURN ? f->part.place : LAST_TURN;
    if (f->held_office && f->lease.term == f->term)
        return follower_longest_patience_ns(timeout);
    if (f->lease.state == LEASE_RESIGNED)
        return turn * TURN_NS;
    return (f->holder_is_dead ? BEATS_OF_THE_DEAD * heartbeat_ns(timeout) : timeout) +
           turn * TURN_NS;
}

static void on_lease(struct follower *f, struct input input, int64_t now) {
    const struct lease *lease = input.lease;
    /* We may have stood still since the file was read, and the heartbeat gone on meanwhile. */
    int64_t read_ns = f->asked_ns < now ? f->asked_ns : now;
    note_lease(f, input, now);
    bool is_ours = lease->job == f->policy.job;
    if (!is_ours || lease->state == LEASE_ENDED) {
        /* By hand, the same command may have run in this folder before. */
        if ((f->shares_folder && lease->term > f->term) || (is_ours && f->policy.is_closed))
            end(f, END_OVERTAKEN, EXIT_FAILURE);
        return;
    }
    if (lease->term != f->dialed_term && (f->shares_folder || !f->has_joined)) {
        /* Hanging up on a coordinator that has just given us ranks would fail its attempt. */
        emit(f,
             (struct output){.kind = OUTPUT_REDIRECT, .code = f->has_joined || f->dialed_term > 0});
        f->dialed_term = lease->term;
        f->holder_is_dead = false;
    }
    if (can_succeed(f) && read_ns - f->unchanged_since_ns >= patience_with_lease(f)) {
        f->state = CLAIMING;
        f->claiming_since_ns = now;
        emit_kind(f, OUTPUT_CLAIM);
    }
}

static void on_outbid(struct follower *f, struct input input, int64_t now) {
    if (input.code) {
        end(f, END_ALONE, EXIT_FAILURE);
        return;
    }
    f->state = SEEKING;
    f->unchanged_since_ns = now;
    f->dialed_term = 0;
    emit_kind(f, OUTPUT_DIAL);
}

static void watch_lease(struct follower *f, int64_t now) {
    if (!f->has_folder || now < f->next_reading_ns)
        return;
    f->next_reading_ns = now + heartbeat_ns(f->policy.peer_timeout_ns) / 2;
    read_lease(f, now);
}

static void on_tick_seeking(struct follower *f, struct input input, int64_t now) {
    (void)input;
    int64_t waited_ns = now - f->seeking_since_ns;
    /* A dead machine refuses nothing, and the whole allocation would idle while we waited for it.
     */
    bool is_stranded = f->has_joined && f->policy.is_closed && !can_succeed(f);
    watch_lease(f, now);
    if (waited_ns >= f->policy.join_timeout_ns + (can_succeed(f) ? patience_with_lease(f) : 0))
        end(f, END_TIMEOUT, EXIT_FAILURE);
    else if (is_stranded && waited_ns >= 2 * f->policy.peer_timeout_ns)
        end(f, END_REFUSED, EXIT_FAILURE);
    else if (reminder_is_due(waited_ns, &f->next_reminder_ns))
        emit_kind(f, OUTPUT_WAITING);
}

static void on_tick_claiming(struct follower *f, struct input input, int64_t now) {
    (void)input;
    if (now - f->claiming_since_ns >= f->policy.join_timeout_ns + f->policy.peer_timeout_ns)
        end(f, END_STALLED, EXIT_FAILURE);
}

static void on_tick(struct follower *f, struct input input, int64_t now) {
    (void)input;
    int64_t silence = now - f->heard_ns, timeout = f->policy.peer_timeout_ns;
    if (f->is_local)
        return;
    if (!has_overslept(&f->last_tick_ns, timeout, now) &&
        (silence >= timeout || (f->impatient && silence >= IMPATIENT_NS))) {
        on_lost(f, (struct input){.kind = INPUT_LOST, .code = LOST_SILENT}, now);
    } else if (now >= f->next_ping_ns) {
        f->next_ping_ns = now + heartbeat_ns(timeout) / 2;
        emit_kind(f, OUTPUT_PING);
    }
}

static void on_tick_alone(struct follower *f, struct input input, int64_t now) {
    (void)input;
    watch_lease(f, now);
    supervise_own(f, (struct event){.kind = EVENT_TIMER}, now);
}

static void ignore(struct follower *f, struct input input, int64_t now) {
    (void)f, (void)input, (void)now;
}

/* Nothing is heard once the launcher has its status, so ENDED has no column. */
/* clang-format off */
static void (*const table[INPUT_KINDS][ENDED])(struct follower *, struct input, int64_t) = {
    /*                  SEEKING          FOLLOWING     ORPHANED        CLAIMING */
    [INPUT_ACCEPTED] = {on_accepted,     ignore,       ignore,         on_accepted},
    [INPUT_FOLDER] =   {on_folder,       on_folder,    ignore,         ignore},
    [INPUT_START] =    {ignore,          on_start,     ignore,         ignore},
    [INPUT_SPARE] =    {ignore,          on_spare,     ignore,         ignore},
    [INPUT_ACTION] =   {ignore,          on_action,    ignore,         ignore},
    [INPUT_VERDICT] =  {on_verdict,      on_verdict,   ignore,         on_verdict},
    [INPUT_LOST] =     {ignore,          on_lost,      ignore,         ignore},
    [INPUT_REFUSED] =  {on_refused,      ignore,       ignore,         ignore},
    [INPUT_EVENT] =    {on_event_idle,   on_event,     on_event_alone, on_event_idle},
    [INPUT_LEASE] =    {on_lease,        on_lease_led, note_lease,     note_lease},
    [INPUT_OUTBID] =   {ignore,          ignore,       ignore,         on_outbid},
    [INPUT_TICK] =     {on_tick_seeking, on_tick,      on_tick_alone,  on_tick_claiming},
};
/* clang-format on */

void follower_handle(struct follower *f, struct input input, int64_t now) {
    if (f->state != ENDED)
        table[input.kind][f->state](f, input, now);
}

bool follower_table_is_complete(void) {
    for (int cell = 0; cell < INPUT_KINDS * ENDED; cell++)
        if (!table[cell / ENDED][cell % ENDED])
            return false;
    return true;
}

void follower_begin(struct follower *f, struct follower_policy policy, const struct lease *held,
                    int64_t now) {
    *f = (struct follower){.policy = policy,
                           .seeking_since_ns = now,
                           .last_tick_ns = now,
                           .first_interrupt_ns = NEVER,
                           .asked_ns = NEVER,
                           .shares_folder = held != NULL,
                           .term = held ? held->term : 0,
                           .part.attempt = -1};
}

void follower_free(struct follower *f) {
    supervisor_free(&f->own);
    buffer_free(&f->past);
    buffer_free(&f->outputs.items);
}

void follower_introduce(const struct follower *f, struct applicant *applicant) {
    applicant->next_attempt = f->part.attempt + 1;
    applicant->is_proven = f->is_proven;
}

void follower_hear(struct follower *f, int64_t now) {
    f->heard_ns = now;
}

bool follower_next(struct follower *f, struct output *output) {
    return fifo_pop(&f->outputs, output, sizeof *output);
}

struct legacy follower_legacy(const struct follower *f) {
    struct legacy legacy = f->lease.legacy;
    if (f->part.attempt >= legacy.attempt && f->lease.instance == f->instance) {
        legacy.attempt = f->part.attempt;
        legacy.running = true;
        legacy.highest_step = max_u64(legacy.highest_step, f->highest_step);
        legacy.restarts.uses_runtime |= f->uses_runtime;
    }
    legacy.warned |= f->warned;
    return legacy;
}
