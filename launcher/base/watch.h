/* Calls back when a descriptor is readable. A watch owns its descriptor. */
#pragma once

#include <stdbool.h>
#include <uv.h>

struct watch {
    uv_poll_t poll;
    int fd;
    void (*on_readable)(void *context);
    void *context;
};

/* The descriptor becomes non-blocking. */
struct watch *watch_start(uv_loop_t *loop, int fd, void (*on_readable)(void *), void *context);
void watch_pause(struct watch *watch, bool paused);
/* Accepts a pointer to NULL, and leaves one. Safe inside the callback. */
void watch_close(struct watch **watch);
