/* Where tensors lie: the host's memory or a GPU's. The code above this is the same for both.
 *
 * A handle on a GPU queues every operation on one stream, and serves one thread at a time. An
 * operation that fails makes the handle's next `wait`, `read` or `write` fail. */
#pragma once

#include <accel.h>

#include "config/base/fault.h"

struct device {
    const struct device_ops *ops;
    const char *model; /* of a GPU */
};

struct device_ops {
    /* The bytes that can still be had. */
    uint64_t (*available)(struct device *);
    /* Zeroed; NULL if there is no room. */
    void *(*allocate)(struct device *, uint64_t bytes);
    void (*release)(struct device *, void *memory);
    bool (*holds)(struct device *, const void *memory);
    void (*zero)(struct device *, void *memory, uint64_t bytes);
    void (*copy)(struct device *, void *to, const void *from, uint64_t bytes);
    /* With `adding` it adds to `out`. The count is any for this and the next two. */
    void (*widen)(struct device *, float *out, const void *in, accel_type, uint64_t count,
                  bool adding);
    void (*narrow)(struct device *, void *out, const float *in, accel_type, uint64_t count);
    void (*scale)(struct device *, float *values, float factor, uint64_t count);
    /* The count is a multiple of LANES for this and the next, and `out` may be an input. */
    void (*add)(struct device *, float *out, const float *left, const float *right, uint64_t count);
    /* Also leaves the sum of the squares of each block of `out` in `squares`. */
    void (*divide)(struct device *, float *out, const float *in, float divisor, uint64_t count,
                   double *squares);
    /* Adds a digest of the bytes to `*sum`, which lies on the device too. */
    void (*digest)(struct device *, uint64_t *sum, const void *memory, uint64_t bytes,
                   uint64_t seed);
    /* Marks this point in the stream. Another handle's `follow` makes its own stream wait for that
     * point, and uses the mark up. */
    void *(*mark)(struct device *);
    void (*follow)(struct device *, void *mark);
    /* For a mark that nobody will follow. Accepts NULL. */
    void (*forget)(struct device *, void *mark);
    /* These return once all that was queued is done. */
    int (*wait)(struct device *, struct fault *);
    int (*read)(struct device *, void *host, const void *memory, uint64_t bytes, struct fault *);
    int (*write)(struct device *, void *memory, const void *host, uint64_t bytes, struct fault *);
    /* Another handle on the device, with a stream of its own. `*other` is to be closed if it is
     * set, even on failure. */
    int (*open_stream)(struct device *, struct device **other, struct fault *);
    void (*close)(struct device *);
};

extern struct device host_device;

static inline void device_copy(struct device *device, float *out, const float *in, uint64_t count) {
    if (out != in)
        device->ops->widen(device, out, in, ACCEL_F32, count, false);
}

/* A handle makes its GPU the calling thread's current one. These two let a caller put back the one
 * that the program had, or none. Without a driver they do nothing. */
void *gpu_current_context(void);
void gpu_enter_context(void *context);

/* The index of this worker's GPU, once the driver is known to have it; or an error. */
int gpu_choose(struct fault *fault);
/* The GPU that holds `memory`, or for NULL this worker's. `*device` is to be closed if it is set,
 * even on failure. */
int gpu_open(const void *memory, void *stream, struct device **device, struct fault *fault);
