/* What can be wrong with the toy trainer or its hardware, for the tests of the checks.
 *
 *   flip=N        the action "flip" inverts bit N of the weights; past their end, of the momentum
 *   wrong=RANK    its gradients are a little wrong, from step wrong_from=STEP on
 *   own=RANK      it adds to its own momentum after step own_from=STEP, as a program's fault would
 *   flaw=KIND     unseeded (weights), noisy (a pass), rank (a pass reads it), or unsaved (a count)
 *   data=N        gives that fingerprint; with data_rank=RANK, that rank gives another */
#pragma once

#include <math.h>
#include <unistd.h>

#include "tests/workers/pieces.h"

static inline bool flaw_is(const struct pieces *pieces, const char *kind) {
    return strcmp(text_argument(pieces->argv, "flaw", ""), kind) == 0;
}

static inline bool flaw_is_here(const struct pieces *pieces, const char *name) {
    return argument(pieces->argv, name, -1) == accel_rank(pieces->run);
}

static inline void flaws_flip(const struct pieces *pieces, const struct toy *whole) {
    uint64_t bit = (uint64_t)argument(pieces->argv, "flip", 0), bits = 32 * whole->count;
    if (bits == 0)
        abort();
    uint8_t *bytes = (uint8_t *)(bit < bits ? whole->weights : whole->momentum);
    bytes[bit % bits / 8] ^= (uint8_t)(1 << bit % 8);
}

static inline void flaws_before_start(const struct pieces *pieces) {
    if (flaw_is(pieces, "unseeded"))
        pieces->each[0].weights[1] = (float)getpid();
    int64_t data = argument(pieces->argv, "data", -1) + flaw_is_here(pieces, "data_rank");
    if (data >= 0)
        accel_fingerprint_data(pieces->run, &data, sizeof data);
}

static inline void flaws_after_backward(const struct pieces *pieces, const accel_batch *batch) {
    bool is_wrong = flaw_is_here(pieces, "wrong") &&
                    (int64_t)batch->step >= argument(pieces->argv, "wrong_from", 1);
    bool is_late = batch->step >= 3;
    float *gradient = accel_gradient(pieces->each[pieces->count - 1].tensor);
    if (is_wrong)
        gradient[5] = nextafterf(gradient[5], INFINITY);
    if (flaw_is(pieces, "noisy") && is_late)
        gradient[5] += (float)getpid();
    if (flaw_is(pieces, "rank") && is_late)
        gradient[5] += (float)accel_rank(pieces->run);
}

static inline void flaws_after_update(const struct pieces *pieces, const accel_step *step) {
    static float updates_here;
    if (flaw_is(pieces, "unsaved"))
        pieces->each[0].weights[1] += ++updates_here;
    if (flaw_is_here(pieces, "own") &&
        (int64_t)step->number == argument(pieces->argv, "own_from", 1))
        pieces->each[0].momentum[1] += 1;
}
