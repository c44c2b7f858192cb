/* Work that may wait for a disk, a library or a command, done off the event loop.
 *
 * Every errand gets a thread at once, so one that is stuck holds no other up. libuv's own pool has
 * a fixed size, and aborts the process if it cannot get its threads. */
#pragma once

#include "launcher/base/console.h"

/* The first member of a struct that holds all that the work needs. */
struct errand {
    void (*work)(struct errand *errand); /* on another thread */
    void (*done)(struct errand *errand); /* on the loop, and never from inside errand_run */
    /* For `done` alone. An owner that will not wait sets it to NULL, and `done` then only frees. */
    void *owner;
    struct errand *next;
    /* `done` can wait for errands_collect, which spares an idle loop a wake-up. `work` may set it.
     */
    bool can_wait;
};

struct errands;

struct errands *errands_open(uv_loop_t *loop, struct console *console);
void errand_run(struct errands *errands, struct errand *errand);
/* Calls `done` for those that have finished. Due whenever the loop is awake. */
void errands_collect(struct errands *errands);
bool errands_are_done(const struct errands *errands);
/* Only once they are done. */
void errands_close(struct errands *errands);

static inline void errand_abandon(struct errand *errand) {
    if (errand)
        errand->owner = NULL;
}
