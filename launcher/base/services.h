/* What the process lends to its agent and its coordinator. It holds nothing about the job. */
#pragma once

#include "config/base/clock.h"
#include "launcher/base/errand.h"

/* How often the agent and the coordinator look around. Waking up is most of what an idle launcher
 * costs. */
enum { TICKS_PER_S = 4 };

struct services {
    uv_loop_t *loop;
    struct console *console;
    struct errands *errands;
    int64_t suspended_ns;
};

/* The clock of all deadlines. It stands still during Ctrl-Z. */
static inline int64_t services_now(const struct services *services) {
    return clock_now_ns() - services->suspended_ns;
}

/* Whether `waiting` has been true for `timeout_ns`. `*since_ns` is 0 while it is not. */
static inline bool has_waited(bool waiting, int64_t *since_ns, int64_t timeout_ns, int64_t now) {
    *since_ns = !waiting ? 0 : *since_ns ? *since_ns : now;
    return waiting && now - *since_ns >= timeout_ns;
}
