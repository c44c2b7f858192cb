/* An NCCL communicator that never blocks. Every wait ends at a deadline, or when the launcher
 * aborts the attempt, and a failure aborts the communicator, which frees the GPU for a rescue. */
#pragma once

#include "runtime/comm/collective.h"
#include "runtime/device/device.h"

struct communicator {
    void *handle; /* NULL for a lone worker, and after a failure */
    struct device *device;
    struct link *link;
    int64_t timeout_ns;
};

/* Between two ranks, transfers are matched in order. */
struct shipment {
    float *data;
    int peer;
    bool sending;
};

/* Collective. Makes a new id, which only this attempt's workers learn. */
int communicator_open(struct communicator *communicator, struct collective *collective,
                      struct fault *fault);
void communicator_close(struct communicator *communicator);

/* Each returns once its work is queued on the stream. Counts are of floats. */
int communicator_ship(struct communicator *communicator, const struct shipment *shipments,
                      size_t number, size_t count, struct fault *fault);
int communicator_gather(struct communicator *communicator, float *all, size_t count_each,
                        struct fault *fault);
int communicator_add_up(struct communicator *communicator, float *data, size_t count,
                        struct fault *fault);
/* Returns once the stream is idle. */
int communicator_finish(struct communicator *communicator, struct fault *fault);
