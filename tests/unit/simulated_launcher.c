/* What surrounds a follower: it dials, reads the lease, and passes events and actions on. */
#include "tests/unit/simulated.h"

#define REDIAL_NS (500 * NS_PER_MS)
enum { NOBODY = -1 };

static void hang_up(struct launcher *l) {
    if (l->connection)
        sim_send(l->connection, UP, (struct note){.kind = NOTE_CLOSE});
    l->connection = NULL;
    l->is_accepted = false;
}

static void send_up(struct launcher *l, enum note_kind kind, struct event event) {
    require(l->cluster, l->is_accepted, "a message with no coordinator to take it");
    sim_send(l->connection, UP, (struct note){kind, l->agent.part.attempt, .input.event = event});
}

static void turn_to(struct launcher *l, int machine) {
    hang_up(l);
    l->dials = machine;
    l->next_dial_ns = l->cluster->now;
}

void sim_end_launcher(struct launcher *l) {
    hang_up(l);
    sim_close_office(l);
    sim_end_workers(l);
    l->is_alive = false;
}

static void claim(struct launcher *l) {
    struct cluster *c = l->cluster;
    require(c, !l->agent.gang, "a claim beside workers of its own");
    require(c,
            l->read.lease.state == LEASE_RESIGNED ||
                l->lease_age_ns >= 3 * heartbeat_ns(c->policy.peer_timeout_ns),
            "a claim on a lease that was not stale");
    turn_to(l, NOBODY);
    sim_claim(l, &l->follower.lease, false);
}

static void carry_out(struct launcher *l, struct output output) {
    switch (output.kind) {
    case OUTPUT_EVENT:
        send_up(l, NOTE_EVENT, output.event);
        break;
    case OUTPUT_ACTION:
        sim_obey(l, output.action);
        break;
    case OUTPUT_PING:
    case OUTPUT_CAN_SUCCEED:
        send_up(l, output.kind == OUTPUT_PING ? NOTE_PING : NOTE_CAN_SUCCEED, output.event);
        break;
    case OUTPUT_LOST:
        turn_to(l, NOBODY);
        break;
    case OUTPUT_DIAL:
        turn_to(l, l->met);
        break;
    case OUTPUT_REDIRECT:
        l->dials = l->follower.lease.coordinator.port;
        if (output.code || !l->connection)
            turn_to(l, l->dials);
        break;
    case OUTPUT_READ_LEASE:
        if (l->reading == NOT_READING) {
            l->reading = READING;
            l->reading_due_ns = sim_disk_due_ns(l);
        }
        break;
    case OUTPUT_CLAIM:
        claim(l);
        break;
    case OUTPUT_EXIT:
        require(l->cluster, !l->agent.gang, "a launcher ends before its attempt");
        require(l->cluster, output.code != 0 || l->cluster->committed == l->cluster->total_steps,
                "status 0 before the last commit");
        l->was_removed |= l->follower.ending == END_STOPPED;
        sim_end_launcher(l);
        break;
    case OUTPUT_WAITING:
        break;
    }
}

void sim_tell(struct launcher *l, struct input input) {
    follower_handle(&l->follower, input, l->cluster->now);
    for (struct output output; l->is_alive && follower_next(&l->follower, &output);)
        carry_out(l, output);
}

static void dial(struct launcher *l) {
    struct cluster *c = l->cluster;
    hang_up(l);
    l->next_dial_ns = c->now + REDIAL_NS;
    struct launcher *target = &c->launchers[c->count - 1];
    while (target->machine != l->dials)
        target--;
    if (target->is_powered_off || target->side != l->side)
        return;
    if (!sim_is_listening(target)) {
        sim_tell(l, (struct input){.kind = INPUT_REFUSED});
        return;
    }
    l->connection = sim_connect(l, target);
    if (!l->connection)
        return;
    l->next_dial_ns = c->now + c->policy.peer_timeout_ns;
    sim_send(l->connection, UP, (struct note){.kind = NOTE_HELLO});
}

static void take_events(struct launcher *l) {
    struct input input = {.kind = INPUT_EVENT};
    while (l->is_alive && fifo_pop(&l->agent.events, &input.event, sizeof input.event))
        sim_tell(l, input);
}

static void take_input(struct launcher *l, struct note note) {
    const struct connection *connection = l->connection;
    enum input_kind kind = note.input.kind;
    if (kind == INPUT_ACCEPTED) {
        l->is_accepted = true;
        l->met = connection->listener->machine;
        if (connection->listener == l)
            l->known_instance = connection->instance;
        l->last_attempt = l->instance == connection->instance ? l->last_attempt : -1;
        l->instance = connection->instance;
        struct lease lease = {.term = connection->term, .instance = connection->instance};
        sim_tell(l, (struct input){INPUT_ACCEPTED, note.input.code, .lease = &lease});
        sim_tempt(connection->listener);
        return;
    }
    if (kind == INPUT_ACTION && (!l->agent.gang || note.attempt != l->agent.part.attempt))
        return;
    l->was_removed |= kind == INPUT_VERDICT;
    if (kind == INPUT_START) {
        l->cluster->tallies[SPARES_PROMOTED] += l->was_spare;
        sim_start_workers(l, note.input.part);
    }
    if (kind == INPUT_START || kind == INPUT_SPARE)
        l->was_spare = kind == INPUT_SPARE;
    sim_tell(l, note.input);
    /* An answer that waited until after the next start would pass for the next attempt's. */
    if (kind == INPUT_ACTION)
        take_events(l);
}

static void take_notes(struct launcher *l) {
    for (struct note note; l->connection && sim_receive(l->connection, DOWN, &note);) {
        if (note.kind != NOTE_CLOSE)
            follower_hear(&l->follower, l->cluster->now);
        if (note.kind == NOTE_INPUT) {
            take_input(l, note);
        } else if (note.kind == NOTE_CLOSE && l->is_accepted) {
            sim_tell(l, (struct input){.kind = INPUT_LOST,
                                       .code = l->follower.is_local ? LOST_OFFICE : LOST_CLOSED});
        } else if (note.kind == NOTE_CLOSE) {
            hang_up(l);
            l->next_dial_ns = l->cluster->now + REDIAL_NS;
        }
    }
}

/* What has been read reaches the follower a turn later, or a whole freeze later. */
static void read_lease(struct launcher *l) {
    struct cluster *c = l->cluster;
    if (l->reading == HAS_READ) {
        l->reading = NOT_READING;
        if (l->read.lease.term > 0 && l->read.lease.instance == l->instance)
            l->known_instance = l->instance;
        sim_tell(l, (struct input){.kind = INPUT_LEASE, .lease = &l->read.lease});
    } else if (l->reading == READING && c->now >= l->reading_due_ns) {
        const struct lease_file *file = &c->files[l->sees_folder ? c->term : 0];
        l->reading = HAS_READ;
        l->read = *file;
        l->lease_age_ns = c->now - file->written_ns;
        if (roll(c, 3) == 0)
            sim_tempt(l);
    }
}

static void tick(struct launcher *l) {
    if (l->cluster->now < l->next_tick_ns)
        return;
    l->next_tick_ns = l->cluster->now + TICK_NS;
    sim_tell(l, (struct input){.kind = INPUT_TICK});
    if (l->is_alive && !l->is_accepted && l->dials != NOBODY && l->cluster->now >= l->next_dial_ns)
        dial(l);
}

void sim_run_launcher(struct launcher *l) {
    static void (*const duties[])(struct launcher *) = {tick, read_lease, take_events,
                                                        sim_run_office, take_notes};
    int first = roll(l->cluster, COUNT_OF(duties));
    for (size_t i = 0; i < COUNT_OF(duties); i++)
        if (l->is_alive && l->cluster->now >= l->frozen_until_ns)
            duties[(first + i) % COUNT_OF(duties)](l);
}

static bool is_locked(const struct cluster *c) {
    for (int i = 0; i < c->count; i++)
        if (c->launchers[i].office.state > LINKING &&
            c->launchers[i].office.file.lease.term == c->term)
            return true;
    return false;
}

void sim_launch(struct launcher *l) {
    struct cluster *c = l->cluster;
    const struct lease *lease = &c->files[c->term].lease;
    bool is_held = l->machine == 0 && is_locked(c);
    struct follower_policy policy = {.job = JOB,
                                     .is_elastic = c->policy.least < c->policy.most,
                                     .is_closed = c->policy.is_closed,
                                     .may_succeed = true,
                                     .grace_ns = c->policy.supervision.grace_ns,
                                     .peer_timeout_ns = c->policy.peer_timeout_ns,
                                     .join_timeout_ns = c->policy.join_timeout_ns};
    l->is_alive = true;
    l->last_attempt = -1;
    follower_begin(&l->follower, policy, is_held ? lease : NULL, c->now);
    if (l->machine == 0 && !is_held) {
        turn_to(l, NOBODY);
        sim_claim(l, lease, true);
    } else if (is_held || c->names_folder) {
        sim_tell(l, (struct input){.kind = INPUT_FOLDER});
    }
}
