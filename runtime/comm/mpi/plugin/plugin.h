/* All that the runtime asks of MPI. It lives in a library of its own, loaded only for a job on
 * several machines. Each call returns once it is done, or as soon as `aborted` is set. Threads may
 * make calls at the same time, each on a communicator of its own. */
#pragma once

#include "runtime/comm/transport.h"

#define NETWORK_PLUGIN_SYMBOL "accel_mpi_plugin"

enum mpi_operation {
    NETWORK_OPEN,       /* gives a new `communicator`, `rank` and `size` */
    NETWORK_ALL_GATHER, /* in place in `data`, `bytes` from each rank */
    NETWORK_BROADCAST,  /* `bytes` of `data`, from `rank` */
    NETWORK_TRANSFER,
    NETWORK_ALL_REDUCE, /* `bytes` of floats, in place, in MPI's own order */
    NETWORK_CLOSE,      /* the first to be opened is closed last, and by the same thread */
};

struct mpi_request {
    enum mpi_operation operation;
    void *data;
    uint64_t bytes;
    int rank, size;
    const struct transfer *transfers;
    size_t transfer_count;
    void *communicator;
    const _Atomic uint32_t *aborted;
    char error[256]; /* empty if it was aborted */
};

struct mpi_plugin {
    /* Whether the program has called MPI_Init itself. */
    bool (*is_programs_own)(void);
    bool (*carry_out)(struct mpi_request *request);
};
