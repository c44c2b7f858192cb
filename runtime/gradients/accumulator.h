/* In ranges, a worker sums its own micro-batches before the sync. Its partial sums lie in the
 * reducer's slots, each of which holds all parameters end to end. */
#pragma once

#include "runtime/gradients/leaf.h"
#include "runtime/gradients/reducer.h"

struct accumulator {
    const struct reducer *reducer;
    struct tree_stack stack;
    uint64_t added; /* micro-batches in this step */
    float *slot;    /* that the open micro-batch goes to */
    bool in_place;  /* that slot already holds a sum to add to */
};

void accumulator_begin_step(struct accumulator *accumulator);
void accumulator_begin_batch(struct accumulator *accumulator);
/* Puts one parameter's finished gradient in the slot, unless the program has written it there. */
void accumulator_take(struct accumulator *accumulator, const accel_tensor *parameter,
                      const struct leaf_part *part);
void accumulator_end_batch(struct accumulator *accumulator, uint64_t number);
