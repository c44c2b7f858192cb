/* Hosts the ranks of MPICH and its relatives, which speak version 1 of PMI where Open MPI speaks
 * PMIx. Without an answer, most of them would each run as rank 0 of 1.
 *
 * Every rank inherits a socket, over which it sends a line and waits for the reply. The ranks put
 * their addresses into a table, and a barrier gives every node the entries of all. */
#pragma once

#include <uv.h>

#include "launcher/base/environment.h"
#include "launcher/system/mpi/calls.h"

/* One attempt's. */
struct pmi_server;

struct pmi_server *pmi_open(uv_loop_t *loop, const struct pmix_world *world,
                            struct mpi_calls calls);
/* Returns the descriptor that the rank is to inherit, or -1 with errno set. */
int pmi_add_rank(struct pmi_server *server, int rank, struct environment *own);

/* These accept NULL. */
/* Makes the calls that are due now. */
void pmi_catch_up(struct pmi_server *server);
/* `data` is every node's, end to end. False if no barrier is waiting for it. */
bool pmi_finish_barrier(struct pmi_server *server, const char *data, size_t size);
void pmi_close(struct pmi_server *server);
