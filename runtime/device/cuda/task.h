/* The argument of the runtime's one kernel. */
#pragma once

#include <accel.h>

#define KERNEL_NAME "accel_kernel"

/* What is done for each i below `count`. */
enum operation {
    OP_WIDEN,      /* out[i] = in[i], from `type` */
    OP_ACCUMULATE, /* out[i] += in[i], likewise */
    OP_NARROW,     /* out[i] = in[i], to `type` */
    OP_ADD,        /* out[i] = in[i] + other[i] */
    OP_DIVIDE,     /* out[i] = in[i] / number */
    OP_SCALE,      /* out[i] = in[i] * number */
    OP_SQUARES,    /* out[i], a double, is the sum of the squares in block i of in's `floats` */
    OP_DIGEST,     /* *out += the digests of the words i, i + count, ... among in's `bytes` */
};

struct task {
    enum operation operation;
    void *out;
    const void *in;
    uint64_t count;
    accel_type type;
    float number;
    const float *other;
    uint64_t floats;
    uint64_t bytes, seed;
};
