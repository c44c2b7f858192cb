#include "launcher/base/sink.h"

#include <errno.h>
#include <poll.h>
#include <string.h>
#include <unistd.h>

#include "config/base/thread.h"
#include "launcher/base/support.h"

/* Followed by its bytes. One with none closes the descriptor. */
struct piece {
    int64_t fd;
    size_t size;
};

/* Returns 0 or an errno. */
static int write_fully(int fd, const char *data, size_t size) {
    while (size > 0) {
        ssize_t written = write(fd, data, size);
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

static int write_pieces(const struct buffer *pieces) {
    int first_error = 0;
    for (size_t at = 0; at < pieces->size;) {
        struct piece piece;
        memcpy(&piece, pieces->data + at, sizeof piece);
        at += sizeof piece;
        int error = write_fully((int)piece.fd, pieces->data + at, piece.size);
        if (piece.size == 0)
            close((int)piece.fd);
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
    int error = write_pieces(&taken);
    pthread_mutex_lock(&sink->lock);
    sink->backlog -= taken.size;
    sink->error = sink->error ? sink->error : error;
    buffer_truncate(&taken, 0);
    sink->in_flight = taken;
    uv_async_send(sink->wake);
}

static void *keep_draining(void *argument) {
    struct sink *sink = argument;
    pthread_mutex_lock(&sink->lock);
    while (!sink->closing) {
        if (sink->queue.size > 0)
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

void sink_free(struct sink *sink) {
    pthread_mutex_lock(&sink->lock);
    sink->closing = true;
    pthread_cond_signal(&sink->changed);
    pthread_mutex_unlock(&sink->lock);
    if (sink->started)
        pthread_join(sink->thread, NULL);
    buffer_free(&sink->queue);
    buffer_free(&sink->in_flight);
    pthread_cond_destroy(&sink->changed);
    pthread_mutex_destroy(&sink->lock);
}

static void enqueue(struct sink *sink, int fd, const void *data, size_t size) {
    struct buffer *queue = &sink->queue;
    pthread_mutex_lock(&sink->lock);
    size_t before = queue->size;
    struct piece piece = {.fd = -1};
    if (queue->size > 0)
        memcpy(&piece, queue->data + sink->last_piece, sizeof piece);
    if (piece.fd != fd || piece.size == 0 || size == 0) {
        piece = (struct piece){.fd = fd};
        sink->last_piece = queue->size;
        must_have(buffer_extend(queue, sizeof piece));
    }
    piece.size += size;
    memcpy(queue->data + sink->last_piece, &piece, sizeof piece);
    memcpy(must_have(buffer_extend(queue, size)), data, size);
    sink->backlog += queue->size - before;

    if (!sink->started)
        sink->started = thread_start(&sink->thread, keep_draining, sink) == 0;
    if (sink->started)
        pthread_cond_signal(&sink->changed);
    else
        drain_once(sink); /* out of threads: better to block than to lose the reason */
    pthread_mutex_unlock(&sink->lock);
}

void sink_write(struct sink *sink, int fd, const void *data, size_t size) {
    if (size > 0)
        enqueue(sink, fd, data, size);
}

void sink_close_fd(struct sink *sink, int fd) {
    enqueue(sink, fd, "", 0);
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
