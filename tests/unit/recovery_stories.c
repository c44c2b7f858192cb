/* Single histories through recovery in place, of three workers that have all consented to it. */
#include <criterion/criterion.h>
#include <signal.h>

#include "launcher/policy/recovery.h"
#include "runtime/protocol/board.h"
#include "tests/unit/supervised.h"

enum { KILLED = 128 + SIGKILL, CRASHED = 128 + SIGSEGV, STEP = 7 };

static void begin(void) {
    supervisor_begin(&supervisor,
                     (struct supervisor_policy){
                         .workers = 3, .grace_ns = GRACE_NS, .max_restarts = RESTARTS_AUTO},
                     now);
    for (int rank = 0; rank < 3; rank++) {
        tell(EVENT_JOINED, rank, 0, 0);
        tell(EVENT_RECOVERABLE, rank, true, 0);
    }
}

static void die(int rank, int status, uint64_t step) {
    tell(EVENT_LEFT, rank, STAGE_TRAINING, step);
    tell(EVENT_EXITED, rank, status, 0);
}

static void get_ready(int rank) {
    tell(EVENT_JOINED, rank, 0, 0);
    tell(EVENT_READY, rank, 0, 0);
}

static void all_await(void) {
    uint32_t group = supervisor.recovery.group;
    for (int rank = 0; rank < 3; rank++)
        if (supervisor.ranks[rank].history.is_member)
            tell(EVENT_AWAITS, rank, 0, group);
}

static void come_back(int rank, uint64_t step) {
    get_ready(rank);
    all_await();
    tell(EVENT_REJOINED, rank, 0, step);
    cr_assert(asked(ACTION_REPORT_RETURN, rank, 0));
    tell(EVENT_RECOVERABLE, rank, true, 0);
}

static void end_attempt(int status) {
    for (int rank = 0; rank < 3; rank++) {
        if (supervisor.ranks[rank].link == LINKED)
            tell(EVENT_LEFT, rank, status ? STAGE_TRAINING : STAGE_ENDED, STEP);
        if (supervisor.ranks[rank].alive)
            tell(EVENT_EXITED, rank, supervisor.ranks[rank].killed ? KILLED : status, 0);
    }
    tell(EVENT_SWEPT, 0, 0, 0);
}

static void expect_fallback(enum obstacle obstacle, int culprit) {
    cr_assert_geq(supervisor.rescue, AWAITING_OFFERS);
    cr_assert_eq(supervisor.recovery.obstacle, obstacle, "it is %d", supervisor.recovery.obstacle);
    cr_assert_eq(supervisor.cause.rank, culprit);
}

TestSuite(recovery_story, .init = begin, .fini = end);

Test(recovery_story, the_group_changes_at_the_closed_link_and_the_replacement_starts_at_the_exit) {
    tell(EVENT_LEFT, 1, STAGE_TRAINING, STEP);
    cr_assert(asked(ACTION_GROUP, -1, 0) && supervisor.actions.size == sizeof(struct action));
    cr_assert(supervisor.recovery.group == 1 && !supervisor.ranks[1].history.is_member);
    tell(EVENT_EXITED, 1, 7, 0);
    cr_assert(asked(ACTION_REPORT_LOSS, 1, 0) && asked(ACTION_REPLACE, 1, 0));
    cr_assert_eq(supervisor.ranks[1].history.loss.status, 7);
    come_back(1, STEP + 3);
    cr_assert(supervisor.recovery.group == 2 && supervisor.restarts.used == 1);
    end_attempt(0);
    cr_assert(asked(ACTION_VERDICT, -1, 0));
}

Test(recovery_story, the_group_waits_for_the_trainer_behind_a_dead_wrapper) {
    tell(EVENT_EXITED, 1, KILLED, 0);
    cr_assert(asked(ACTION_SIGNAL, 1, SIGKILL) && supervisor.recovery.group == 0);
    tell(EVENT_LEFT, 1, STAGE_TRAINING, STEP);
    cr_assert(asked(ACTION_GROUP, -1, 0) && asked(ACTION_REPLACE, 1, 0));
    cr_assert_not(supervisor.ranks[1].history.loss_was_killed);
}

Test(recovery_story, a_worker_that_has_closed_its_link_has_the_grace_to_exit) {
    tell(EVENT_LEFT, 1, STAGE_TRAINING, STEP);
    now = supervisor_next_timer(&supervisor);
    tell(EVENT_TIMER, 0, 0, 0);
    cr_assert(now == GRACE_NS && asked(ACTION_SIGNAL, 1, SIGKILL));
    cr_assert(supervisor_is_calm(&supervisor) && supervisor_next_timer(&supervisor) == NEVER);
}

Test(recovery_story, the_group_grows_only_when_all_members_await_the_newest) {
    die(1, KILLED, STEP);
    tell(EVENT_AWAITS, 0, 0, 1);
    tell(EVENT_AWAITS, 2, 0, 0);
    get_ready(1);
    cr_assert(supervisor.recovery.group == 1 && recovery_has_ready_rank(&supervisor));
    tell(EVENT_AWAITS, 2, 0, 1);
    cr_assert(supervisor.recovery.group == 2 && !recovery_has_ready_rank(&supervisor));
}

Test(recovery_story, only_the_loss_of_a_ready_replacement_makes_a_new_group) {
    die(1, KILLED, STEP);
    tell(EVENT_EXITED, 1, 0, 0);
    cr_assert(asked(ACTION_REPLACE, 1, 0) && supervisor.recovery.group == 1);
    get_ready(1);
    tell(EVENT_LEFT, 1, STAGE_OPENED, 0);
    cr_assert(supervisor.recovery.group == 2 && !recovery_has_ready_rank(&supervisor));
}

Test(recovery_story, three_replacements_that_finish_no_step_end_the_attempt) {
    die(1, KILLED, STEP);
    for (int i = 0; i < 3; i++) {
        cr_assert(supervisor_is_calm(&supervisor));
        come_back(1, STEP);
        die(1, CRASHED, STEP);
    }
    expect_fallback(OBSTACLE_REPLACEMENTS_FAIL, 1);
}

Test(recovery_story, replacements_that_get_somewhere_go_on_for_ever) {
    for (uint64_t step = 1; step < 50; step++) {
        die(1, KILLED, step);
        come_back(1, step);
    }
    cr_assert(supervisor_is_calm(&supervisor) && supervisor.restarts.used == 49);
}

Test(recovery_story, an_exception_on_all_ranks_costs_one_restart_and_blames_the_first) {
    for (int rank = 2; rank >= 0; rank--)
        tell(EVENT_LEFT, rank, STAGE_TRAINING, STEP);
    expect_fallback(OBSTACLE_NO_SURVIVOR, 2);
    end_attempt(1);
    cr_assert(supervisor.decision.outcome == RESTART_GRANTED && supervisor.restarts.used == 1);
}

Test(recovery_story, each_replacement_needs_room_in_the_budget) {
    supervisor.restarts.budget = 1;
    die(1, KILLED, STEP);
    come_back(1, STEP);
    die(2, KILLED, STEP + 1);
    expect_fallback(OBSTACLE_BUDGET, 2);
    end_attempt(1);
    cr_assert(asked(ACTION_VERDICT, -1, KILLED));
}

Test(recovery_story, the_lost_worker_must_have_consented) {
    supervisor.ranks[1].consent = CONSENT_UNSAID;
    die(1, KILLED, STEP);
    expect_fallback(OBSTACLE_TOO_EARLY, 1);
}

Test(recovery_story, the_consent_of_the_others_may_still_be_on_its_way) {
    supervisor.ranks[0].consent = supervisor.ranks[2].consent = CONSENT_UNSAID;
    die(1, KILLED, STEP);
    cr_assert(asked(ACTION_REPLACE, 1, 0));
}

Test(recovery_story, consent_can_be_taken_back) {
    tell(EVENT_RECOVERABLE, 0, false, 0);
    die(1, KILLED, STEP);
    expect_fallback(OBSTACLE_REFUSED, 1);
}

static void two_die_in_one_batch(int first_status) {
    tell(EVENT_IN_BATCH, 1, 4, STEP);
    die(1, first_status, STEP);
    cr_assert(supervisor.recovery.lost_in_batch);
    tell(EVENT_IN_BATCH, 2, 4, STEP);
    die(2, CRASHED, STEP);
    expect_fallback(OBSTACLE_SAME_BATCH, 2);
    end_attempt(1);
}

Test(recovery_story, a_fault_that_follows_a_micro_batch_ends_the_job) {
    two_die_in_one_batch(CRASHED);
    cr_assert(asked(ACTION_VERDICT, -1, CRASHED));
}

Test(recovery_story, a_sigkill_is_not_held_against_the_micro_batch) {
    two_die_in_one_batch(KILLED);
    cr_assert_eq(supervisor.decision.outcome, RESTART_GRANTED);
}

Test(recovery_story, a_hung_worker_is_replaced_after_the_diagnosis_even_if_that_kills_it) {
    tell(EVENT_HUNG, 1, 0, 0);
    die(1, 128 + SIGABRT, STEP);
    cr_assert_eq(supervisor.recovery.group, 0);
    tell(EVENT_DIAGNOSED, 0, 0, 0);
    cr_assert(asked(ACTION_CARRY_ON, -1, 0) && asked(ACTION_REPLACE, 1, 0));
    cr_assert(supervisor_is_calm(&supervisor) && supervisor.cause.kind == CAUSE_NONE);
    cr_assert_eq(supervisor.ranks[1].history.loss.kind, CAUSE_HUNG);
}

Test(recovery_story, a_resize_during_the_diagnosis_is_not_forgotten) {
    tell(EVENT_HUNG, 1, 0, 0);
    tell(EVENT_REGROUP, 0, 0, 0);
    tell(EVENT_DIAGNOSED, 0, 0, 0);
    expect_fallback(OBSTACLE_ENDING, 1);
}

Test(recovery_story, a_worker_that_gives_up_is_not_the_cause) {
    die(1, CRASHED, STEP);
    tell(EVENT_CANNOT_RECOVER, 0, 0, 0);
    cr_assert(asked(ACTION_SIGNAL, 1, SIGKILL) && supervisor.recovery.cause_is_reported);
    expect_fallback(OBSTACLE_GAVE_UP, 1);
    end_attempt(1);
    cr_assert(supervisor.cause.status == CRASHED && supervisor.restarts.used == 1);
}

static void interrupt_with(enum event_kind kind, int code) {
    die(1, KILLED, STEP);
    tell(kind, 0, code, 0);
    cr_assert(asked(ACTION_ABORT, -1, 0) && asked(ACTION_SIGNAL, 1, SIGKILL));
    end_attempt(1);
}

Test(recovery_story, a_stop_does_not_wait_for_the_absent) {
    interrupt_with(EVENT_SIGNAL, SIGTERM);
    cr_assert(asked(ACTION_VERDICT, -1, 128 + SIGTERM) && supervisor.cause.kind == CAUSE_NONE);
}

Test(recovery_story, nor_does_slurms_warning) {
    interrupt_with(EVENT_WARNING, 0);
    cr_assert(asked(ACTION_VERDICT, -1, EXIT_PREEMPTED));
}

Test(recovery_story, nor_does_a_resize) {
    interrupt_with(EVENT_REGROUP, 0);
    cr_assert(asked(ACTION_START, -1, 0) && supervisor.restarts.used == 1);
}

Test(recovery_story, a_job_that_finishes_without_its_replacement_has_succeeded) {
    die(1, KILLED, STEP);
    tell(EVENT_LEFT, 0, STAGE_ENDED, STEP);
    tell(EVENT_LEFT, 2, STAGE_ENDED, STEP);
    cr_assert(asked(ACTION_SIGNAL, 1, SIGKILL));
    end_attempt(0);
    cr_assert(asked(ACTION_VERDICT, -1, 0));
}

Test(recovery_story, a_worker_that_gives_its_step_up_is_not_replaced) {
    tell(EVENT_OFFER, 1, true, STEP);
    expect_fallback(OBSTACLE_STEP_GIVEN_UP, 1);
}
