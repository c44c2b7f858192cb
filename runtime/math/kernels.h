/* The arithmetic on gradients, compiled once per instruction set. All give the same bits: every
 * operation is a single IEEE one, and the norm's lanes are fixed rather than the vector's width.
 * Counts are multiples of LANES, except for `scale`. An output may be one of the inputs. */
#pragma once

#include "config/base/basics.h"

#include "runtime/math/blocks.h"

struct kernels {
    const char *name;
    void (*add)(float *out, const float *left, const float *right, size_t count);
    /* out = (left + right) / divisor, where `right` may be NULL. Returns the sum of
     * out's squares. */
    double (*mean)(float *out, const float *left, const float *right, float divisor, size_t count);
    void (*scale)(float *out, const float *in, float factor, size_t count);
};

/* What the mean is multiplied by; `clip_norm` is 0 for no clipping. */
float clip_factor(double norm, double clip_norm);

/* Those that this processor can run, the best first; NULL past the last. */
const struct kernels *kernels_available(size_t index);
