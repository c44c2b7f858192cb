/* Whether a failed attempt gets another, and how soon.
 *
 * A number is one budget for the whole job, for any program. `auto` restarts only a program that
 * uses the runtime and has finished a step, and gives up after three attempts in a row that reach
 * no new one. The first restart is immediate; while failures repeat, the delay doubles. */
#pragma once

#include "config/base/basics.h"
#include "config/base/clock.h"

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
    RESTART_FREE, /* of charge to the budget */
    RESTART_TOO_EARLY,
    RESTART_FRUITLESS,
    RESTART_OVER_BUDGET,
};

/* Why a failure may not be the program's. */
enum pardon {
    NO_PARDON,
    PARDON_MACHINE,  /* the one to blame has been lost, or is about to be dropped */
    PARDON_NEWCOMER, /* it could not start, and the job was sound before it came */
};

/* Without steps to go by, an attempt that lasted this long is taken to have got somewhere. */
#define FRUITFUL_NS (60 * NS_PER_S)

static inline bool attempt_got_going(bool uses_runtime, uint64_t highest_step, int64_t lasted_ns) {
    return uses_runtime ? highest_step > 0 : lasted_ns >= FRUITFUL_NS;
}

struct restart_decision {
    enum restart_outcome outcome;
    int64_t delay_ns;
};

/* `highest_step` is the last that the failed attempt finished, or 0. */
struct restart_decision restarts_decide(struct restarts *restarts, uint64_t highest_step,
                                        int64_t lasted_ns);
/* For PARDON_MACHINE. It costs a restart, but is no sign that the program gets nowhere. `resumes`
 * if a checkpoint shows that the program uses the runtime, though it has yet to open its run. */
struct restart_decision restarts_pardon(struct restarts *restarts, uint64_t highest_step,
                                        bool resumes);
/* For an attempt that needs no decision, as one that ends for a resize. */
void restarts_note_step(struct restarts *restarts, uint64_t highest_step);
