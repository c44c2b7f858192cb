#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"
#include "runtime/device/device.h"
#include "runtime/math/convert.h"
#include "runtime/math/digest.h"
#include "runtime/math/kernels.h"
#include "runtime/store/checksum.h"

/* The host needs no handle. */
#pragma GCC diagnostic ignored "-Wunused-parameter"
/* NOLINTBEGIN(misc-unused-parameters) */

static uint64_t available(struct device *host) {
    return memory_available();
}

static void *allocate(struct device *host, uint64_t bytes) {
    return calloc(bytes + 1, 1);
}

static void release(struct device *host, void *memory) {
    free(memory);
}

static bool holds(struct device *host, const void *memory) {
    return true;
}

static void zero(struct device *host, void *memory, uint64_t bytes) {
    memset(memory, 0, bytes);
}

static void copy(struct device *host, void *to, const void *from, uint64_t bytes) {
    if (bytes > 0)
        memcpy(to, from, bytes);
}

static void widen(struct device *host, float *out, const void *in, accel_type type, uint64_t count,
                  bool adding) {
    (adding ? convert_and_add : convert_to_f32)(out, in, type, count);
}

static void narrow_floats(struct device *host, void *out, const float *in, accel_type type,
                          uint64_t count) {
    convert_from_f32(out, in, type, count);
}

static void scale(struct device *host, float *values, float factor, uint64_t count) {
    kernels_available(0)->scale(values, values, factor, count);
}

static void add(struct device *host, float *out, const float *left, const float *right,
                uint64_t count) {
    kernels_available(0)->add(out, left, right, count);
}

static void divide(struct device *host, float *out, const float *in, float divisor, uint64_t count,
                   double *squares) {
    for (uint64_t at = 0; at < count; at += BLOCK_FLOATS)
        squares[at / BLOCK_FLOATS] = kernels_available(0)->mean(out + at, in + at, NULL, divisor,
                                                                min_u64(BLOCK_FLOATS, count - at));
}

static void digest(struct device *host, uint64_t *sum, const void *memory, uint64_t bytes,
                   uint64_t seed) {
    /* An optimizer may keep a scalar on the host, and after a resume on the GPU. */
    enum { MOST_BYTES_AS_ON_GPU = 64 };
    *sum += bytes <= MOST_BYTES_AS_ON_GPU ? digest_of_lane(memory, bytes, seed, 0, 1)
                                          : XXH3_64bits_withSeed(memory, bytes, seed);
}

static void *mark(struct device *host) {
    return NULL;
}

static void follow(struct device *host, void *point) {
}

static void forget(struct device *host, void *point) {
}

static int wait(struct device *host, struct fault *fault) {
    return 0;
}

static int copy_and_wait(struct device *host, void *to, const void *from, uint64_t bytes,
                         struct fault *fault) {
    copy(host, to, from, bytes);
    return 0;
}

static int open_stream(struct device *host, struct device **other, struct fault *fault) {
    *other = host;
    return 0;
}

static void close_host(struct device *host) {
}

/* NOLINTEND(misc-unused-parameters) */

static const struct device_ops ops = {
    available,     allocate, release,       holds,         zero,        copy,      widen,
    narrow_floats, scale,    add,           divide,        digest,      mark,      follow,
    forget,        wait,     copy_and_wait, copy_and_wait, open_stream, close_host};
struct device host_device = {.ops = &ops};
