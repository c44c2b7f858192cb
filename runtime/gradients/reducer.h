/* The one reducer, for shared memory, MPI and NCCL. Each bucket goes through these steps:
 *
 *   scatter   each of the machine's workers adds its slice of the others' terms to its stack
 *   cross     the slice's owners on all machines finish the tree, and share the sum
 *   gather    the machine's workers give each other their slices; in a sharded run, each keeps
 *             only what it owns
 *
 * In ranges, reducer_finish takes all three. In rounds, the threads of rounds.c have taken what
 * they can by then. The division comes last, since only the sync knows the divisor. */
#pragma once

#include "runtime/comm/group.h"
#include "runtime/gradients/stage.h"
#include "runtime/state/registry.h"

struct reducer {
    const struct exchange_plan *plan;
    const struct registry *registry;
    struct group *group;
    struct device *device; /* the program's */
    struct reduce_stage within, across;
    struct device *own_stream; /* for `within`, if that has no transport to take one from */
    struct barrier barrier;
    uint64_t planned_for; /* micro-batches */
    float *mean;
    float *slots;        /* this worker's; in shared memory the others' lie before and after them */
    float *shared_slots; /* all of those, or NULL */
    float *levels;
    double *squares;      /* of each block of the mean, on the device */
    double *host_squares; /* for a GPU */
    void *memory;         /* all of the above that is this worker's alone */
};

/* Call reducer_free even if it fails. ACCEL_ERROR_MEMORY gives only the reason. */
int reducer_allocate(struct reducer *reducer, struct fault *fault);
/* Collective. Has NCCL make its connections now. It could deadlock if it made them beside a running
 * kernel. */
int reducer_connect(struct reducer *reducer, struct fault *fault);
void reducer_free(struct reducer *reducer);

static inline float *reducer_slot(const struct reducer *reducer, uint64_t slot) {
    return reducer->slots + slot * reducer->plan->slot_stride;
}

/* Before a round's first bucket. */
void reducer_plan_round(struct reducer *reducer, uint64_t micro_batches, uint64_t round);
/* Once every worker of the machine has its part of the round in that slot. */
int reducer_scatter(struct reducer *reducer, uint64_t bucket, uint64_t slot, struct fault *fault);
/* After the bucket's last round. It may run beside the scattering of later buckets. */
int reducer_cross(struct reducer *reducer, uint64_t bucket, struct fault *fault);
/* After the last round too: gathers the bucket now, if nothing has to come before that. */
int reducer_gather_early(struct reducer *reducer, uint64_t bucket, struct fault *fault);

/* Must follow a collective call that every worker entered with all its micro-batches added. Leaves
 * the clipped mean in `mean`, and gives its norm before clipping. `clip_norm` is 0 for
 * no clipping. */
int reducer_finish(struct reducer *reducer, uint64_t micro_batches, float divisor, double clip_norm,
                   double *norm, struct fault *fault);
