/* The health judge, on four made-up workers and a made-up clock. */
#include <criterion/criterion.h>

#include "config/base/clock.h"
#include "launcher/policy/health.h"

enum { RANKS = 4, TICK_MS = 200 };

static struct health health;
static struct sample samples[RANKS];
static struct observation observation = {.samples = samples};

static enum phase busy_in = PHASE_COMPUTE;

static void begin(int64_t timeout_s, bool explicit, enum presence presence) {
    int64_t timeout = timeout_s == NEVER ? NEVER : timeout_s * NS_PER_S;
    health_init(&health, (struct health_policy){RANKS, timeout, explicit, 0}, 0);
    for (int rank = 0; rank < RANKS; rank++)
        samples[rank].presence = presence;
}

static void end(void) {
    health_free(&health);
}

/* One step, in which each rank spends `each_ms` on each of its `shares` micro-batches. */
static struct finding step(const int *shares, const int *each_ms) {
    int longest = 0;
    for (int rank = 0; rank < RANKS; rank++)
        longest = shares[rank] * each_ms[rank] > longest ? shares[rank] * each_ms[rank] : longest;
    for (int rank = 0; rank < RANKS; rank++) {
        struct sample *sample = &samples[rank];
        sample->stage = STAGE_TRAINING;
        sample->phase = PHASE_COMPUTE;
        sample->step = sample->collectives = sample->progress = ++sample->steps_here;
        sample->micro_batches += (uint64_t)shares[rank];
        sample->phase_ns[busy_in] += shares[rank] * each_ms[rank] * NS_PER_MS;
        sample->phase_ns[PHASE_WAITING] += (longest - shares[rank] * each_ms[rank]) * NS_PER_MS;
    }
    observation.now += longest * NS_PER_MS;
    return health_observe(&health, &observation);
}

static struct finding even_step(int ms) {
    return step((int[]){1, 1, 1, 1}, (int[]){ms, ms, ms, ms});
}

static void train(int ms) {
    for (int i = 0; i < 20; i++)
        cr_assert_eq(even_step(ms).kind, FOUND_NOTHING);
}

/* The first finding within that time. */
static struct finding idle(int64_t seconds) {
    struct finding finding = {.kind = FOUND_NOTHING};
    for (int64_t ms = 0; ms < seconds * 1000 && finding.kind == FOUND_NOTHING; ms += TICK_MS) {
        observation.now += TICK_MS * NS_PER_MS;
        finding = health_observe(&health, &observation);
    }
    return finding;
}

static void expect_next(enum finding_kind kind, int64_t stalled_s) {
    struct finding finding = idle(10000);
    cr_assert_eq(finding.kind, kind, "found %d", finding.kind);
    cr_assert_eq(finding.stalled_ns, stalled_s * NS_PER_S, "after %g s",
                 seconds_from_ns(finding.stalled_ns));
}

static void expect_ranks(const bool *chosen, const char *wanted) {
    char text[RANKS + 1] = "";
    for (int rank = 0; rank < RANKS; rank++)
        text[rank] = chosen[rank] ? 'x' : '.';
    cr_assert_str_eq(text, wanted);
}

static void wait_for(int laggard) {
    for (int rank = 0; rank < RANKS; rank++) {
        samples[rank].collectives += rank != laggard;
        samples[rank].phase = rank == laggard ? PHASE_COMPUTE : PHASE_WAITING;
    }
}

TestSuite(health, .fini = end);

Test(health, the_default_timeout_only_warns_before_the_first_step) {
    begin(600, false, RANK_LINKED);
    struct finding finding = idle(10000);
    cr_assert(finding.kind == FOUND_STALL && !finding.armed);
    cr_assert_eq(idle(10000).kind, FOUND_NOTHING);
}

Test(health, a_replacements_first_step_may_take_as_long_as_the_others_did) {
    begin(600, false, RANK_LINKED);
    even_step(1000 * 1000);
    samples[1].steps_here = 0;
    cr_assert_eq(idle(10000).kind, FOUND_STALL);
    expect_next(FOUND_HANG, 600 + 2 * 1000);
}

Test(health, a_timeout_that_the_user_set_holds_before_the_first_step) {
    begin(20, true, RANK_LINKED);
    expect_next(FOUND_STALL, 10);
    expect_next(FOUND_HANG, 20);
}

Test(health, a_stall_draws_one_warning_and_is_a_hang_only_at_the_timeout) {
    begin(600, false, RANK_LINKED);
    train(100);
    wait_for(2);
    expect_next(FOUND_STALL, 5);
    expect_next(FOUND_HANG, 600);
    expect_ranks(health.blamed, "..x.");
    expect_ranks(health.waiting, "xx.x");
}

Test(health, the_warning_follows_the_step_time) {
    begin(600, false, RANK_LINKED);
    train(4000);
    expect_next(FOUND_STALL, 40);
}

Test(health, a_stall_that_the_job_came_back_from_is_not_warned_of_again) {
    begin(600, false, RANK_LINKED);
    train(100);
    expect_next(FOUND_STALL, 5);
    cr_assert_eq(even_step(25000).kind, FOUND_RECOVERY);
    train(100);
    expect_next(FOUND_STALL, 60);
}

Test(health, with_the_timeout_off_a_stall_is_only_warned_of) {
    begin(NEVER, false, RANK_LINKED);
    train(100);
    expect_next(FOUND_STALL, 5);
    cr_assert_eq(idle(10000).kind, FOUND_NOTHING);
}

Test(health, the_default_timeout_does_not_hold_after_the_loop) {
    begin(600, false, RANK_LINKED);
    train(100);
    for (int rank = 0; rank < RANKS; rank++)
        samples[rank].stage = STAGE_ENDED;
    expect_next(FOUND_STALL, 60);
    cr_assert_eq(idle(10000).kind, FOUND_NOTHING);
}

Test(health, long_work_on_one_rank_and_excuses_stop_the_clock) {
    begin(8, true, RANK_LINKED);
    bool *const reasons[] = {&samples[3].in_long_work, &observation.excused};
    for (size_t i = 0; i < COUNT_OF(reasons); i++) {
        train(100);
        *reasons[i] = true;
        cr_assert_eq(idle(10000).kind, FOUND_NOTHING);
        *reasons[i] = false;
        cr_assert_eq(idle(3).kind, FOUND_NOTHING);
    }
    expect_next(FOUND_STALL, 4);
    expect_next(FOUND_HANG, 8);
}

Test(health, time_spent_suspended_is_forgiven) {
    begin(8, true, RANK_LINKED);
    train(100);
    health_forgive(&health, observation.now += 3600 * NS_PER_S);
    cr_assert_eq(idle(3).kind, FOUND_NOTHING);
}

Test(health, by_default_silence_from_other_programs_means_nothing) {
    begin(600, false, RANK_UNLINKED);
    cr_assert_eq(idle(10000).kind, FOUND_NOTHING);
}

Test(health, output_is_progress_only_outside_the_loop) {
    begin(8, true, RANK_UNLINKED);
    for (int i = 0; i < 100; i++) {
        observation.output_bytes++;
        cr_assert_eq(idle(3).kind, FOUND_NOTHING);
    }
    for (int rank = 0; rank < RANKS; rank++)
        samples[rank].presence = RANK_LINKED;
    train(100);
    observation.output_bytes++;
    cr_assert_eq(idle(3).kind, FOUND_NOTHING);
    observation.output_bytes++;
    cr_assert_eq(idle(1).kind, FOUND_STALL);
}

Test(health, a_rank_that_is_stopped_inside_a_wait_is_blamed) {
    begin(600, false, RANK_LINKED);
    train(100);
    wait_for(-1);
    samples[1].stopped = true;
    expect_next(FOUND_STALL, 5);
    expect_ranks(health.blamed, ".x..");
}

Test(health, a_rank_that_has_gone_is_blamed_only_once_it_is_waited_for) {
    begin(600, false, RANK_LINKED);
    train(100);
    samples[3].presence = RANK_GONE;
    cr_assert_eq(idle(1).kind, FOUND_NOTHING);
    wait_for(3);
    cr_assert_eq(idle(1).kind, FOUND_ABANDONMENT);
    expect_ranks(health.blamed, "...x");
}

Test(health, a_straggler_is_named_once) {
    begin(600, false, RANK_LINKED);
    int named = 0;
    for (int i = 0; i < 100; i++) {
        struct finding finding = step((int[]){2, 2, 2, 2}, (int[]){20, 100, 20, 20});
        if (finding.kind == FOUND_NOTHING)
            continue;
        cr_assert(finding.slowness.kind == SLOW_RANK && finding.slowness.ratio == 5 &&
                  finding.slowness.rank == 1);
        named++;
    }
    cr_assert_eq(named, 1);
}

Test(health, a_longer_share_or_a_small_lag_is_no_straggler) {
    begin(600, false, RANK_LINKED);
    for (int i = 0; i < 100; i++)
        cr_assert_eq(step((int[]){4, 1, 1, 0}, (int[]){50, 50, 50, 50}).kind, FOUND_NOTHING);
    for (int i = 0; i < 100; i++)
        cr_assert_eq(step((int[]){1, 1, 1, 1}, (int[]){125, 50, 50, 50}).kind, FOUND_NOTHING);
}

Test(health, a_restart_that_never_reaches_a_step_is_a_hang) {
    begin(600, false, RANK_UNLINKED);
    health.policy.restart_timeout_ns = 700 * NS_PER_S;
    expect_next(FOUND_STALL, 300);
    expect_next(FOUND_HANG, 700);
}

Test(health, the_limit_on_a_restart_does_not_outlast_the_loop) {
    begin(600, false, RANK_LINKED);
    health.policy.restart_timeout_ns = 700 * NS_PER_S;
    for (int rank = 0; rank < RANKS; rank++)
        samples[rank].stage = STAGE_ENDED;
    expect_next(FOUND_STALL, 60);
    cr_assert_eq(idle(10000).kind, FOUND_NOTHING);
}

Test(health, steps_that_go_from_1_s_to_10_s_are_put_down_to_the_loader_once) {
    begin(600, false, RANK_LINKED);
    train(1000);
    busy_in = PHASE_DATA;
    int told[SLOWED + 1] = {0};
    for (int i = 0; i < 100; i++) {
        struct slowness slowness = even_step(10000).slowness;
        told[slowness.kind]++;
        cr_assert(slowness.kind == NOT_SLOW || slowness.phase == PHASE_DATA);
        cr_assert(slowness.kind != SLOWED || slowness.ratio == 10);
    }
    cr_assert(told[SLOW_RANK] == 0 && told[SLOW_DATA] == 1 && told[SLOWED] == 1);
}

static void train_with(enum service service) {
    begin(600, false, RANK_LINKED);
    for (int rank = 0; rank < RANKS; rank++)
        samples[rank].service = service;
    train(100);
}

Test(health, a_watched_rank_that_is_behind_is_named_but_not_killed) {
    train_with(SERVICE_WATCH);
    samples[2].collectives--;
    expect_next(FOUND_STALL, 5);
    expect_ranks(health.blamed, "..x.");
    expect_ranks(health.waiting, "xx.x");
    cr_assert_eq(idle(10000).kind, FOUND_NOTHING);
}

Test(health, a_watched_rank_that_has_left_with_a_stale_count_abandons_nobody) {
    train_with(SERVICE_WATCH);
    samples[2].collectives--;
    samples[2].presence = RANK_GONE;
    cr_assert_eq(idle(1).kind, FOUND_NOTHING);
}

Test(health, a_loop_of_the_scripts_own_hangs_only_while_a_rank_waits) {
    train_with(SERVICE_SUMS);
    expect_next(FOUND_STALL, 60);
    cr_assert_eq(idle(10000).kind, FOUND_NOTHING);
    samples[0].phase = PHASE_WAITING;
    cr_assert_eq(idle(1).kind, FOUND_HANG);
}

Test(health, an_absent_rank_is_never_blamed) {
    begin(30, true, RANK_LINKED);
    train(100);
    samples[1] = (struct sample){.presence = RANK_ABSENT, .stopped = true};
    samples[2].collectives--;
    expect_next(FOUND_STALL, 5);
    cr_assert(!health.blamed[1] && !health.waiting[1] && health.blamed[2]);
}

Test(health, a_replacement_has_the_start_up_timeout_from_its_last_output) {
    begin(600, false, RANK_ABSENT);
    struct start_watch watch = {.longest_start_ns = 10 * NS_PER_S};
    observation.now = 500 * NS_PER_S;
    samples[1].output_bytes++;
    health_observe_replacement(&health, &watch, &observation, 1);
    observation.now += 619 * NS_PER_S;
    cr_assert_eq(health_observe_replacement(&health, &watch, &observation, 1).kind, FOUND_NOTHING);
    observation.now += NS_PER_S;
    cr_assert_eq(health_observe_replacement(&health, &watch, &observation, 1).kind, FOUND_HANG);
}
