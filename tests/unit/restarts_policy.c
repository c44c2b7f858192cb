#include <criterion/criterion.h>

#include "config/base/clock.h"
#include "launcher/policy/restarts.h"

static enum restart_outcome fail_at(struct restarts *restarts, uint64_t step) {
    return restarts_decide(restarts, step, NS_PER_S).outcome;
}

Test(restarts, a_number_is_one_budget_however_well_the_attempts_do) {
    for (int64_t budget = 1; budget < 6; budget++) {
        struct restarts restarts = {.budget = budget, .uses_runtime = budget % 2};
        for (int64_t used = 0; used < budget; used++)
            cr_assert_eq(fail_at(&restarts, 100 * (uint64_t)used), RESTART_GRANTED);
        cr_assert_eq(fail_at(&restarts, 9000), RESTART_OVER_BUDGET);
    }
}

Test(restarts, zero_never_restarts) {
    cr_assert_eq(fail_at(&(struct restarts){.uses_runtime = true}, 5), RESTART_NOT_WANTED);
}

Test(restarts, auto_leaves_other_programs_alone) {
    cr_assert_eq(fail_at(&(struct restarts){.budget = RESTARTS_AUTO}, 0), RESTART_NOT_WANTED);
}

Test(restarts, auto_does_not_repeat_a_failure_before_the_first_step) {
    struct restarts restarts = {.budget = RESTARTS_AUTO, .uses_runtime = true};
    cr_assert_eq(fail_at(&restarts, 0), RESTART_TOO_EARLY);
}

Test(restarts, auto_goes_on_at_once_while_attempts_reach_new_steps) {
    struct restarts restarts = {.budget = RESTARTS_AUTO, .uses_runtime = true};
    for (uint64_t step = 1; step < 1000; step++) {
        struct restart_decision decision = restarts_decide(&restarts, step, 1);
        cr_assert(decision.outcome == RESTART_GRANTED && decision.delay_ns == 0);
    }
}

Test(restarts, auto_gives_up_after_three_fruitless_attempts_in_a_row) {
    static const uint64_t steps[] = {5, 5, 0, 6, 3, 6};
    struct restarts restarts = {.budget = RESTARTS_AUTO, .uses_runtime = true};
    for (size_t i = 0; i < COUNT_OF(steps); i++)
        cr_assert_eq(fail_at(&restarts, steps[i]), RESTART_GRANTED, "attempt %zu", i);
    cr_assert_eq(fail_at(&restarts, 6), RESTART_FRUITLESS);
}

Test(restarts, the_delay_doubles_up_to_a_limit_and_a_long_attempt_resets_it) {
    static const int64_t delays_ms[] = {0, 250, 500, 1000, 2000, 4000, 8000, 16000};
    struct restarts restarts = {.budget = 1000};
    for (size_t i = 0; i < 100; i++)
        cr_assert_eq(restarts_decide(&restarts, 0, NS_PER_S).delay_ns,
                     (i < COUNT_OF(delays_ms) ? delays_ms[i] : 30000) * NS_PER_MS, "restart %zu",
                     i);
    cr_assert_eq(restarts_decide(&restarts, 0, 60 * NS_PER_S).delay_ns, 0);
    cr_assert_eq(restarts_decide(&restarts, 0, NS_PER_S).delay_ns, 250 * NS_PER_MS);
}
