/* MPI or NCCL, as a way to move bytes between any ranks. A transport does no arithmetic, but for
 * the all-reduce that it lends to `training.reduction = fast`. On the host, the workers of one
 * machine need none, since they read each other's buffers where those lie.
 *
 * A transport serves one thread at a time, and several may be busy at once. Every operation returns
 * once it is done, and ends with ACCEL_ERROR_PEER when the launcher ends the group. A "rank" here
 * is an index among the group's members. */
#pragma once

#include "runtime/device/device.h"
#include "runtime/protocol/link.h"

/* All sizes but a broadcast's are multiples of this. */
enum { TRANSPORT_UNIT_BYTES = 64 };
/* The most that one all-gather may hold, over all ranks, unless each rank's part is small. */
enum { LARGEST_ALL_GATHER_BYTES = 8 << 20, SMALL_PART_BYTES = 4 * TRANSPORT_UNIT_BYTES };

/* Between two ranks, transfers are matched in order. */
struct transfer {
    void *data;
    uint64_t bytes;
    int peer;
    bool sending;
};

struct transport {
    const struct transport_ops *ops;
    struct link *link;
    struct device *device;      /* that holds what is transferred; on a GPU, a stream of its own */
    bool needs_training_thread; /* since the program has initialised MPI itself */
    atomic_bool patient;        /* a peer may still be computing, so no deadline holds */
    atomic_bool cancelled; /* set from another thread, to end the present wait and all later ones */
};

struct transport_ops {
    /* In the host's memory. Rank r's part is the r-th of `all`. */
    int (*all_gather)(struct transport *, void *all, uint64_t bytes_each, struct fault *);
    int (*broadcast)(struct transport *, void *data, uint64_t bytes, int root, struct fault *);
    /* In the device's memory, at most one to each peer and one from each. With unequal numbers per
     * peer, NCCL before 2.29.2 can deadlock on several hundred ranks. */
    int (*transfer)(struct transport *, const struct transfer *, size_t count, struct fault *);
    /* Likewise in the device's memory; in place, and in an order of the library's own. */
    int (*all_reduce)(struct transport *, float *values, uint64_t count, struct fault *);
    /* Lets go of the peers at once, since they may be waiting for that. Only `close` may follow. */
    void (*abort)(struct transport *);
    /* `together` if every rank is known to be closing too. False if a thread is stuck in the
     * library, so that nothing which the transport was given may be freed. */
    bool (*close)(struct transport *, bool together);
};

/* Collective. `*transport` is to be closed if it is set, even on failure. */
int mpi_transport_open(struct link *link, struct transport **transport, struct fault *fault);

/* Names one NCCL communicator, and serves once. */
struct nccl_id {
    char bytes[128];
};

/* Loads NCCL, and on rank 0 makes a new id. */
int nccl_prepare(const struct link *link, struct device *gpu, struct nccl_id *id,
                 struct fault *fault);
/* Collective, with rank 0's id. `*transport` is to be closed if it is set, even on failure. */
int nccl_transport_open(struct link *link, struct device *gpu, const struct nccl_id *id,
                        double timeout_s, struct transport **transport, struct fault *fault);
