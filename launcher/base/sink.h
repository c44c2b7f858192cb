/* Writing that never blocks the loop. A thread drains a queue, in order, to descriptors that stay
 * blocking: they are shared with the user's shell. Callers bound the queue by watching its backlog.
 */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <uv.h>

#include "config/base/buffer.h"

/* The backlogs at which callers wait if they can, and drop if they cannot. */
enum { PAUSE_AT_BYTES = 1024 * 1024, DROP_AT_BYTES = 8 * 1024 * 1024 };

struct sink {
    uv_async_t *wake; /* sent whenever the backlog has shrunk */
    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct buffer queue, in_flight;
    size_t last_piece; /* where the queue's last piece starts */
    size_t backlog;
    int error;        /* the first errno not yet taken; the bytes that met it are dropped */
    int thread_error; /* why the loop has had to write for itself, or 0 */
    _Atomic uint64_t progress;
    atomic_bool closing;
    bool started, held;
    pthread_t thread;
};

/* Something more than a descriptor to write to. Both run on the sink's thread, and return 0 or an
 * errno. */
struct sink_target {
    int (*write)(struct sink_target *target, const char *data, size_t size, struct sink *sink);
    int (*close)(struct sink_target *target, struct sink *sink);
};

void sink_init(struct sink *sink, uv_async_t *wake);
/* Ends the thread. Only for a sink with no backlog. */
void sink_free(struct sink *sink);
/* Gives up the backlog of a sink whose thread is stuck. The sink's memory must stay as it is. */
void sink_abandon(struct sink *sink);

void sink_write(struct sink *sink, int fd, const void *data, size_t size);
void sink_send(struct sink *sink, struct sink_target *target, const void *data, size_t size);
/* These close it after what has been queued for it. */
void sink_close_fd(struct sink *sink, int fd);
void sink_close_target(struct sink *sink, struct sink_target *target);
/* While it is held, the thread takes nothing more from the queue. For the loop's thread alone. */
void sink_hold(struct sink *sink, bool held);

size_t sink_backlog(struct sink *sink);
int sink_take_error(struct sink *sink);
/* A count that grows as long as the thread gets on. */
uint64_t sink_progress(struct sink *sink);

/* For targets. The first writes all of `data` now, and returns 0 or an errno. */
int sink_put(struct sink *sink, int fd, const char *data, size_t size);
void sink_note_progress(struct sink *sink);
