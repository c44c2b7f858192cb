/* Keeps a connection to the PMIx server's port from holding libpmix up.
 *
 * libpmix reads each new connection's greeting on its one working thread, with no deadline, and any
 * local program can connect. Two things guard against one that sends no whole greeting:
 *
 * - The kernel is told to keep a connection back until it has sent something. A real rank sends its
 *   greeting in one piece, so libpmix never waits for one, even if it is stopped for a long while
 *   just after it has connected.
 * - A thread looks once a second whether libpmix sleeps in a read of a connection that is more
 *   than half a second old, and shuts that connection down. */
#pragma once

#include <sys/types.h>

#include "config/base/basics.h"

enum { MOST_THREADS = 256 };

struct thread_list {
    size_t count;
    pid_t ids[MOST_THREADS];
};

/* This process's threads. */
void port_guard_list_threads(struct thread_list *threads);
/* Once, when the server listens. libpmix's threads are among those that are not in `earlier`. The
 * guard lasts as long as the process. Returns 0 or an errno. */
int port_guard_start(int port, const struct thread_list *earlier);
