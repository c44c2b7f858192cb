/* Single histories through the coordinator's policy, with the exact effects that are due. */
#include <criterion/criterion.h>
#include <signal.h>

#include "launcher/policy/membership.h"
#include "runtime/protocol/board.h"
#include "runtime/protocol/protocol.h"

#define TIMEOUT_NS (8 * NS_PER_S)
#define GRACE_NS (10 * NS_PER_S)
#define TICK_NS (200 * NS_PER_MS)
#define HOUR_NS (3600 * NS_PER_S)

static struct membership m;
static struct buffer effects;
static int64_t now;
static uint64_t step, last_id;

static void take_effects(void) {
    for (struct effect effect; membership_next(&m, &effect, now);)
        buffer_append(&effects, &effect, sizeof effect);
}

static int count_effects(enum effect_kind kind, int member, int code) {
    const struct effect *all = (const struct effect *)effects.data;
    int count = 0;
    for (size_t i = 0; i < effects.size / sizeof *all; i++)
        count += all[i].kind == kind && all[i].member == member && all[i].code == code;
    return count;
}

static int count_actions(enum action_kind kind, int code) {
    const struct effect *all = (const struct effect *)effects.data;
    int count = 0;
    for (size_t i = 0; i < effects.size / sizeof *all; i++)
        count += all[i].kind == EFFECT_ACTION && all[i].action.kind == kind &&
                 all[i].action.code == code;
    return count;
}

static struct applicant stranger(void) {
    return (struct applicant){.id = ++last_id,
                              .node_rank = ANY_NODE_RANK,
                              .workers = 1,
                              .most_workers = 4,
                              .leads_machine = true};
}

static struct applicant veteran(void) {
    struct applicant applicant = stranger();
    applicant.is_proven = true;
    return applicant;
}

static int join(struct applicant applicant) {
    int member = membership_join(&m, &applicant, now);
    take_effects();
    return member;
}

static struct membership_policy nodes(int least, int most) {
    return (struct membership_policy){
        .supervision = {.grace_ns = GRACE_NS, .max_restarts = RESTARTS_AUTO},
        .least = least,
        .most = most,
        .places = most,
        .max_failures = 3,
        .peer_timeout_ns = TIMEOUT_NS,
        .last_call_ns = TICK_NS,
        .join_timeout_ns = HOUR_NS};
}

static void succeed(struct membership_policy policy, struct applicant self,
                    const struct legacy *legacy) {
    membership_begin(&m, policy, &self, legacy, now);
    take_effects();
}

static void tick(void) {
    now += TICK_NS;
    membership_tick(&m, now);
    take_effects();
}

/* Until the first attempt has started, with members 0 to count - 1. */
static void begin(struct membership_policy policy, int count) {
    succeed(policy, stranger(), NULL);
    for (int member = 1; member < count; member++)
        join(stranger());
    tick();
    cr_assert_eq(m.roster.count, count);
}

/* Of a coordinator that was lost in the third attempt, after one restart. */
static struct legacy legacy_of(int launchers) {
    return (struct legacy){.attempt = 2,
                           .running = true,
                           .restarts = {RESTARTS_AUTO, .used = 1, true, .best_step = 10},
                           .launchers = launchers};
}

static void report(int rank, enum event_kind kind, int code) {
    int member = m.roster.holders[rank];
    if (m.roster.members[member].present)
        cr_assert(
            membership_report(&m, member, m.attempt, (struct event){kind, rank, code, step}, now));
    take_effects();
}

static void report_all(enum event_kind kind, int code) {
    for (int rank = 0, attempt = m.attempt; m.attempt == attempt && rank < m.roster.world; rank++)
        report(rank, kind, code);
}

/* Every worker leaves, and the next attempt starts if it can. */
static void end_attempt(enum stage stage, int status) {
    report_all(EVENT_LEFT, (int)stage);
    report_all(EVENT_EXITED, status);
    report_all(EVENT_SWEPT, 0);
    if (m.supervisor.phase == BACKING_OFF) {
        now = supervisor_next_timer(&m.supervisor);
        membership_handle(&m, (struct event){.kind = EVENT_TIMER}, now);
        take_effects();
    }
}

static void train(void) {
    report_all(EVENT_JOINED, 0);
    step += 3;
}

static void crash(int rank, int times) {
    while (times-- > 0) {
        train();
        report(rank, EVENT_EXITED, 139);
        end_attempt(STAGE_TRAINING, 1);
    }
}

static void pause_workers(void) {
    train();
    report_all(EVENT_STOPPING, LINK_PAUSED);
    end_attempt(STAGE_ENDED, EXIT_PREEMPTED);
}

static void fail_at_start(int rank) {
    step = 0;
    report_all(EVENT_JOINED, 0);
    report(rank, EVENT_FAILED, 2);
    end_attempt(STAGE_OPENED, 1);
}

static void lose(int member) {
    membership_lose(&m, member, LOST_CLOSED, now);
    take_effects();
}

static void end(void) {
    membership_free(&m);
    buffer_free(&effects);
}

TestSuite(membership_story, .fini = end);

Test(membership_story, the_supervisors_table_is_complete) {
    cr_assert(supervisor_table_is_complete());
}

Test(membership_story, a_bad_node_is_dropped_at_its_third_failure_while_enough_remain) {
    begin(nodes(2, 3), 3);
    crash(2, 2);
    cr_assert_eq(m.roster.count, 3);
    struct applicant bad = m.roster.members[2].is;
    crash(2, 1);
    tick();
    cr_assert_eq(count_effects(EFFECT_EXPEL, 2, 3), 1);
    cr_assert(m.attempt == 3 && m.roster.count == 2 && m.supervisor.restarts.used == 3);
    cr_assert_eq(count_effects(EFFECT_EXPEL, join(bad), 3), 2);
    cr_assert_eq(count_actions(ACTION_PAUSE, 0), 0);
}

Test(membership_story, a_bad_node_that_is_needed_is_tolerated_and_named_once) {
    begin(nodes(3, 3), 3);
    crash(1, 5);
    cr_assert_eq(count_effects(EFFECT_TOLERATE, 1, 3), 1);
    cr_assert_eq(count_effects(EFFECT_TOLERATE, 1, 4), 0);
    cr_assert(m.attempt == 5 && m.roster.count == 3);
}

Test(membership_story, a_bad_node_that_is_needed_requeues_a_job_that_can) {
    begin(nodes(3, 3), 3);
    m.can_requeue = true;
    crash(1, 3);
    cr_assert_eq(count_effects(EFFECT_GIVE_UP, 1, SHORT_OF_SOUND_NODES), 1);
    cr_assert(count_actions(ACTION_VERDICT, 1) == 1 && m.lacks_node);
}

Test(membership_story, a_bad_coordinator_resigns_only_once_enough_can_succeed_it) {
    begin(nodes(2, 3), 3);
    m.states[1].can_succeed = true;
    crash(0, 3);
    cr_assert_eq(count_effects(EFFECT_TOLERATE, 0, 3), 1);
    m.states[2].can_succeed = true;
    crash(0, 1);
    cr_assert_eq(count_effects(EFFECT_RESIGN, 0, 4), 1);
    struct legacy legacy = membership_legacy(&m);
    cr_assert(legacy.attempt == 4 && !legacy.running && legacy.restarts.used == 4);
}

Test(membership_story, failures_an_hour_apart_do_not_add_up) {
    begin(nodes(2, 3), 3);
    for (int i = 0; i < 5; i++, now += HOUR_NS)
        crash(2, 1);
    cr_assert_eq(m.roster.present, 3);
    for (int i = 0; i < 3; i++, now += HOUR_NS - 1)
        crash(2, 1);
    cr_assert_eq(count_effects(EFFECT_EXPEL, 2, 3), 1);
}

Test(membership_story, a_broken_newcomer_costs_no_restart) {
    struct membership_policy policy = nodes(2, 3);
    policy.supervision.max_restarts = 0;
    begin(policy, 2);
    int newcomer = join(stranger());
    cr_assert(count_effects(EFFECT_JOINED, newcomer, 0) == 1 &&
              count_actions(ACTION_PAUSE, 0) == 1);
    pause_workers();
    cr_assert_eq(m.roster.count, 3);
    fail_at_start(0); /* The disagreement shows on a sound machine. */
    tick();
    cr_assert_eq(count_effects(EFFECT_EXPEL, newcomer, 0), 1);
    cr_assert(m.attempt == 2 && m.roster.count == 2 && m.supervisor.restarts.used == 0);
}

Test(membership_story, a_newcomer_that_cannot_start_does_not_make_another_failure_final) {
    begin(nodes(1, 3), 2);
    join(stranger());
    pause_workers();
    lose(1);
    report(2, EVENT_CANNOT_START, EXIT_NOT_FOUND);
    end_attempt(STAGE_OPENED, 1);
    cr_assert_eq(m.supervisor.decision.outcome, RESTART_GRANTED);
}

Test(membership_story, a_spare_waits_without_a_pause_and_takes_a_lost_nodes_place) {
    begin(nodes(2, 2), 2);
    int spare = join(stranger());
    crash(1, 1);
    cr_assert(count_effects(EFFECT_SPARE, spare, 0) == 1 && count_actions(ACTION_PAUSE, 0) == 0);
    cr_assert_eq(m.roster.holders[1], 1);
    lose(1);
    end_attempt(STAGE_TRAINING, 1);
    cr_assert(m.attempt == 2 && m.roster.holders[1] == spare);
}

Test(membership_story, a_pinned_job_neither_grows_nor_shrinks) {
    begin(nodes(1, 4), 2);
    train();
    membership_pin(&m);
    int spare = join(stranger());
    cr_assert(count_effects(EFFECT_SPARE, spare, 0) == 1 && count_actions(ACTION_PAUSE, 0) == 0);
    lose(spare);
    lose(1);
    end_attempt(STAGE_TRAINING, 1);
    tick();
    cr_assert_eq(m.supervisor.phase, GATHERING);
    cr_assert_eq(membership_legacy(&m).pinned, 2);
    join(stranger());
    cr_assert_eq(m.roster.count, 2);
}

Test(membership_story, a_resize_shares_the_workers_as_evenly_as_they_fit) {
    begin(nodes(2, 3), 3);
    m.roster.members[0].is.most_workers = 2;
    cr_assert_eq(membership_capacity(&m, 9), 10);
    membership_resize(&m, 9, now);
    pause_workers();
    const struct member *members = m.roster.members;
    cr_assert(members[0].workers == 2 && members[1].workers == 4 && members[2].workers == 3);
    cr_assert(members[2].first_rank == 6 && m.supervisor.restarts.used == 0);
    membership_resize(&m, 2, now);
    pause_workers();
    cr_assert(m.roster.world == 2 && count_effects(EFFECT_SPARE, 2, 0) == 1);
}

Test(membership_story, the_launchers_own_term_does_not_cancel_a_restart) {
    begin(nodes(2, 2), 2);
    train();
    report(0, EVENT_EXITED, 139);
    report(1, EVENT_STOPPING, SIGTERM);
    end_attempt(STAGE_TRAINING, 1);
    cr_assert_eq(count_actions(ACTION_START, 0), 2);
}

Test(membership_story, a_term_that_reaches_a_worker_of_a_calm_job_stops_it) {
    begin(nodes(2, 2), 2);
    train();
    report(1, EVENT_STOPPING, SIGTERM);
    end_attempt(STAGE_ENDED, 0);
    cr_assert_eq(count_actions(ACTION_VERDICT, 143), 1);
}

Test(membership_story, a_lost_node_ends_a_fixed_job_under_srun_at_once) {
    struct membership_policy policy = nodes(2, 2);
    policy.is_closed = true;
    begin(policy, 2);
    train();
    lose(1);
    end_attempt(STAGE_TRAINING, 1);
    cr_assert(count_effects(EFFECT_GIVE_UP, -1, SHORT_FOR_GOOD) == 1 && m.lacks_node);
}

Test(membership_story, a_coordinator_that_hears_nobody_resigns) {
    begin(nodes(2, 3), 3);
    m.states[1].can_succeed = m.states[2].can_succeed = true;
    train();
    while (m.roster.present > 1)
        tick();
    cr_assert_eq(now, TIMEOUT_NS);
    end_attempt(STAGE_TRAINING, 1);
    cr_assert(count_effects(EFFECT_RESIGN, 0, 0) == 1 && membership_legacy(&m).launchers == 3);
}

Test(membership_story, a_successor_charges_one_restart_and_skips_numbers_that_were_used) {
    struct legacy legacy = legacy_of(3);
    succeed(nodes(2, 3), veteran(), &legacy);
    struct applicant other = veteran();
    other.next_attempt = 5;
    join(other);
    tick();
    cr_assert(m.roster.count == 2 && m.attempt == 5 && m.supervisor.restarts.used == 2);
}

Test(membership_story, a_successor_under_srun_waits_for_those_that_may_be_winding_down) {
    struct membership_policy policy = nodes(2, 3);
    struct legacy legacy = legacy_of(1); /* It was written before the others came. */
    policy.is_closed = true;
    succeed(policy, veteran(), &legacy);
    while (m.supervisor.phase == GATHERING)
        tick();
    cr_assert_eq(now, TIMEOUT_NS + 3 * GRACE_NS);
    cr_assert_eq(count_effects(EFFECT_GIVE_UP, -1, SHORT_FOR_GOOD), 1);
}

Test(membership_story, a_broken_spare_that_reaches_a_successor_first_is_sent_away) {
    struct legacy legacy = legacy_of(4);
    succeed(nodes(1, 2), veteran(), &legacy);
    int spare = join(stranger());
    fail_at_start(1);
    cr_assert(count_effects(EFFECT_EXPEL, spare, 0) == 1 && m.supervisor.phase != DECIDED);
}

Test(membership_story, a_broken_spare_that_wins_the_lease_resigns) {
    struct legacy legacy = legacy_of(2);
    succeed(nodes(1, 2), stranger(), &legacy);
    tick();
    fail_at_start(0);
    cr_assert(count_effects(EFFECT_RESIGN, 0, 1) == 1 && m.supervisor.phase != DECIDED);
}

Test(membership_story, a_successor_that_has_never_trained_is_blamed_before_another_newcomer) {
    struct legacy legacy = legacy_of(4);
    succeed(nodes(2, 2), stranger(), &legacy);
    int other = join(stranger());
    report(1, EVENT_FAILED, 1);
    end_attempt(STAGE_OPENED, 1);
    cr_assert(count_effects(EFFECT_RESIGN, 0, 1) == 1 && !count_effects(EFFECT_EXPEL, other, 0));
}

Test(membership_story,
     only_a_job_that_was_requeued_asks_for_a_node_in_place_of_one_that_cannot_start) {
    for (int was_requeued = 0; was_requeued <= 1; was_requeued++) {
        struct membership_policy policy = nodes(2, 2);
        policy.is_closed = policy.supervision.resumes = true;
        policy.was_requeued = was_requeued;
        membership_free(&m);
        begin(policy, 2);
        m.can_requeue = true;
        report(1, EVENT_EXITED, 1);
        end_attempt(STAGE_OPENED, 1);
        cr_assert(m.supervisor.phase == DECIDED && m.lacks_node == was_requeued);
    }
}

static void replace_in_place(int rank) {
    step++;
    report(rank, EVENT_LEFT, STAGE_TRAINING);
    report(rank, EVENT_EXITED, 1);
    report(rank, EVENT_JOINED, 0);
    report(rank, EVENT_READY, 0);
    uint64_t finished = step;
    step = m.supervisor.recovery.group;
    report_all(EVENT_AWAITS, 0);
    step = finished;
    report(rank, EVENT_REJOINED, 0);
    report(rank, EVENT_RECOVERABLE, true);
}

Test(membership_story, the_failure_that_drops_a_machine_is_not_recovered_from_in_place) {
    begin(nodes(2, 3), 3);
    report_all(EVENT_JOINED, 0);
    report_all(EVENT_RECOVERABLE, true);
    replace_in_place(2);
    replace_in_place(2);
    cr_assert(supervisor_is_calm(&m.supervisor) && count_actions(ACTION_REPORT_RETURN, 0) == 2);
    report(2, EVENT_LEFT, STAGE_TRAINING);
    cr_assert_eq(m.supervisor.recovery.obstacle, OBSTACLE_BAD_MACHINE);
    end_attempt(STAGE_TRAINING, 1);
    cr_assert_eq(count_effects(EFFECT_EXPEL, 2, 3), 1);
}

Test(membership_story, each_hang_of_an_attempt_waits_for_every_machines_diagnosis) {
    begin(nodes(3, 3), 3);
    report_all(EVENT_JOINED, 0);
    report_all(EVENT_RECOVERABLE, true);
    for (int hang = 0; hang < 2; hang++) {
        membership_handle(&m, (struct event){.kind = EVENT_HUNG, .rank = 1 + hang}, now);
        take_effects();
        report(0, EVENT_DIAGNOSED, 0);
        cr_assert_eq(count_actions(ACTION_CARRY_ON, 0), hang);
        report_all(EVENT_DIAGNOSED, 0);
        cr_assert_eq(count_actions(ACTION_CARRY_ON, 0), hang + 1);
    }
}
