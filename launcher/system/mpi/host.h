/* Hosts MPI ranks, as Slurm does: the launcher is their PMIx server, and for a program that may
 * use MPICH their PMI server too. Each attempt is a new world, which is what lets an MPI job
 * restart in place. */
#pragma once

#include <uv.h>

#include "config/base/files.h"
#include "launcher/system/mpi/pmi.h"

struct mpi_host;

const struct pmix_plugin *pmix_plugin_load(struct fault *fault);

struct mpi_host *mpi_host_open(uv_loop_t *loop, struct mpi_calls calls);
/* Starts the PMIx server, before the loop runs. PMI works without it. */
int mpi_host_start(struct mpi_host *host, const char *host_name, struct fault *fault);
/* Accepts NULL. */
void mpi_host_close(struct mpi_host *host);
/* Makes the calls that are due now. */
void mpi_host_catch_up(struct mpi_host *host);

/* PMIx's side of a world. Its functions wait for libpmix, so they are for another thread. */
struct mpi_world {
    const struct pmix_plugin *plugin; /* NULL if there is no PMIx server */
    char name[64];
    struct path folder; /* empty unless the world is open */
};

/* The loop's side. It gives `world` its plugin. */
void mpi_host_begin_world(struct mpi_host *host, const struct pmix_world *description,
                          bool offers_pmi, struct mpi_world *world);
/* The current world's, or NULL. */
struct pmi_server *mpi_host_pmi(const struct mpi_host *host);
void mpi_host_finish_fence(struct mpi_host *host, const void *data, size_t size);
void mpi_host_end_world(struct mpi_host *host);

/* Fills in the description's folder. */
int mpi_world_open(struct mpi_world *world, struct pmix_world description, struct fault *fault);
int mpi_world_add_rank(const struct mpi_world *world, int rank, struct environment *own,
                       struct fault *fault);
void mpi_world_close(const struct mpi_world *world);

/* Unsets what mpirun or srun gave this launcher for its own place in their job, lest libpmix and
 * the workers take it for theirs. */
void mpi_forget_outer_job(void);
