/* Makes the MPI calls on a thread of their own. When a peer dies, Open MPI may never return from
 * one, and the training thread must stay free to rescue. A program that uses MPI itself decides
 * which thread may call it, so there the calls are made directly. */
#pragma once

#include "runtime/comm/mpi/plugin/plugin.h"
#include "runtime/protocol/link.h"

struct proxy;

int proxy_start(struct link *link, struct proxy **proxy, struct fault *fault);
/* Counts as a collective, and as waiting. */
int proxy_send(struct proxy *proxy, struct mpi_request *request, struct fault *fault);
/* False if the thread is stuck in MPI, so that nothing which it was given may be freed. */
bool proxy_stop(struct proxy *proxy);
