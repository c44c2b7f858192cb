/* Single histories through a follower, with the exact outputs and times that are due. */
#include <criterion/criterion.h>
#include <signal.h>

#include "launcher/policy/follower.h"
#include "runtime/protocol/board.h"

#define TIMEOUT_NS (8 * NS_PER_S)
#define TICK_NS (200 * NS_PER_MS)
#define TURN_NS (400 * NS_PER_MS)
enum { JOB = 7, INSTANCE = 99 };

static struct follower follower;
static struct lease lease; /* as it is in the folder */
static int64_t now;
static int counts[OUTPUT_EXIT + 1];
static struct output last[OUTPUT_EXIT + 1];

static void tell(struct input input) {
    follower_handle(&follower, input, now);
    for (struct output output; follower_next(&follower, &output);) {
        counts[output.kind]++;
        last[output.kind] = output;
    }
}

static void tell_kind(enum input_kind kind) {
    tell((struct input){.kind = kind, .lease = &lease});
}

static void report(enum event_kind kind, int code, uint64_t step) {
    tell((struct input){.kind = INPUT_EVENT, .event = {kind, 1, code, step}});
}

static void begin(void) {
    lease = (struct lease){.term = 1, .job = JOB, .instance = INSTANCE};
    follower_begin(&follower,
                   (struct follower_policy){.job = JOB,
                                            .may_succeed = true,
                                            .grace_ns = 10 * NS_PER_S,
                                            .peer_timeout_ns = TIMEOUT_NS,
                                            .join_timeout_ns = 60 * NS_PER_S},
                   NULL, now);
}

static void end(void) {
    follower_free(&follower);
}

/* As rank 1 of 3, in the second place. */
static void take_part(int attempt, bool shares_folder) {
    tell_kind(INPUT_ACCEPTED);
    tell_kind(INPUT_FOLDER);
    if (!shares_folder)
        lease = (struct lease){0};
    tell_kind(INPUT_LEASE);
    tell((struct input){.kind = INPUT_START, .part = {attempt, 3, 1, 1, 1}});
    report(EVENT_JOINED, 0, 0);
}

static void end_workers(uint64_t step) {
    report(EVENT_LEFT, STAGE_TRAINING, step);
    report(EVENT_EXITED, 1, 0);
    report(EVENT_SWEPT, 0, 0);
}

static void lose_coordinator(void) {
    take_part(0, true);
    tell_kind(INPUT_LOST);
    end_workers(5);
    cr_assert_eq(follower.state, SEEKING);
}

/* Reads the lease on every tick. Returns the time from the first reading until the state changes.
 */
static int64_t watch(bool beats) {
    int64_t from = now;
    for (;; now += TICK_NS) {
        lease.beat += beats;
        tell_kind(INPUT_TICK);
        tell_kind(INPUT_LEASE);
        if (follower.state != SEEKING)
            return now - from;
    }
}

static void expect_end(enum ending ending, int status) {
    cr_assert_eq(counts[OUTPUT_EXIT], 1);
    cr_assert(follower.ending == ending && last[OUTPUT_EXIT].code == status);
}

TestSuite(follower_story, .init = begin, .fini = end);

Test(follower_story, the_table_is_complete) {
    cr_assert(follower_table_is_complete());
}

Test(follower_story, an_orphan_lets_its_worker_rescue_before_it_dials_again) {
    take_part(0, true);
    while (follower.state == FOLLOWING) {
        now += TICK_NS;
        tell_kind(INPUT_TICK);
    }
    cr_assert(now == TIMEOUT_NS && last[OUTPUT_LOST].code == LOST_SILENT);
    report(EVENT_OFFER, true, 5);
    cr_assert(last[OUTPUT_ACTION].action.kind == ACTION_RESCUE && counts[OUTPUT_DIAL] == 0);
    report(EVENT_RESCUED, true, 5);
    end_workers(5);
    cr_assert(last[OUTPUT_ACTION].action.kind == ACTION_REPORT && counts[OUTPUT_DIAL] == 1);
}

Test(follower_story, a_silent_lease_is_claimed_after_the_timeout_and_ones_turn) {
    lose_coordinator();
    cr_assert_eq(watch(false), TIMEOUT_NS + TURN_NS);
    cr_assert_eq(counts[OUTPUT_CLAIM], 1);
}

Test(follower_story, a_refused_call_shortens_the_wait_to_four_heartbeats) {
    lose_coordinator();
    tell_kind(INPUT_REFUSED);
    cr_assert_eq(watch(false), 4 * NS_PER_S + TURN_NS);
}

Test(follower_story, a_resigned_lease_is_claimed_in_ones_turn) {
    lose_coordinator();
    lease.state = LEASE_RESIGNED;
    cr_assert_eq(watch(false), TURN_NS);
}

Test(follower_story, a_beating_lease_is_never_claimed) {
    lose_coordinator();
    watch(true);
    cr_assert_eq(counts[OUTPUT_CLAIM], 0);
    expect_end(END_TIMEOUT, 1);
}

Test(follower_story, a_reading_from_before_a_freeze_proves_nothing) {
    lose_coordinator();
    tell_kind(INPUT_LEASE);
    now += TICK_NS;
    tell_kind(INPUT_TICK);
    now += 2 * TIMEOUT_NS;
    tell_kind(INPUT_TICK);
    tell_kind(INPUT_LEASE);
    cr_assert_eq(counts[OUTPUT_CLAIM], 0);
}

Test(follower_story, the_outbid_dial_the_winner) {
    lose_coordinator();
    watch(false);
    tell_kind(INPUT_OUTBID);
    lease.term = 2;
    tell_kind(INPUT_LEASE);
    cr_assert(counts[OUTPUT_REDIRECT] == 1 && last[OUTPUT_REDIRECT].code == 1);
    cr_assert_eq(counts[OUTPUT_CLAIM], 1);
}

Test(follower_story, the_first_lease_does_not_end_a_call_in_progress) {
    tell_kind(INPUT_FOLDER);
    tell_kind(INPUT_LEASE);
    cr_assert(counts[OUTPUT_REDIRECT] == 1 && last[OUTPUT_REDIRECT].code == 0);
}

Test(follower_story, the_folder_is_known_to_be_shared_when_a_successor_dies_at_once) {
    lose_coordinator();
    lease.term = 2;
    tell_kind(INPUT_ACCEPTED);
    cr_assert_eq(counts[OUTPUT_CAN_SUCCEED], 2);
    tell_kind(INPUT_LOST);
    cr_assert_eq(follower.state, SEEKING);
}

Test(follower_story, a_fixed_job_without_shared_storage_ends_with_its_coordinator) {
    take_part(0, false);
    tell_kind(INPUT_LOST);
    end_workers(5);
    cr_assert_eq(counts[OUTPUT_CAN_SUCCEED], 0);
    expect_end(END_ALONE, 1);
}

Test(follower_story, a_verdict_in_the_lease_ends_the_search) {
    lose_coordinator();
    lease.term = 2;
    lease.state = LEASE_ENDED;
    tell_kind(INPUT_LEASE);
    expect_end(END_OVERTAKEN, 1);
}

Test(follower_story, a_stop_outlives_the_coordinator_that_asked_for_it) {
    take_part(0, true);
    tell((struct input){.kind = INPUT_ACTION, .action = {ACTION_ASK_STOP, -1, SIGTERM}});
    tell_kind(INPUT_LOST);
    end_workers(5);
    expect_end(END_STOPPED, 143);
}

Test(follower_story, a_signal_to_a_spare_stops_only_the_spare) {
    tell_kind(INPUT_ACCEPTED);
    tell_kind(INPUT_SPARE);
    report(EVENT_SIGNAL, SIGTERM, 0);
    cr_assert_eq(counts[OUTPUT_EVENT], 0);
    expect_end(END_STOPPED, 143);
}

Test(follower_story, it_knows_of_an_attempt_that_the_lease_has_missed) {
    struct applicant applicant = {0};
    lease.legacy.attempt = 3;
    take_part(4, true);
    follower_introduce(&follower, &applicant);
    cr_assert(applicant.next_attempt == 5 && !applicant.is_proven);
    tell_kind(INPUT_LOST);
    end_workers(12);
    watch(false);
    struct legacy legacy = follower_legacy(&follower);
    cr_assert(legacy.attempt == 4 && legacy.running && legacy.highest_step == 12);
    follower_introduce(&follower, &applicant);
    cr_assert(applicant.is_proven);
}

Test(follower_story, under_srun_a_node_0_that_dies_before_anybody_has_joined_is_replaced) {
    follower.policy.is_closed = true;
    tell_kind(INPUT_FOLDER);
    while (follower.state == SEEKING) {
        now += TICK_NS;
        tell_kind(INPUT_TICK);
        tell_kind(INPUT_LEASE);
    }
    cr_assert_eq(follower.state, CLAIMING);
}

Test(follower_story, a_claim_that_the_disk_holds_up_is_given_up) {
    lose_coordinator();
    while (follower.state != ENDED && now < 1000 * NS_PER_S) {
        now += TICK_NS;
        tell_kind(INPUT_TICK);
        tell_kind(INPUT_LEASE);
    }
    cr_assert(counts[OUTPUT_CLAIM] == 1 && follower.ending == END_STALLED);
}

Test(follower_story, an_orphan_knows_only_of_the_latest_replacement) {
    take_part(0, true);
    size_t remembered = follower.past.size;
    for (int i = 0; i < 200; i++) {
        report(EVENT_RECOVERABLE, true, 0);
        report(EVENT_LEFT, STAGE_TRAINING, 5);
        report(EVENT_EXITED, 1, 0);
        tell((struct input){.kind = INPUT_ACTION, .action = {ACTION_REPLACE, 1, 0}});
        report(EVENT_JOINED, 0, 0);
        report(EVENT_READY, 0, 0);
        report(EVENT_REJOINED, 0, 5);
    }
    cr_assert_eq(follower.past.size, remembered);
    tell_kind(INPUT_LOST);
    report(EVENT_OFFER, true, 6);
    cr_assert_eq(last[OUTPUT_ACTION].action.kind, ACTION_RESCUE);
}
