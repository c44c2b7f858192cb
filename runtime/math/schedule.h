/* The learning rate as a pure function of the cursor. */
#pragma once

#include "config/table.h"
#include "runtime/math/cursor.h"

struct schedule {
    enum schedule_kind kind;
    enum schedule_unit unit;
    uint64_t reference_workers;
    double peak;
    double final_ratio;
    double power;
    uint64_t warmup;
    uint64_t total; /* 0 if unknown, which only a kind that does not use it may have */
    uint64_t cycles;
    uint64_t timescale;
    uint64_t decay;
    double (*custom)(void *context, uint64_t tick, uint64_t total);
    void *custom_context;
};

/* Whether the rate depends on `total`. */
bool schedule_uses_total(enum schedule_kind kind);

/* Where the schedule stands for the cursor's next update. */
uint64_t schedule_tick(const struct schedule *schedule, const struct cursor *cursor);

/* From `total` on, the rate holds. */
bool schedule_is_over(const struct schedule *schedule, uint64_t tick);
double schedule_rate(const struct schedule *schedule, uint64_t tick);
