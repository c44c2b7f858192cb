/* Hosts MPI ranks, as Slurm does: the launcher is their PMIx server, and for a program that may
 * use MPICH their PMI server too. Each attempt is a new world, which is what lets an MPI job
 * restart in place. */
#pragma once

#include <pthread.h>
#include <uv.h>

#include "config/base/files.h"
#include "launcher/system/mpi/pmi.h"

struct mpi_host {
    const struct pmix_plugin *plugin; /* NULL if it is not running */
    struct mpi_calls calls;
    struct path folder, world_folder;
    char world[64]; /* empty between attempts */
    struct fence *fence;
    struct pmi_server *pmi; /* or NULL; it does not need the plugin */
    uv_async_t wake;
    pthread_mutex_t lock;
    struct buffer inbox; /* from PMIx's thread */
};

const struct pmix_plugin *pmix_plugin_load(struct fault *fault);

int mpi_host_start(struct mpi_host *host, uv_loop_t *loop, const char *host_name,
                   struct mpi_calls calls, struct fault *fault);
void mpi_host_stop(struct mpi_host *host);
/* Makes the calls that are due now. */
void mpi_host_catch_up(struct mpi_host *host);

/* Fills in the world's folder. */
int mpi_host_begin_world(struct mpi_host *host, struct pmix_world world, struct fault *fault);
int mpi_host_add_rank(struct mpi_host *host, int rank, struct environment *own,
                      struct fault *fault);
void mpi_host_finish_fence(struct mpi_host *host, const void *data, size_t size);
void mpi_host_end_world(struct mpi_host *host);

/* Unsets what mpirun or srun gave this launcher for its own place in their job, lest libpmix and
 * the workers take it for theirs. */
void mpi_forget_outer_job(void);
