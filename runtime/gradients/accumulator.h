/* One worker's part of a step's gradient: it hands out buffers, and merges each micro-batch into
 * the partial sums. A slot is one f32 buffer with all parameters end to end. */
#pragma once

#include "runtime/comm/transport.h"
#include "runtime/math/sum_plan.h"
#include "runtime/state/registry.h"

struct accumulator {
    struct registry *registry;
    struct device *device;
    struct transport *transport;
    const struct kernels *kernels;
    bool exact;
    bool overwrites;
    bool any_window; /* any step may be cut short, to any number of micro-batches */
    struct slots slots;
    struct tree_stack stack;
    uint64_t added; /* micro-batches in this step */
    float *leaf;    /* the slot that the open micro-batch goes to */
    bool in_place;  /* that slot already holds a sum to add to */
    uint8_t *given; /* per trainable parameter: whether it got a gradient in this step */
    struct sum_plan plan;
};

/* Allocates for the largest need of any of the run's windows. */
int accumulator_start(struct accumulator *accumulator, const struct order *order,
                      struct fault *fault);
void accumulator_free(struct accumulator *accumulator);

void accumulator_begin_step(struct accumulator *accumulator);
void accumulator_begin_batch(struct accumulator *accumulator);
void *accumulator_buffer(struct accumulator *accumulator, accel_tensor *parameter);
void accumulator_end_batch(struct accumulator *accumulator, uint64_t number, bool empty);

/* Collective, after a gather. Leaves the clipped mean in slot 0, and its norm before clipping. */
int accumulator_reduce(struct accumulator *accumulator, uint64_t micro_batches, float divisor,
                       double clip_norm, double *norm, struct fault *fault);
/* For a step with nothing to apply: leaves a mean of zeros, not each rank's leftovers. */
void accumulator_discard(struct accumulator *accumulator);
const float *accumulator_mean(const struct accumulator *accumulator, const accel_tensor *parameter);
