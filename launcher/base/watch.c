#include "launcher/base/watch.h"

#include <stdlib.h>
#include <unistd.h>

#include "launcher/base/support.h"

static void on_poll(uv_poll_t *poll, int status, int events) {
    (void)events;
    struct watch *watch = poll->data;
    /* libuv stops watching after an error, but a read may still have something to find. */
    if (status < 0)
        watch_pause(watch, false);
    watch->on_readable(watch->context);
}

struct watch *watch_start(uv_loop_t *loop, int fd, void (*on_readable)(void *), void *context) {
    struct watch *watch = allocate(1, sizeof *watch);
    *watch = (struct watch){.fd = fd, .on_readable = on_readable, .context = context};
    /* With a pipe or socket that is new to the loop, only a lack of memory makes this fail. */
    must_have(uv_poll_init(loop, &watch->poll, fd) == 0 ? watch : NULL);
    watch->poll.data = watch;
    watch_pause(watch, false);
    return watch;
}

void watch_pause(struct watch *watch, bool paused) {
    if (paused)
        uv_poll_stop(&watch->poll);
    else
        uv_poll_start(&watch->poll, UV_READABLE, on_poll);
}

static void free_watch(uv_handle_t *handle) {
    free(handle->data);
}

void watch_close(struct watch **watch) {
    if (!*watch)
        return;
    uv_close((uv_handle_t *)&(*watch)->poll, free_watch);
    close((*watch)->fd);
    *watch = NULL;
}
