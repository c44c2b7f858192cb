/* All that the runtime asks of MPI. It lives in a library of its own, loaded only for a job on
 * several machines. Each call returns once it is done, or as soon as `aborted` is set. */
#pragma once

#include <stdatomic.h>

#include "config/base/basics.h"

#define NETWORK_PLUGIN_SYMBOL "accel_mpi_plugin"

/* MPI counts in int, so gathers count in units of this many bytes. */
enum { NETWORK_UNIT_BYTES = 64 };

enum mpi_operation {
    NETWORK_OPEN,      /* gives `rank` and `size` */
    NETWORK_GATHER,    /* in place: rank r's part is counts[r] units at offsets[r] */
    NETWORK_BROADCAST, /* `bytes` of `data`, from `rank` */
    NETWORK_TRANSFER,
    NETWORK_ADD_UP, /* `bytes` of floats, in place, in MPI's own order */
    NETWORK_CLOSE,
};

/* Whole units. Transfers between the same two ranks are matched in order. */
struct transfer {
    void *data;
    uint64_t bytes;
    int peer;
    bool sending;
};

struct mpi_request {
    enum mpi_operation operation;
    void *data;
    uint64_t bytes;
    int rank, size;
    const int *counts, *offsets;
    const struct transfer *transfers;
    size_t transfer_count;
    const _Atomic uint32_t *aborted;
    char error[256]; /* empty if it was aborted */
};

struct mpi_plugin {
    /* Whether the program has called MPI_Init itself. */
    bool (*is_initialised)(void);
    bool (*carry_out)(struct mpi_request *request);
};
