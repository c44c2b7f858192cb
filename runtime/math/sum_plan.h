/* Finishing the tree: which partial sums the workers hold at a sync, and the order that adds them.
 * Every worker computes the same plan, and any transport can carry it out slice by slice. */
#pragma once

#include "runtime/math/kernels.h"
#include "runtime/math/tree.h"

struct sum_term {
    int rank;
    unsigned slot;   /* which of that rank's buffers */
    unsigned merges; /* additions of the top two partial sums once it is pushed */
};

struct sum_plan {
    uint64_t micro_batches; /* that it was made for */
    struct sum_term *terms;
    size_t count;
};

/* With `exact` off each worker holds one sum, of all its micro-batches. False if out of memory. */
bool sum_plan_make(struct sum_plan *plan, uint64_t micro_batches, int workers, bool exact);
void sum_plan_free(struct sum_plan *plan);

/* The mean of elements [first, first + count) of the terms' buffers, `count` being at most a block.
 * `out` may be among them. Returns the sum of its squares. */
double sum_plan_block(const struct sum_plan *plan, const struct kernels *kernels,
                      const float *const *buffers, size_t first, size_t count, float divisor,
                      float *out);

/* The floats that a rank sums: whole blocks, so that the norm does not depend on the split. */
struct range gradient_slice(size_t floats, int rank, int workers);

/* What the mean is multiplied by; `clip_norm` is 0 for no clipping. */
float clip_factor(double norm, double clip_norm);
