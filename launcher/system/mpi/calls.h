/* What the servers of PMIx and PMI ask of the job. */
#pragma once

#include "launcher/system/mpi/plugin/plugin.h"

/* These run on the loop, and only for the current world. */
struct mpi_calls {
    /* Every node's data is to go to mpi_host_finish_fence. */
    void (*on_fence)(void *context, const void *data, size_t size);
    void (*on_news)(void *context, int rank, enum rank_news news, int status);
    void *context;
};
