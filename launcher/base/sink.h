/* Writing that never blocks the loop. A thread drains a queue, in order, to descriptors that stay
 * blocking: they are shared with the user's shell. Callers bound the queue by watching its backlog.
 */
#pragma once

#include <pthread.h>
#include <uv.h>

#include "config/base/buffer.h"

struct sink {
    uv_async_t *wake; /* sent whenever the backlog has shrunk */
    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct buffer queue, in_flight;
    size_t last_piece; /* where the queue's last piece starts */
    size_t backlog;
    int error; /* the first errno not yet taken; the bytes that met it are dropped */
    bool closing, started;
    pthread_t thread;
};

void sink_init(struct sink *sink, uv_async_t *wake);
/* Ends the thread. Only for a sink with no backlog. */
void sink_free(struct sink *sink);

void sink_write(struct sink *sink, int fd, const void *data, size_t size);
/* Closes `fd` after what has been queued for it. */
void sink_close_fd(struct sink *sink, int fd);

size_t sink_backlog(struct sink *sink);
int sink_take_error(struct sink *sink);
