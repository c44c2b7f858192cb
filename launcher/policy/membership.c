#include "launcher/policy/membership.h"

#include "launcher/policy/gathering.h"
#include "launcher/policy/recovery.h"

#define SUSPECT_AFTER_NS (5 * NS_PER_S)

/* Who may report an event, and for what it holds. */
enum scope {
    OF_NOBODY,  /* it arises in the coordinator */
    OF_JOB,     /* from any member, at any time */
    OF_RANK,    /* from the rank's holder, during its attempt */
    OF_MACHINE, /* it holds for the attempt once it does for every member that takes part */
};

static const enum scope scopes[EVENT_KINDS] = {
    [EVENT_SIGNAL] = OF_JOB,          [EVENT_RELAYED_SIGNAL] = OF_JOB,
    [EVENT_WARNING] = OF_JOB,         [EVENT_CANNOT_START] = OF_RANK,
    [EVENT_EXITED] = OF_RANK,         [EVENT_EXITED_FOR_PEER] = OF_RANK,
    [EVENT_JOINED] = OF_RANK,         [EVENT_STATELESS] = OF_RANK,
    [EVENT_LEFT] = OF_RANK,           [EVENT_FAILED] = OF_RANK,
    [EVENT_FAULTED] = OF_RANK,        [EVENT_STOPPING] = OF_RANK,
    [EVENT_OFFER] = OF_RANK,          [EVENT_RESCUED] = OF_RANK,
    [EVENT_SAVING] = OF_RANK,         [EVENT_ABANDONED] = OF_RANK,
    [EVENT_KEEPER_LOST] = OF_RANK,    [EVENT_DIAGNOSED] = OF_MACHINE,
    [EVENT_SWEPT] = OF_MACHINE,       [EVENT_RECOVERABLE] = OF_RANK,
    [EVENT_IN_BATCH] = OF_RANK,       [EVENT_READY] = OF_RANK,
    [EVENT_AWAITS] = OF_RANK,         [EVENT_REJOINED] = OF_RANK,
    [EVENT_CANNOT_RECOVER] = OF_RANK, [EVENT_DIGEST] = OF_RANK,
    [EVENT_TAINTED] = OF_RANK};

static bool is_running(const struct membership *m) {
    return m->supervisor.phase == SUPERVISING || m->supervisor.phase == SWEEPING;
}

static bool is_over(const struct membership *m) {
    return m->has_resigned || m->supervisor.phase == DECIDED;
}

/* A machine can only be dropped between attempts, so its last failure has to end one. */
static void weigh_machine(struct membership *m, int rank, int64_t now) {
    int member = m->roster.holders[rank];
    m->supervisor.ranks[rank].history.is_last_straw =
        m->policy.max_failures > 0 &&
        blame_count(&m->blame, m->roster.members[member].is.id, now) + 1 >=
            m->policy.max_failures &&
        (gathering_can_do_without(m, member) || m->can_requeue);
}

void membership_handle(struct membership *m, struct event event, int64_t now) {
    bool may_be_loss = event.kind == EVENT_EXITED || event.kind == EVENT_EXITED_FOR_PEER ||
                       event.kind == EVENT_LEFT || event.kind == EVENT_ABANDONED ||
                       event.kind == EVENT_HUNG;
    if (may_be_loss && m->policy.most > 1 && m->supervisor.phase == SUPERVISING)
        weigh_machine(m, event.rank, now);
    if (!m->has_resigned)
        supervisor_handle(&m->supervisor, event, now);
}

/* A job that is not restarted by default still deserves other machines, as Slurm would give it. */
static bool ends_for_lost_node(const struct supervisor *s) {
    return s->restarts.budget == RESTARTS_AUTO && s->decision.outcome == RESTART_NOT_WANTED &&
           !s->final;
}

static void inherit(struct membership *m, const struct legacy *legacy, int64_t now) {
    struct supervisor *s = &m->supervisor;
    m->has_started = true;
    m->states[0].newcomer = !m->roster.members[0].is.is_proven;
    m->attempt = legacy->attempt + legacy->running;
    /* The lease may be older than the last arrivals, so an elastic job hopes for enough in any
     * case. */
    m->expected = legacy->launchers - 1;
    if (m->expected < m->policy.least && m->policy.least < m->policy.most)
        m->expected = m->policy.least;
    m->workers = legacy->workers;
    m->pinned = legacy->pinned;
    s->restarts = legacy->restarts;
    if (legacy->stop_signal)
        membership_handle(m, (struct event){EVENT_RELAYED_SIGNAL, 0, legacy->stop_signal, 0}, now);
    if (legacy->warned)
        membership_handle(m, (struct event){.kind = EVENT_WARNING}, now);
    if (!legacy->running || is_over(m))
        return;
    s->decision = restarts_pardon(&s->restarts, legacy->highest_step, s->policy.resumes);
    m->lacks_node = ends_for_lost_node(s);
    if (s->decision.outcome != RESTART_GRANTED)
        membership_handle(m, (struct event){.kind = EVENT_GAVE_UP, .code = EXIT_FAILURE}, now);
}

void membership_begin(struct membership *m, struct membership_policy policy,
                      const struct applicant *self, const struct legacy *legacy, int64_t now) {
    *m = (struct membership){.policy = policy, .last_tick_ns = now};
    roster_init(&m->roster, policy.most);
    roster_join(&m->roster, self);
    m->states = allocate((size_t)m->roster.room, sizeof *m->states);
    policy.supervision.gathers = true;
    supervisor_begin(&m->supervisor, policy.supervision, now);
    if (legacy)
        inherit(m, legacy, now);
}

void membership_free(struct membership *m) {
    supervisor_free(&m->supervisor);
    roster_free(&m->roster);
    free(m->states);
    buffer_free(&m->effects.items);
}

struct legacy membership_legacy(const struct membership *m) {
    const struct supervisor *s = &m->supervisor;
    int launchers = m->roster.present + m->cut_off;
    return (struct legacy){.attempt = m->attempt,
                           .running = is_running(m),
                           .highest_step = s->highest_step,
                           .restarts = s->restarts,
                           .launchers = launchers > m->expected ? launchers : m->expected,
                           .workers = m->workers,
                           .pinned = m->pinned,
                           .stop_signal = s->stop_signal,
                           .warned = s->warned};
}

/* An attempt that outlives a hang may have another. */
static void await_diagnoses(struct membership *m) {
    m->undiagnosed = 0;
    for (int place = 0; place < m->roster.count; place++) {
        int member = m->roster.order[place];
        m->states[member].diagnosed = !m->roster.members[member].present;
        m->undiagnosed += m->roster.members[member].present;
    }
}

bool membership_next(struct membership *m, struct effect *effect, int64_t now) {
    struct buffer *actions = &m->supervisor.actions;
    if (m->owes_dismissal) {
        m->owes_dismissal = false;
        m->attempt++;
        roster_dismiss(&m->roster);
    }
    while (!fifo_pop(&m->effects, effect, sizeof *effect)) {
        if (m->actions_taken == actions->size / sizeof(struct action)) {
            buffer_truncate(actions, 0);
            m->actions_taken = 0;
            return false;
        }
        struct action action = ((const struct action *)actions->data)[m->actions_taken++];
        m->owes_dismissal = action.kind == ACTION_REPORT;
        if (action.kind == ACTION_DIAGNOSE)
            await_diagnoses(m);
        /* Not sooner, or a failure that ends the attempt after all would count twice. */
        bool has_failed = action.kind == ACTION_REPORT_RETURN ||
                          (action.kind == ACTION_REPORT_DISSENT && action.rank >= 0);
        if (has_failed && m->policy.most > 1)
            blame_add(&m->blame, m->roster.members[m->roster.holders[action.rank]].is.id, now);
        if (action.kind == ACTION_GATHER)
            gathering_begin(m, now);
        else
            emit(m, (struct effect){.kind = EFFECT_ACTION, .action = action});
    }
    return true;
}

/* The member that the failure is due to, or -1 if it is not one alone. */
static int find_culprit(const struct membership *m) {
    const struct supervisor *s = &m->supervisor;
    int culprit = s->cause.rank >= 0 ? m->roster.holders[s->cause.rank] : -1;
    for (int rank = 0; rank < m->roster.world; rank++)
        if (s->ranks[rank].hung && m->roster.holders[rank] != culprit)
            return -1;
    return culprit;
}

/* An error or a hang at the start shows on any rank, whichever machine is the odd one out. */
static bool blame_newcomers(struct membership *m, int culprit) {
    enum cause_kind kind = m->supervisor.cause.kind;
    /* The odd one out may as well be a coordinator that has never trained as any other. */
    if (kind == CAUSE_REPORTED && m->states[0].newcomer)
        culprit = 0;
    bool only_culprit = culprit >= 0 && m->states[culprit].newcomer, any = false;
    if (!only_culprit && kind != CAUSE_REPORTED && kind != CAUSE_HUNG)
        return false;
    for (int place = 0; place < m->roster.count; place++) {
        int member = m->roster.order[place];
        struct member_state *state = &m->states[member];
        /* A spare may have won the lease. Rather than end the job it makes way, even if those who
         * could take over have yet to arrive. */
        bool can_go = member != 0 || m->supervisor.lasting || gathering_can_do_without(m, 0);
        state->unwanted = state->newcomer && can_go && (!only_culprit || member == culprit);
        any |= state->unwanted;
    }
    return any;
}

/* A job that resumes has every reason to start, so if its first attempt does not, the machine at
 * fault is tried as a newcomer would be. A requeue for that is too dear while somebody watches. */
static bool doubts_first_machine(const struct membership *m, int culprit) {
    const struct supervisor *s = &m->supervisor;
    bool has_successor = false;
    for (int number = 1; number < m->roster.room; number++)
        has_successor |= m->roster.members[number].present && m->states[number].can_succeed;
    return m->attempt == 0 && s->policy.resumes && s->restarts.budget == RESTARTS_AUTO &&
           s->cause.kind != CAUSE_REPORTED && s->cause.kind != CAUSE_NODE_LOST &&
           (gathering_can_do_without(m, culprit) ||
            (m->can_requeue && m->policy.was_requeued && (culprit > 0 || has_successor)));
}

static enum pardon judge_attempt(struct membership *m, int64_t now) {
    const struct supervisor *s = &m->supervisor;
    bool got_going =
        attempt_got_going(s->restarts.uses_runtime, s->highest_step, now - s->started_ns);
    for (int place = 0; got_going && place < m->roster.count; place++)
        m->states[m->roster.order[place]].newcomer = false;
    if (s->cause.kind == CAUSE_NONE || s->final || m->policy.most == 1)
        return NO_PARDON;
    int culprit = find_culprit(m);
    if (blame_newcomers(m, culprit))
        return PARDON_NEWCOMER;
    if (culprit >= 0 && !got_going && doubts_first_machine(m, culprit)) {
        m->states[culprit].unwanted = true;
        return PARDON_NEWCOMER;
    }
    if (culprit < 0 || s->lasting || recovery_blames_batch(s))
        return NO_PARDON;
    blame_add(&m->blame, m->roster.members[culprit].is.id, now);
    return s->cause.kind == CAUSE_NODE_LOST || gathering_can_drop(m, culprit, now) ? PARDON_MACHINE
                                                                                   : NO_PARDON;
}

static void take_machine_event(struct membership *m, int member, enum event_kind kind,
                               int64_t now) {
    struct supervisor *s = &m->supervisor;
    bool *done = kind == EVENT_SWEPT ? &m->states[member].swept : &m->states[member].diagnosed;
    int *left = kind == EVENT_SWEPT ? &m->unswept : &m->undiagnosed;
    *left -= !*done;
    *done = true;
    if (*left > 0)
        return;
    bool ends = kind == EVENT_SWEPT && s->phase == SWEEPING;
    supervisor_handle(s, (struct event){kind, 0, ends ? (int)judge_attempt(m, now) : 0, 0}, now);
    m->lacks_node = ends && s->cause.kind == CAUSE_NODE_LOST && ends_for_lost_node(s);
}

bool membership_is_current(const struct membership *m, int member, int attempt) {
    return attempt == m->attempt && m->roster.members[member].taking_part && is_running(m);
}

bool membership_report(struct membership *m, int member, int attempt, struct event event,
                       int64_t now) {
    enum scope scope = (unsigned)event.kind < EVENT_KINDS ? scopes[event.kind] : OF_NOBODY;
    if (scope == OF_NOBODY)
        return false;
    if (scope != OF_JOB && !membership_is_current(m, member, attempt))
        return true;
    if (scope == OF_RANK && !member_holds(&m->roster.members[member], event.rank))
        return false;
    if (scope == OF_MACHINE)
        take_machine_event(m, member, event.kind, now);
    else
        membership_handle(m, event, now);
    return true;
}

int membership_join(struct membership *m, const struct applicant *applicant, int64_t now) {
    int member = roster_join(&m->roster, applicant);
    if (member < 0)
        return member;
    m->states[member] =
        (struct member_state){.heard_ns = now, .newcomer = m->has_started && !applicant->is_proven};
    m->last_join_ns = now;
    m->roster.members[member].veteran = m->expected > 0 && applicant->is_proven;
    int places = gathering_places(m, m->workers), failures = membership_grievance(m, member, now);
    if (!is_running(m)) {
        if (m->roster.present >= places || m->has_started)
            gathering_review(m, now);
    } else if (failures > 0 && m->roster.present > membership_least(m)) {
        gathering_expel(m, member, failures);
    } else if (m->roster.present > places) {
        gathering_make_spare(m, member);
    } else {
        emit(m, (struct effect){.kind = EFFECT_JOINED, .member = member});
        membership_handle(m, (struct event){.kind = EVENT_REGROUP}, now);
    }
    return member;
}

void membership_lose(struct membership *m, int number, enum loss how, int64_t now) {
    const struct member *member = &m->roster.members[number];
    roster_leave(&m->roster, number);
    m->cut_off += how == LOST_SILENT;
    m->cut_off_successors += how == LOST_SILENT && m->states[number].can_succeed;
    emit(m, (struct effect){EFFECT_LOST, number, (int)how, .ns = now - m->states[number].heard_ns});
    if (!membership_is_current(m, number, m->attempt))
        return;
    membership_handle(m, (struct event){EVENT_NODE_LOST, member->first_rank, member->workers, 0},
                      now);
    take_machine_event(m, number, EVENT_DIAGNOSED, now);
    take_machine_event(m, number, EVENT_SWEPT, now);
}

void membership_hear(struct membership *m, int member, int64_t now) {
    m->states[member].heard_ns = now;
}

static void check_silence(struct membership *m, int member, int64_t now) {
    struct member_state *state = &m->states[member];
    int64_t silence = now - state->heard_ns;
    bool impatient = m->supervisor.forced && m->supervisor.stop_signal;
    if (silence >= m->policy.peer_timeout_ns || (impatient && silence >= IMPATIENT_NS))
        membership_lose(m, member, LOST_SILENT, now);
    else if (silence >= SUSPECT_AFTER_NS && !state->suspected)
        emit(m, (struct effect){EFFECT_SUSPECT, member, .ns = silence});
    state->suspected = silence >= SUSPECT_AFTER_NS;
}

void membership_tick(struct membership *m, int64_t now) {
    if (m->policy.most == 1)
        return;
    if (now >= m->next_ping_ns) {
        m->next_ping_ns = now + heartbeat_ns(m->policy.peer_timeout_ns);
        emit(m, (struct effect){.kind = EFFECT_PING});
    }
    bool fair = !has_overslept(&m->last_tick_ns, m->policy.peer_timeout_ns, now);
    for (int number = 1; fair && !is_over(m) && number < m->roster.room; number++)
        if (m->roster.members[number].present)
            check_silence(m, number, now);
    gathering_review(m, now);
}

void membership_resize(struct membership *m, int workers, int64_t now) {
    m->workers = workers;
    membership_handle(m, (struct event){.kind = EVENT_REGROUP}, now);
}

void membership_pin(struct membership *m) {
    m->pinned = m->roster.count;
}

int membership_capacity(const struct membership *m, int workers) {
    return roster_capacity(&m->roster, gathering_places(m, workers));
}
