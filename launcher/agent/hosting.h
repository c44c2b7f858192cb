/* When the job's workers are MPI ranks: for the program's own sake, or because the runtime may need
 * MPI to reach other machines. In the second case a missing MPI is an error only once it does. */
#pragma once

#include "launcher/agent/attempt.h"

int hosting_open(struct agent *agent, struct fault *fault);
/* Begins the loop's side of the attempt's world, and names it for mpi_world_open. */
void hosting_begin_attempt(struct agent *agent, struct pmix_world *description,
                           struct mpi_world *world);
/* May leave a descriptor in `*inherited_fd`, which the worker is to inherit. */
int hosting_add_rank(struct agent *agent, int rank, struct environment *own, int *inherited_fd,
                     struct fault *fault);
void hosting_tick(struct agent *agent);
/* MPI's start has a deadline, cluster.join_timeout, since MPI itself waits for ever for a
 * connection that cannot be made. This finds the workers that are overdue. `excused` if something
 * outside holds them up. */
void hosting_check_start(struct agent *agent, bool excused);
