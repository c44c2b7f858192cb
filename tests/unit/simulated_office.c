/* What surrounds a membership: taking a term, keeping its lease, and carrying out the effects. */
#include "tests/unit/simulated.h"

#define HANG_TIMEOUT_NS (15 * NS_PER_S)

bool sim_is_listening(const struct launcher *l) {
    return l->office.state >= IN_OFFICE;
}

static void await_disk(struct launcher *l, enum office_state state) {
    l->office.state = state;
    l->office.disk_due_ns = sim_disk_due_ns(l);
    sim_tempt(l);
}

static void send_input(struct simulated_office *o, int member, struct input input) {
    if (o->members[member])
        sim_send(o->members[member], DOWN,
                 (struct note){NOTE_INPUT, o->membership.attempt, .input = input});
}

static void disconnect(struct simulated_office *o, struct connection *connection) {
    sim_send(connection, DOWN, (struct note){.kind = NOTE_CLOSE});
    if (connection->member >= 0)
        o->members[connection->member] = NULL;
    for (int i = 0; i < MOST_CALLERS; i++)
        if (o->callers[i] == connection)
            o->callers[i] = NULL;
}

void sim_close_office(struct launcher *l) {
    struct simulated_office *o = &l->office;
    for (int i = 0; i < MOST_CALLERS; i++)
        if (o->callers[i])
            disconnect(o, o->callers[i]);
    if (sim_is_listening(l))
        membership_free(&o->membership);
    o->state = NO_OFFICE;
}

static void start(struct launcher *l) {
    struct cluster *c = l->cluster;
    struct simulated_office *o = &l->office;
    const struct roster *roster = &o->membership.roster;
    int64_t budget = c->policy.supervision.max_restarts;
    require(c, budget == RESTARTS_AUTO || o->failures <= budget, "over the budget");
    require(c, roster->count >= c->policy.least && roster->count <= c->policy.places,
            "an attempt with too few or too many launchers");
    require(c, !o->pinned || roster->count == o->pinned, "a pinned job changes its size");
    o->gang = allocate(1, sizeof *o->gang);
    *o->gang = (struct gang){.term = o->file.lease.term,
                             .attempt = o->membership.attempt,
                             .world = roster->world,
                             .progress_ns = c->now,
                             .older = c->gangs};
    c->gangs = o->gang;
    c->tallies[RESIZES] += roster->world == o->membership.workers;
    for (int place = 0; place < roster->count; place++) {
        const struct member *member = &roster->members[roster->order[place]];
        struct part part = {o->gang->attempt, roster->world, member->first_rank, member->workers,
                            place};
        send_input(o, roster->order[place], (struct input){.kind = INPUT_START, .part = part});
    }
    sim_tempt(l);
}

static void act(struct launcher *l, struct action action) {
    struct simulated_office *o = &l->office;
    const struct supervisor *s = &o->membership.supervisor;
    const struct roster *roster = &o->membership.roster;
    struct input input = {.kind = INPUT_ACTION, .action = action};
    if (action.kind == ACTION_START) {
        start(l);
    } else if (action.kind == ACTION_VERDICT) {
        o->code = action.code;
        await_disk(l, CONCLUDING);
    } else if (action.rank >= 0) {
        send_input(o, roster->holders[action.rank], input);
    } else {
        for (int place = 0; place < roster->count; place++)
            send_input(o, roster->order[place], input);
    }
    if (action.kind == ACTION_REPORT) {
        o->failures += s->cause.kind != CAUSE_NONE && s->decision.outcome != RESTART_FREE;
        o->gang = NULL;
    }
}

static void carry_out(struct launcher *l, const struct effect *effect) {
    struct simulated_office *o = &l->office;
    int *tallies = l->cluster->tallies;
    require(l->cluster, o->state == IN_OFFICE || effect->kind != EFFECT_ACTION,
            "an action after a verdict or a resignation");
    switch (effect->kind) {
    case EFFECT_ACTION:
        act(l, effect->action);
        break;
    case EFFECT_PING:
        for (int i = 0; i < MOST_CALLERS; i++)
            if (o->callers[i] && o->callers[i]->member > 0)
                sim_send(o->callers[i], DOWN, (struct note){.kind = NOTE_PING});
        break;
    case EFFECT_SPARE:
        send_input(o, effect->member, (struct input){.kind = INPUT_SPARE});
        break;
    case EFFECT_EXPEL:
        tallies[effect->code ? DROPS : NEWCOMERS_SENT_AWAY]++;
        send_input(o, effect->member, (struct input){.kind = INPUT_VERDICT, .code = EXIT_FAILURE});
        disconnect(o, o->members[effect->member]);
        break;
    case EFFECT_LOST:
        disconnect(o, o->members[effect->member]);
        break;
    case EFFECT_GIVE_UP:
        o->lacks_sound_nodes = effect->code == SHORT_OF_SOUND_NODES;
        break;
    case EFFECT_RESIGN:
        o->code = effect->code;
        await_disk(l, RESIGNING);
        break;
    default:
        tallies[TOLERATED] += effect->kind == EFFECT_TOLERATE;
    }
}

static void carry_out_all(struct launcher *l) {
    for (struct effect effect; membership_next(&l->office.membership, &effect, l->cluster->now);)
        carry_out(l, &effect);
}

static void welcome(struct simulated_office *o, struct connection *connection, int member) {
    o->members[member] = connection;
    connection->member = member;
    connection->term = o->file.lease.term;
    connection->instance = o->file.lease.instance;
    send_input(o, member, (struct input){.kind = INPUT_ACCEPTED, .code = member == 0});
    send_input(o, member, (struct input){.kind = INPUT_FOLDER});
}

static void take_event(struct launcher *l, int member, const struct note *note) {
    struct cluster *c = l->cluster;
    struct membership *m = &l->office.membership;
    if (c->is_pinned && note->input.event.kind == EVENT_JOINED &&
        membership_is_current(m, member, note->attempt)) {
        membership_pin(m);
        l->office.pinned = m->roster.count;
    }
    require(c, membership_report(m, member, note->attempt, note->input.event, c->now),
            "an honest report is refused");
}

static void take_note(struct launcher *l, struct connection *connection, const struct note *note) {
    struct simulated_office *o = &l->office;
    int64_t now = l->cluster->now;
    int member = connection->member;
    if (member < 0) {
        if (note->kind == NOTE_HELLO)
            member = membership_join(&o->membership, &connection->applicant, now);
        if (member < 0)
            disconnect(o, connection);
        else
            welcome(o, connection, member);
    } else if (note->kind == NOTE_CLOSE) {
        membership_lose(&o->membership, member, LOST_CLOSED, now);
    } else {
        membership_hear(&o->membership, member, now);
        o->membership.states[member].can_succeed |= note->kind == NOTE_CAN_SUCCEED;
        if (note->kind == NOTE_EVENT)
            take_event(l, member, note);
    }
    carry_out_all(l);
}

void sim_claim(struct launcher *l, const struct lease *lease, bool is_fresh) {
    struct cluster *c = l->cluster;
    struct simulated_office *o = &l->office;
    require(c, o->state == NO_OFFICE, "a claim from a launcher in office");
    *o = (struct simulated_office){.is_fresh = is_fresh};
    o->file.lease = (struct lease){.term = lease->term + 1,
                                   .job = JOB,
                                   .instance = is_fresh ? random_next(&c->random) : lease->instance,
                                   .coordinator.port = l->machine,
                                   .timeout_ns = c->policy.peer_timeout_ns};
    o->file.lease.legacy.restarts.budget = c->policy.supervision.max_restarts;
    if (!is_fresh) {
        o->file.lease.legacy = follower_legacy(&l->follower);
        o->file.failures = o->failures = l->read.failures;
        o->file.pinned = o->pinned = l->read.pinned;
    }
    await_disk(l, LINKING);
}

static void take_office(struct launcher *l) {
    struct cluster *c = l->cluster;
    struct simulated_office *o = &l->office;
    struct membership_policy policy = c->policy;
    policy.supervision.resumes = c->committed > 0;
    c->tallies[TAKEOVERS] += !o->is_fresh;
    c->tallies[FRESH_JOBS] += o->is_fresh && o->file.lease.term > 1;
    l->connection = sim_connect(l, l);
    membership_begin(&o->membership, policy, &l->connection->applicant,
                     o->is_fresh ? NULL : &o->file.lease.legacy, c->now);
    o->membership.can_requeue = c->can_requeue;
    await_disk(l, IN_OFFICE);
    o->disk_due_ns += heartbeat_ns(policy.peer_timeout_ns);
    welcome(o, l->connection, 0);
    carry_out_all(l);
}

static void lose_claim(struct launcher *l) {
    l->office.state = NO_OFFICE;
    l->cluster->tallies[OUTBIDS]++;
    if (!l->office.is_fresh) {
        sim_tell(l, (struct input){.kind = INPUT_OUTBID});
        return;
    }
    follower_free(&l->follower);
    sim_launch(l);
}

static void beat(struct launcher *l) {
    struct cluster *c = l->cluster;
    struct simulated_office *o = &l->office;
    o->file.lease.beat++;
    o->file.lease.legacy = membership_legacy(&o->membership);
    o->file.failures = o->failures + (o->gang != NULL);
    o->file.pinned = o->pinned;
    sim_rewrite(c, &o->file);
    o->disk_due_ns = sim_disk_due_ns(l) + heartbeat_ns(c->policy.peer_timeout_ns);
}

static void resign(struct launcher *l) {
    struct simulated_office *o = &l->office;
    l->cluster->tallies[o->code ? BLAMED_RESIGNATIONS : CUT_OFF_RESIGNATIONS]++;
    o->file.lease.state = LEASE_RESIGNED;
    beat(l);
    if (o->code)
        send_input(o, 0, (struct input){.kind = INPUT_VERDICT, .code = EXIT_FAILURE});
    sim_close_office(l);
}

static void conclude(struct launcher *l) {
    struct simulated_office *o = &l->office;
    struct lease_file last = o->file;
    last.lease.term++;
    last.lease.state = LEASE_ENDED;
    last.lease.status = o->code;
    if (sim_link(l->cluster, &last)) {
        sim_judge_verdict(l, o->code);
        for (int member = 0; member < MOST_MEMBERS; member++)
            send_input(o, member, (struct input){.kind = INPUT_VERDICT, .code = o->code});
    } else {
        l->cluster->tallies[LOST_VERDICTS]++;
    }
    sim_close_office(l);
}

/* A winner may be frozen until a later one has fenced it, and only then make its term's folder. So
 * it must look for a later term after it has made the folder, and before it starts anything. */
static void use_disk(struct launcher *l) {
    struct cluster *c = l->cluster;
    struct simulated_office *o = &l->office;
    uint64_t term = o->file.lease.term;
    if (o->state == LINKING && sim_link(c, &o->file)) {
        await_disk(l, MAKING_FOLDER);
    } else if (o->state == MAKING_FOLDER) {
        c->files[term].can_publish = true;
        await_disk(l, CHECKING);
    } else if (o->state == CHECKING && c->term == term) {
        await_disk(l, FENCING);
    } else if (o->state < FENCING) {
        lose_claim(l);
    } else if (o->state == FENCING) {
        sim_fence(c, term);
        take_office(l);
    } else if (o->state == RESIGNING) {
        resign(l);
    } else if (o->state == CONCLUDING) {
        conclude(l);
    } else if (c->term > term) {
        c->tallies[DEPOSALS]++;
        sim_close_office(l);
    } else {
        beat(l);
    }
}

static void blame_the_hung(struct launcher *l) {
    struct cluster *c = l->cluster;
    for (int i = 0; i < c->count; i++) {
        const struct simulated_agent *agent = &c->launchers[i].agent;
        for (int k = 0; agent->gang == l->office.gang && k < agent->part.workers; k++)
            if (agent->workers[k].is_hung)
                membership_handle(&l->office.membership,
                                  (struct event){EVENT_HUNG, agent->part.first_rank + k, 0, 0},
                                  c->now);
    }
}

void sim_run_office(struct launcher *l) {
    struct simulated_office *o = &l->office;
    struct membership *m = &o->membership;
    int64_t now = l->cluster->now;
    if (o->state != NO_OFFICE && now >= o->disk_due_ns)
        use_disk(l);
    if (!sim_is_listening(l) || now < l->frozen_until_ns)
        return;
    if (now - m->last_tick_ns >= TICK_NS) {
        membership_tick(m, now);
        carry_out_all(l);
    }
    if (o->gang && supervisor_is_calm(&m->supervisor) &&
        now - o->gang->progress_ns >= HANG_TIMEOUT_NS)
        blame_the_hung(l);
    if (now >= supervisor_next_timer(&m->supervisor))
        membership_handle(m, (struct event){.kind = EVENT_TIMER}, now);
    carry_out_all(l);
    for (int i = 0; i < MOST_CALLERS; i++)
        for (struct note note; o->callers[i] && sim_receive(o->callers[i], UP, &note);)
            take_note(l, o->callers[i], &note);
}

void sim_resize(struct launcher *l) {
    struct cluster *c = l->cluster;
    struct membership *m = &l->office.membership;
    int workers = 1 + roll(c, MOST_PUPPETS * c->policy.places);
    if (c->is_pinned || workers < membership_least(m) || workers > membership_capacity(m, workers))
        return;
    membership_resize(m, workers, c->now);
    carry_out_all(l);
}
