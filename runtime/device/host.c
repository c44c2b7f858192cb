#include <stdlib.h>
#include <string.h>

#include "runtime/device/device.h"
#include "runtime/math/convert.h"
#include "runtime/math/kernels.h"

/* The host needs no handle. */
#pragma GCC diagnostic ignored "-Wunused-parameter"
/* NOLINTBEGIN(misc-unused-parameters) */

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

static void widen(struct device *host, float *out, const void *in, accel_type type, uint64_t count,
                  bool adding) {
    (adding ? convert_and_add : convert_to_f32)(out, in, type, count);
}

static void narrow(struct device *host, void *out, const float *in, accel_type type,
                   uint64_t count) {
    convert_from_f32(out, in, type, count);
}

static void add(struct device *host, float *sum, const float *other, uint64_t count) {
    kernels_available(0)->add(sum, sum, other, count);
}

static int wait(struct device *host, struct fault *fault) {
    return 0;
}

static int copy(struct device *host, void *to, const void *from, uint64_t bytes,
                struct fault *fault) {
    if (bytes > 0)
        memcpy(to, from, bytes);
    return 0;
}

static void close_host(struct device *host) {
}

/* NOLINTEND(misc-unused-parameters) */

static const struct device_ops ops = {allocate, release, holds, zero, widen,     narrow,
                                      add,      wait,    copy,  copy, close_host};
struct device host_device = {.ops = &ops};
