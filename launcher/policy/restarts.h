/* Whether a failed attempt gets another, and how soon.
 *
 * A number is one budget for the whole job, for any program. `auto` restarts only a program that
 * uses the runtime and has finished a step, and gives up after three attempts in a row that reach
 * no new one. The first restart is immediate; while failures repeat, the delay doubles. */
#pragma once

#include "config/base/basics.h"

enum { RESTARTS_AUTO = -1, MOST_FRUITLESS_ATTEMPTS = 3 };

struct restarts {
    int64_t budget;
    int64_t used;
    bool uses_runtime;
    uint64_t best_step;
    int fruitless; /* attempts in a row */
};

enum restart_outcome {
    RESTART_NOT_WANTED, /* success, a stop, a lasting error, or a program that `auto` leaves alone
                         */
    RESTART_GRANTED,
    RESTART_TOO_EARLY,
    RESTART_FRUITLESS,
    RESTART_OVER_BUDGET,
};

struct restart_decision {
    enum restart_outcome outcome;
    int64_t delay_ns;
};

/* `highest_step` is the last that the failed attempt finished, or 0. */
struct restart_decision restarts_decide(struct restarts *restarts, uint64_t highest_step,
                                        int64_t lasted_ns);
/* For an attempt that needs no decision, as one that ends for a resize. */
void restarts_note_step(struct restarts *restarts, uint64_t highest_step);
