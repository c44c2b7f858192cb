/* How bytes and gradients move between workers. Every operation but `reserve` is collective, and
 * ends with ACCEL_ERROR_PEER when the attempt is aborted. */
#pragma once

#include "config/base/buffer.h"
#include "runtime/comm/machine.h"
#include "runtime/math/sum_plan.h"

/* Every rank's bytes. Each part starts at a multiple of 8. */
struct gathered {
    struct buffer bytes;
    uint64_t *sizes, *offsets; /* per rank */
};

/* A worker's gradient buffers. */
struct slots {
    size_t floats;        /* in each; a multiple of LANES */
    unsigned own, most;   /* how many this worker uses, and the most that any does */
    size_t foreign_terms; /* in exact mode, the most partial sums that the others hold at a sync */
    float *first;         /* set by `reserve` */
    size_t stride;        /* likewise */
};

struct reduction {
    const struct sum_plan *plan;
    const struct kernels *kernels;
    bool exact; /* otherwise the transport may use an order of its own */
    float divisor;
    double clip_norm;
};

struct transport {
    const struct transport_ops *ops;
    struct link *link;
};

struct transport_ops {
    /* Sizes may differ. A rank that passes no `all` receives nothing. */
    int (*gather)(struct transport *, const void *data, uint64_t size, struct gathered *all,
                  struct fault *);
    int (*broadcast)(struct transport *, void *data, uint64_t size, int root, struct fault *);
    int (*reserve)(struct transport *, struct slots *, struct fault *);
    /* Must follow a gather that every worker entered with its slots complete. Leaves the clipped
     * mean in each worker's slot 0. */
    int (*reduce)(struct transport *, const struct reduction *, double *norm, struct fault *);
    /* `together` if every rank is known to be closing too. */
    void (*close)(struct transport *, bool together);
    /* Optional: lets go of the peers at once, since they may be waiting for that. */
    void (*abort)(struct transport *);
};

/* Between the workers of one machine. */
int shm_transport_open(struct machine *machine, struct transport **transport, struct fault *fault);

/* Between machines. `*transport` is to be closed even if it fails. */
int mpi_transport_open(struct link *link, struct transport **transport, struct fault *fault);

/* Between GPUs, for gradients alone: it has no gather or broadcast, and starts through
 * `collective`. Collective. `*transport` is to be closed if it is set. */
struct device;
struct collective;
int nccl_transport_open(struct device *device, struct collective *collective, double timeout_s,
                        struct transport **transport, struct fault *fault);

static inline const void *gathered_part(const struct gathered *all, int rank) {
    return all->bytes.data + all->offsets[rank];
}

/* Makes room for parts of the `sizes` that have been filled in. */
bool gathered_arrange(struct gathered *all, int workers);
bool gathered_init(struct gathered *all, int workers);
void gathered_free(struct gathered *all);
