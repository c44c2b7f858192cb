#include "launcher/policy/restarts.h"

#include "config/base/clock.h"

#define FIRST_DELAY_NS (250 * NS_PER_MS)
#define LONGEST_DELAY_NS (30 * NS_PER_S)

static enum restart_outcome judge(const struct restarts *restarts) {
    if (restarts->budget == 0 || (restarts->budget == RESTARTS_AUTO && !restarts->uses_runtime))
        return RESTART_NOT_WANTED;
    if (restarts->budget != RESTARTS_AUTO)
        return restarts->used < restarts->budget ? RESTART_GRANTED : RESTART_OVER_BUDGET;
    if (restarts->best_step == 0)
        return RESTART_TOO_EARLY;
    return restarts->fruitless < MOST_FRUITLESS_ATTEMPTS ? RESTART_GRANTED : RESTART_FRUITLESS;
}

void restarts_note_step(struct restarts *restarts, uint64_t highest_step) {
    restarts->best_step = max_u64(restarts->best_step, highest_step);
}

struct restart_decision restarts_decide(struct restarts *restarts, uint64_t highest_step,
                                        int64_t lasted_ns) {
    bool fruitful = restarts->uses_runtime ? highest_step > restarts->best_step
                                           : restarts->used == 0 || lasted_ns >= FRUITFUL_NS;
    restarts_note_step(restarts, highest_step);
    restarts->fruitless = fruitful ? 0 : restarts->fruitless + 1;

    struct restart_decision decision = {.outcome = judge(restarts)};
    if (decision.outcome != RESTART_GRANTED)
        return decision;
    if (restarts->used++ > 0 && restarts->fruitless > 0)
        decision.delay_ns = (int64_t)min_u64((uint64_t)FIRST_DELAY_NS
                                                 << min_u64((uint64_t)restarts->fruitless - 1, 10),
                                             LONGEST_DELAY_NS);
    return decision;
}

struct restart_decision restarts_pardon(struct restarts *restarts, uint64_t highest_step,
                                        bool resumes) {
    if (highest_step > restarts->best_step)
        restarts->fruitless = 0;
    restarts_note_step(restarts, highest_step);
    bool granted = restarts->budget == RESTARTS_AUTO && (restarts->uses_runtime || resumes);
    struct restart_decision decision = {.outcome = granted ? RESTART_GRANTED : judge(restarts)};
    restarts->used += decision.outcome == RESTART_GRANTED;
    return decision;
}
