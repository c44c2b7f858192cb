#include "launcher/policy/gathering.h"

int membership_least(const struct membership *m) {
    return m->pinned ? m->pinned : m->policy.least;
}

int membership_grievance(const struct membership *m, int member, int64_t now) {
    int failures = blame_count(&m->blame, m->roster.members[member].is.id, now);
    return m->policy.max_failures > 0 && failures >= m->policy.max_failures ? failures : 0;
}

int gathering_places(const struct membership *m, int workers) {
    int places = m->pinned ? m->pinned : m->policy.places;
    return workers > 0 && workers < places ? workers : places;
}

void gathering_expel(struct membership *m, int member, int failures) {
    roster_leave(&m->roster, member);
    emit(m, (struct effect){EFFECT_EXPEL, member, .code = failures});
}

void gathering_make_spare(struct membership *m, int member) {
    if (!m->states[member].is_spare)
        emit(m, (struct effect){.kind = EFFECT_SPARE, .member = member});
    m->states[member].is_spare = true;
}

bool gathering_can_do_without(const struct membership *m, int member) {
    int others = 0;
    for (int number = 0; number < m->roster.room; number++)
        others += number != member && m->roster.members[number].present &&
                  (member != 0 || m->states[number].can_succeed);
    return others >= membership_least(m);
}

bool gathering_can_drop(const struct membership *m, int member, int64_t now) {
    return membership_grievance(m, member, now) &&
           (gathering_can_do_without(m, member) || m->can_requeue);
}

static void resign(struct membership *m, int failures) {
    m->gathering = false;
    m->has_resigned = true;
    emit(m, (struct effect){.kind = EFFECT_RESIGN, .code = failures});
}

static void give_up(struct membership *m, enum shortage shortage, int member, int64_t now) {
    m->gathering = false;
    m->lacks_node = true;
    emit(m, (struct effect){EFFECT_GIVE_UP, member, .code = (int)shortage});
    supervisor_handle(&m->supervisor, (struct event){.kind = EVENT_GAVE_UP, .code = EXIT_FAILURE},
                      now);
}

static void drop(struct membership *m, int member, int failures, int64_t now) {
    bool dispensable = gathering_can_do_without(m, member);
    if (dispensable && member == 0) {
        resign(m, failures);
    } else if (dispensable) {
        gathering_expel(m, member, failures);
    } else if (m->can_requeue) {
        give_up(m, SHORT_OF_SOUND_NODES, member, now);
    } else if (!m->states[member].tolerated) {
        m->states[member].tolerated = true;
        emit(m, (struct effect){EFFECT_TOLERATE, member, .code = failures});
    }
}

static void send_bad_nodes_away(struct membership *m, int64_t now) {
    for (int number = 1; number < m->roster.room; number++)
        if (m->roster.members[number].present && m->states[number].unwanted)
            gathering_expel(m, number, 0);
    if (m->states[0].unwanted)
        resign(m, 1);
    for (int number = m->roster.room - 1; number >= 0 && m->gathering; number--) {
        int failures = m->roster.members[number].present ? membership_grievance(m, number, now) : 0;
        if (failures > 0)
            drop(m, number, failures, now);
    }
}

static void start(struct membership *m, int64_t now) {
    struct roster *roster = &m->roster;
    roster_arrange(roster, gathering_places(m, m->workers), m->workers);
    for (int number = 0; number < roster->room; number++) {
        struct member_state *state = &m->states[number];
        state->swept = state->diagnosed = false;
        if (roster->members[number].taking_part) {
            state->is_spare = false;
            /* A successor's legacy may be a heartbeat old, and so miss an attempt. */
            if (m->has_started && roster->members[number].is.next_attempt > m->attempt)
                m->attempt = roster->members[number].is.next_attempt;
        } else if (roster->members[number].present) {
            state->newcomer = true;
            gathering_make_spare(m, number);
        }
    }
    for (int place = 0; m->attempt == 0 && place < roster->count; place++)
        m->states[roster->order[place]].newcomer = false;
    m->gathering = false;
    m->has_started = true;
    m->expected = m->cut_off = m->cut_off_successors = 0;
    m->unswept = m->undiagnosed = roster->count;
    supervisor_handle(&m->supervisor,
                      (struct event){EVENT_GATHERED, roster->members[0].workers, roster->world, 0},
                      now);
}

/* The first start waits a little for the rest, since not every program can take them in later. So
 * does a successor, since they may still be writing the step that they have rescued. */
static bool awaits_more(const struct membership *m, int64_t now) {
    int64_t quiet_ns = now - m->last_join_ns;
    return m->has_started ? m->roster.present < m->expected && quiet_ns < m->policy.peer_timeout_ns
                          : quiet_ns < m->policy.last_call_ns;
}

/* Where nobody new can come, only an elastic job waits for those that were cut off, and not for
 * long, since every other machine idles meanwhile. Those whom a successor expects may need one
 * grace each to offer, to rescue and to leave. */
static bool is_hopeless(const struct membership *m, int64_t now) {
    int64_t waited_ns = now - m->gathering_since_ns, timeout_ns = m->policy.peer_timeout_ns;
    bool may_return =
        m->policy.least < m->policy.most && m->cut_off > 0 && waited_ns < 2 * timeout_ns;
    bool may_follow = m->expected >= membership_least(m) &&
                      waited_ns < timeout_ns + 3 * m->policy.supervision.grace_ns;
    return m->has_started && m->policy.is_closed && !may_return && !may_follow;
}

void gathering_review(struct membership *m, int64_t now) {
    if (m->gathering && m->supervisor.phase == GATHERING && m->has_started)
        send_bad_nodes_away(m, now);
    if (!m->gathering || m->supervisor.phase != GATHERING)
        return;
    int present = m->roster.present, least = membership_least(m);
    int64_t waited_ns = now - m->gathering_since_ns;
    bool overdue = waited_ns >= m->policy.join_timeout_ns;
    if (present >= gathering_places(m, m->workers) ||
        (present >= least && (overdue || !awaits_more(m, now))))
        start(m, now);
    else if (present < least && m->cut_off_successors >= least)
        resign(m, 0); /* It is more likely this machine that is cut off than all of those. */
    else if (overdue || is_hopeless(m, now))
        give_up(m, overdue ? SHORT_AT_TIMEOUT : SHORT_FOR_GOOD, -1, now);
    else if (reminder_is_due(waited_ns, &m->next_reminder_ns))
        emit(m, (struct effect){.kind = EFFECT_WAITING});
}

void gathering_begin(struct membership *m, int64_t now) {
    m->gathering = true;
    m->gathering_since_ns = m->last_join_ns = now;
    m->next_reminder_ns = 0;
    gathering_review(m, now);
}
