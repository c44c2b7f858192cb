/* Single histories through the supervisor, with the exact actions and times that are due. */
#include <criterion/criterion.h>
#include <signal.h>

#include "config/base/clock.h"
#include "launcher/policy/supervisor.h"
#include "runtime/protocol/board.h"
#include "runtime/protocol/protocol.h"
#include "tests/unit/supervised.h"

static void begin(void) {
    supervisor_begin(&supervisor, (struct supervisor_policy){.workers = 3, .grace_ns = GRACE_NS},
                     now);
}

static void join_all(void) {
    for (int rank = 0; rank < 3; rank++)
        tell(EVENT_JOINED, rank, 0, 0);
}

static void fire_timer(void) {
    now = supervisor_next_timer(&supervisor);
    tell(EVENT_TIMER, 0, 0, 0);
}

TestSuite(supervisor_story, .init = begin, .fini = end);

Test(supervisor_story, the_first_failure_gives_the_status) {
    tell(EVENT_EXITED, 1, 7, 0);
    cr_assert(asked(ACTION_DISMISS, 0, 0) && asked(ACTION_DISMISS, 2, 0));
    tell(EVENT_EXITED, 0, 9, 0);
    tell(EVENT_EXITED, 2, 143, 0);
    tell(EVENT_SWEPT, 0, 0, 0);
    cr_assert(asked(ACTION_VERDICT, -1, 7));
}

Test(supervisor_story, a_culprit_whose_link_closes_first_still_gives_its_own_status) {
    join_all();
    tell(EVENT_LEFT, 1, STAGE_TRAINING, 4);
    cr_assert_not(asked(ACTION_DISMISS, 1, 0));
    tell(EVENT_EXITED, 0, 9, 0);
    tell(EVENT_EXITED, 1, 7, 0);
    cr_assert(supervisor.cause.rank == 1 && supervisor.cause.status == 7);
}

Test(supervisor_story, the_highest_step_rescues_and_the_next_takes_over_if_it_dies) {
    join_all();
    tell(EVENT_LEFT, 1, STAGE_TRAINING, 4);
    tell(EVENT_OFFER, 0, true, 4);
    cr_assert_eq(supervisor.actions.size, 0);
    tell(EVENT_OFFER, 2, true, 5);
    cr_assert(asked(ACTION_RESCUE, 2, 0));
    tell(EVENT_LEFT, 2, STAGE_TRAINING, 5);
    cr_assert(asked(ACTION_RESCUE, 0, 0));
    tell(EVENT_RESCUED, 0, 0, 0);
    cr_assert(asked(ACTION_RELEASE, -1, 0));
}

Test(supervisor_story, a_laggard_is_killed_at_the_grace_so_that_another_can_rescue) {
    join_all();
    tell(EVENT_LEFT, 1, STAGE_TRAINING, 4);
    tell(EVENT_OFFER, 0, true, 4);
    fire_timer();
    cr_assert_eq(now, GRACE_NS);
    cr_assert(asked(ACTION_SIGNAL, 2, SIGKILL) && !asked(ACTION_SIGNAL, 0, SIGKILL));
    tell(EVENT_LEFT, 2, STAGE_TRAINING, 4);
    cr_assert(asked(ACTION_RESCUE, 0, 0));
}

Test(supervisor_story, a_stop_hurries_at_half_the_grace_and_kills_at_its_end) {
    tell(EVENT_SIGNAL, 0, SIGTERM, 0);
    cr_assert(asked(ACTION_ASK_STOP, -1, SIGTERM));
    fire_timer();
    cr_assert(now == GRACE_NS / 2 && asked(ACTION_HURRY, -1, 0));
    tell(EVENT_SIGNAL, 0, SIGTERM, 0);
    cr_assert_eq(supervisor.actions.size, 0, "a second TERM is not impatience");
    fire_timer();
    cr_assert(now == GRACE_NS && asked(ACTION_SIGNAL, 0, SIGKILL));
}

Test(supervisor_story, a_second_interrupt_kills_but_an_echo_of_the_first_does_not) {
    tell(EVENT_SIGNAL, 0, SIGINT, 0);
    now += NS_PER_MS;
    tell(EVENT_SIGNAL, 0, SIGINT, 0);
    cr_assert_eq(supervisor.actions.size, 0);
    now += 200 * NS_PER_MS;
    tell(EVENT_SIGNAL, 0, SIGINT, 0);
    cr_assert(asked(ACTION_SIGNAL, 2, SIGKILL));
}

Test(supervisor_story, a_hang_is_diagnosed_before_only_the_blamed_are_killed) {
    join_all();
    tell(EVENT_HUNG, 2, 0, 0);
    cr_assert(asked(ACTION_DIAGNOSE, -1, 0) && !asked(ACTION_SIGNAL, 2, SIGKILL));
    tell(EVENT_DIAGNOSED, 0, 0, 0);
    cr_assert(asked(ACTION_SIGNAL, 2, SIGKILL) && !asked(ACTION_SIGNAL, 0, SIGKILL));
    tell(EVENT_EXITED, 2, 137, 0);
    cr_assert_eq(supervisor.cause.status, 124);
}

Test(supervisor_story, a_complaint_of_a_lost_peer_gives_way_to_that_peers_failure) {
    tell(EVENT_EXITED_FOR_PEER, 0, 1, 0);
    cr_assert_eq(supervisor.actions.size, 0);
    tell(EVENT_EXITED, 2, 7, 0);
    cr_assert(supervisor.cause.rank == 2 && supervisor.cause.status == 7);
    cr_assert(asked(ACTION_DISMISS, 1, 0));
}

Test(supervisor_story, with_no_other_failure_the_complaint_stands) {
    tell(EVENT_EXITED_FOR_PEER, 0, 1, 0);
    fire_timer();
    cr_assert(now == 3 * NS_PER_S && asked(ACTION_DISMISS, 1, 0));
    tell(EVENT_EXITED, 1, 143, 0);
    cr_assert_eq(supervisor.cause.rank, 0);
}

Test(supervisor_story, a_warning_that_kills_a_resuming_trainer_early_is_a_preemption) {
    supervisor.policy.warning_signal = SIGUSR1;
    supervisor.policy.resumes = true;
    tell(EVENT_WARNING, 0, 0, 0);
    for (int rank = 0; rank < 3; rank++)
        tell(EVENT_EXITED, rank, 128 + SIGUSR1, 0);
    tell(EVENT_SWEPT, 0, 0, 0);
    cr_assert(asked(ACTION_VERDICT, -1, 75));
}

Test(supervisor_story, a_warning_between_attempts_ends_the_job_as_a_preemption) {
    supervisor.restarts.budget = 1;
    join_all();
    for (int rank = 0; rank < 3; rank++) {
        tell(EVENT_LEFT, rank, STAGE_TRAINING, 4);
        tell(EVENT_EXITED, rank, 9, 0);
    }
    tell(EVENT_SWEPT, 0, 0, 0);
    tell(EVENT_WARNING, 0, 0, 0);
    cr_assert(asked(ACTION_VERDICT, -1, 75));
}

Test(supervisor_story, workers_that_keep_no_state_may_end_in_the_middle_of_training) {
    join_all();
    for (int rank = 0; rank < 3; rank++)
        tell(EVENT_STATELESS, rank, 0, 0);
    for (int rank = 0; rank < 3; rank++)
        tell(EVENT_EXITED, rank, 0, 0);
    tell(EVENT_SWEPT, 0, 0, 0);
    cr_assert(asked(ACTION_VERDICT, -1, 0));
    cr_assert_not(supervisor.restarts.uses_runtime);
}

/* Ticks for so long, with the timers that fall due. Returns how often an extension was announced.
 */
static int save_for(int seconds, bool moving) {
    int announced = 0;
    for (int64_t end = now + seconds * NS_PER_S; now < end;) {
        now += 200 * NS_PER_MS;
        tell(EVENT_SAVING, 0, moving, 0);
        announced += asked(ACTION_GRACE_EXTENDED, -1, 0);
        tell(EVENT_TIMER, 0, 0, 0);
        cr_assert_not(supervisor.ranks[0].killed || supervisor.ranks[2].killed);
    }
    return announced;
}

static int64_t time_until_killed(int rank) {
    int64_t since = now;
    while (!supervisor.ranks[rank].killed)
        fire_timer();
    return now - since;
}

Test(supervisor_story, a_stop_waits_for_a_moving_save_and_then_for_a_full_grace) {
    join_all();
    tell(EVENT_SIGNAL, 0, SIGTERM, 0);
    cr_assert_eq(save_for(9, true), 0);
    cr_assert_eq(save_for(3600, true), 1);
    cr_assert_eq(time_until_killed(0), GRACE_NS);
    cr_assert(asked(ACTION_GRACE_RAN_OUT, -1, false));
}

Test(supervisor_story, with_no_grace_a_moving_save_is_still_spared) {
    supervisor.policy.grace_ns = 0;
    join_all();
    tell(EVENT_SIGNAL, 0, SIGTERM, 0);
    cr_assert_eq(save_for(60, true), 1);
    cr_assert_eq(time_until_killed(0), NS_PER_S);
}

Test(supervisor_story, a_save_that_stands_still_is_killed_as_such) {
    join_all();
    tell(EVENT_SIGNAL, 0, SIGTERM, 0);
    save_for(60, true);
    save_for(9, false);
    now += NS_PER_S;
    tell(EVENT_SAVING, 0, false, 0);
    tell(EVENT_TIMER, 0, 0, 0);
    cr_assert(asked(ACTION_GRACE_RAN_OUT, -1, true) && asked(ACTION_SIGNAL, 0, SIGKILL));
}

Test(supervisor_story, a_second_interrupt_cuts_a_moving_save_short) {
    join_all();
    tell(EVENT_SIGNAL, 0, SIGINT, 0);
    save_for(60, true);
    tell(EVENT_SIGNAL, 0, SIGINT, 0);
    cr_assert(asked(ACTION_SIGNAL, 0, SIGKILL));
}

Test(supervisor_story, a_survivor_that_writes_before_it_offers_is_no_laggard) {
    join_all();
    tell(EVENT_LEFT, 1, STAGE_TRAINING, 4);
    tell(EVENT_OFFER, 2, true, 4);
    cr_assert_eq(save_for(60, true), 1);
    tell(EVENT_OFFER, 0, true, 4);
    cr_assert(asked(ACTION_RESCUE, 0, 0));
}

Test(supervisor_story, a_rescue_takes_as_long_as_it_moves) {
    join_all();
    tell(EVENT_LEFT, 1, STAGE_TRAINING, 4);
    tell(EVENT_OFFER, 0, true, 4);
    tell(EVENT_OFFER, 2, true, 4);
    cr_assert_eq(save_for(3600, true), 1);
    cr_assert_eq(time_until_killed(0), GRACE_NS);
}

Test(supervisor_story, a_pause_waits_for_a_machine_that_still_saves) {
    join_all();
    tell(EVENT_STOPPING, 0, LINK_PAUSED, 0);
    tell(EVENT_LOOP_ENDED, 0, 0, 0);
    cr_assert_eq(save_for(60, true), 1);
    cr_assert_eq(time_until_killed(0), GRACE_NS);
}

Test(supervisor_story, a_save_does_not_put_off_the_end_of_a_diagnosis) {
    join_all();
    tell(EVENT_HUNG, 1, 0, 0);
    save_for(15, true);
    cr_assert(asked(ACTION_ABORT, -1, 0));
}

Test(supervisor_story, a_preemption_without_the_run_folder_is_a_failure) {
    tell(EVENT_WARNING, 0, 0, 0);
    tell(EVENT_STOPPING, 0, LINK_PAUSED, 0);
    tell(EVENT_FOLDER_REMOVED, 0, 0, 0);
    for (int rank = 0; rank < 3; rank++)
        tell(EVENT_EXITED, rank, 0, 0);
    tell(EVENT_SWEPT, 0, 0, 0);
    cr_assert(asked(ACTION_VERDICT, -1, 1));
}
