#include "launcher/base/sink.h"

#include <errno.h>
#include <poll.h>
#include <string.h>
#include <unistd.h>

#include "config/base/thread.h"
#include "launcher/base/support.h"

/* Longer writes would make a slow disk look like one that has stalled. */
enum { LONGEST_WRITE_BYTES = 256 * 1024 };

/* Followed by its bytes. One with none closes its target or descriptor. */
struct piece {
    struct sink_target *target; /* or NULL */
    int64_t fd;
    size_t size;
};

void sink_note_progress(struct sink *sink) {
    sink->progress++;
}

int sink_put(struct sink *sink, int fd, const char *data, size_t size) {
    while (size > 0) {
        ssize_t written = write(fd, data, min_u64(size, LONGEST_WRITE_BYTES));
        sink_note_progress(sink);
        /* Some other program may have made the shared descriptor non-blocking. */
        if (written < 0 && errno == EAGAIN)
            poll(&(struct pollfd){.fd = fd, .events = POLLOUT}, 1, -1);
        else if (written < 0 && errno != EINTR)
            return errno;
        data += written > 0 ? written : 0;
        size -= written > 0 ? (size_t)written : 0;
    }
    return 0;
}

static int carry_out(struct sink *sink, struct piece piece, const char *data) {
    if (piece.target)
        return piece.size > 0 ? piece.target->write(piece.target, data, piece.size, sink)
                              : piece.target->close(piece.target, sink);
    if (piece.size == 0)
        close((int)piece.fd);
    return sink_put(sink, (int)piece.fd, data, piece.size);
}

static int write_pieces(struct sink *sink, const struct buffer *pieces) {
    int first_error = 0;
    for (size_t at = 0; at < pieces->size && !sink->closing;) {
        struct piece piece;
        memcpy(&piece, pieces->data + at, sizeof piece);
        at += sizeof piece;
        int error = carry_out(sink, piece, pieces->data + at);
        sink_note_progress(sink);
        first_error = first_error ? first_error : error;
        at += piece.size;
    }
    return first_error;
}

/* Called and returns with the lock held. */
static void drain_once(struct sink *sink) {
    struct buffer taken = sink->queue;
    sink->queue = sink->in_flight;
    pthread_mutex_unlock(&sink->lock);
    int error = write_pieces(sink, &taken);
    pthread_mutex_lock(&sink->lock);
    sink->backlog -= taken.size;
    sink->error = sink->error ? sink->error : error;
    /* The memory that a stall has taken is not kept for the rest of the job. */
    if (taken.size > DROP_AT_BYTES / 2)
        buffer_free(&taken);
    buffer_truncate(&taken, 0);
    sink->in_flight = taken;
    if (!sink->closing)
        uv_async_send(sink->wake);
}

static void *keep_draining(void *argument) {
    struct sink *sink = argument;
    pthread_mutex_lock(&sink->lock);
    while (!sink->closing) {
        if (sink->queue.size > 0 && !sink->held)
            drain_once(sink);
        else
            pthread_cond_wait(&sink->changed, &sink->lock);
    }
    pthread_mutex_unlock(&sink->lock);
    return NULL;
}

void sink_init(struct sink *sink, uv_async_t *wake) {
    *sink = (struct sink){.wake = wake};
    pthread_mutex_init(&sink->lock, NULL);
    pthread_cond_init(&sink->changed, NULL);
}

static void ask_to_end(struct sink *sink) {
    pthread_mutex_lock(&sink->lock);
    sink->closing = true;
    pthread_cond_signal(&sink->changed);
    pthread_mutex_unlock(&sink->lock);
}

void sink_abandon(struct sink *sink) {
    ask_to_end(sink);
    pthread_detach(sink->thread);
}

void sink_free(struct sink *sink) {
    ask_to_end(sink);
    if (sink->started)
        pthread_join(sink->thread, NULL);
    buffer_free(&sink->queue);
    buffer_free(&sink->in_flight);
    pthread_cond_destroy(&sink->changed);
    pthread_mutex_destroy(&sink->lock);
}

static void enqueue(struct sink *sink, struct sink_target *target, int fd, const void *data,
                    size_t size) {
    struct buffer *queue = &sink->queue;
    pthread_mutex_lock(&sink->lock);
    size_t before = queue->size;
    struct piece piece = {.fd = -1};
    if (queue->size > 0)
        memcpy(&piece, queue->data + sink->last_piece, sizeof piece);
    if (piece.target != target || piece.fd != fd || piece.size == 0 || size == 0) {
        piece = (struct piece){.target = target, .fd = fd};
        sink->last_piece = queue->size;
        must_have(buffer_extend(queue, sizeof piece));
    }
    piece.size += size;
    memcpy(queue->data + sink->last_piece, &piece, sizeof piece);
    memcpy(must_have(buffer_extend(queue, size)), data, size);
    sink->backlog += queue->size - before;

    if (!sink->started) {
        int error = thread_start(&sink->thread, keep_draining, sink);
        sink->started = error == 0;
        sink->thread_error = error ? error : sink->thread_error;
    }
    if (sink->started)
        pthread_cond_signal(&sink->changed);
    else
        drain_once(sink); /* out of threads: better to block than to lose the reason */
    pthread_mutex_unlock(&sink->lock);
}

void sink_write(struct sink *sink, int fd, const void *data, size_t size) {
    if (size > 0)
        enqueue(sink, NULL, fd, data, size);
}

void sink_send(struct sink *sink, struct sink_target *target, const void *data, size_t size) {
    if (size > 0)
        enqueue(sink, target, -1, data, size);
}

void sink_close_fd(struct sink *sink, int fd) {
    enqueue(sink, NULL, fd, "", 0);
}

void sink_close_target(struct sink *sink, struct sink_target *target) {
    enqueue(sink, target, -1, "", 0);
}

void sink_hold(struct sink *sink, bool held) {
    if (sink->held == held)
        return;
    pthread_mutex_lock(&sink->lock);
    sink->held = held;
    pthread_cond_signal(&sink->changed);
    pthread_mutex_unlock(&sink->lock);
}

uint64_t sink_progress(struct sink *sink) {
    return sink->progress;
}

size_t sink_backlog(struct sink *sink) {
    pthread_mutex_lock(&sink->lock);
    size_t backlog = sink->backlog;
    pthread_mutex_unlock(&sink->lock);
    return backlog;
}

int sink_take_error(struct sink *sink) {
    pthread_mutex_lock(&sink->lock);
    int error = sink->error;
    sink->error = 0;
    pthread_mutex_unlock(&sink->lock);
    return error;
}
