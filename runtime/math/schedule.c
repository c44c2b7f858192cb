#include "runtime/math/schedule.h"

#include <math.h>

bool schedule_uses_total(enum schedule_kind kind) {
    return kind != SCHEDULE_CONSTANT && kind != SCHEDULE_INVERSE_SQRT;
}

uint64_t schedule_tick(const struct schedule *schedule, const struct cursor *cursor) {
    switch (schedule->unit) {
    case UNIT_SAMPLES:
        return cursor->samples_applied;
    case UNIT_WORKER_STEPS:
        return cursor->updates * schedule->reference_workers;
    case UNIT_STEPS:
        break;
    }
    return cursor->updates;
}

bool schedule_is_over(const struct schedule *schedule, uint64_t tick) {
    return schedule_uses_total(schedule->kind) && schedule->total > 0 && tick >= schedule->total;
}

static double half_cosine(double progress) {
    return 0.5 * (1 + cos(M_PI * progress));
}

/* From 1 at the end of the warm-up to 0 at `total`. */
static double fall(const struct schedule *schedule, uint64_t tick) {
    if (schedule_is_over(schedule, tick))
        return 0;
    double progress =
        (double)(tick - schedule->warmup) / (double)(schedule->total - schedule->warmup);
    uint64_t decay_start = schedule->total - schedule->decay;
    switch (schedule->kind) {
    case SCHEDULE_LINEAR:
        return 1 - progress;
    case SCHEDULE_COSINE:
        return half_cosine(progress);
    case SCHEDULE_POLYNOMIAL:
        return pow(1 - progress, schedule->power);
    case SCHEDULE_COSINE_RESTARTS:
        return half_cosine(fmod((double)schedule->cycles * progress, 1));
    case SCHEDULE_WARMUP_STABLE_DECAY:
        if (tick < decay_start)
            return 1;
        return half_cosine((double)(tick - decay_start) / (double)schedule->decay);
    case SCHEDULE_INVERSE_SQRT:
        return 1 / sqrt((double)(tick - schedule->warmup + schedule->timescale) /
                        (double)schedule->timescale);
    case SCHEDULE_CONSTANT:
    case SCHEDULE_CUSTOM:
        break;
    }
    return 1;
}

double schedule_rate(const struct schedule *schedule, uint64_t tick) {
    if (schedule_is_over(schedule, tick))
        tick = schedule->total;
    if (tick < schedule->warmup)
        return schedule->peak * ((double)tick / (double)schedule->warmup);
    if (schedule->kind == SCHEDULE_CUSTOM)
        return schedule->peak * schedule->custom(schedule->custom_context, tick, schedule->total);
    double height = fall(schedule, tick);
    return schedule->peak * (height + schedule->final_ratio * (1 - height));
}
