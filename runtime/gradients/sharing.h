/* In a sharded run, gives every worker the values that only each parameter's owners have.
 *
 * A shard's parameters count as one string of bytes, and in each turn a chunk of every shard
 * travels. Each machine has one relay for a shard: an owner if it has one, and otherwise a worker
 * who gets the chunk from the first owner. So a chunk reaches a machine at most once. The relays
 * then pass their chunks on within the machine. */
#pragma once

#include "runtime/gradients/reducer.h"

struct route;

struct sharing {
    struct reducer *reducer;
    struct route *routes; /* by shard */
    size_t *order;        /* the trainable parameters, shard after shard */
    struct range *parts;  /* by the machine's worker: the floats of `chunks` that it relays */
    struct transfer *transfers;
    char *chunks;
};

/* Call sharing_free even if it fails. ACCEL_ERROR_MEMORY gives only the reason. */
int sharing_open(struct sharing *sharing, struct reducer *reducer, struct fault *fault);
void sharing_free(struct sharing *sharing);

/* Shares the parameters' values; or f32 arrays of their sizes, if `floats` has one for each. It
 * must follow a collective call that every worker entered with its device idle. */
int sharing_run(struct sharing *sharing, float *const *floats, struct fault *fault);
