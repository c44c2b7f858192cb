/* A supervisor to which a story tells one event at a time. Each file that includes this has its
 * own. */
#pragma once

#include "config/base/clock.h"
#include "launcher/policy/supervisor.h"

#define GRACE_NS (10 * NS_PER_S)

static struct supervisor supervisor;
static int64_t now;

static inline void tell(enum event_kind kind, int rank, int code, uint64_t step) {
    buffer_truncate(&supervisor.actions, 0);
    supervisor_handle(&supervisor, (struct event){kind, rank, code, step}, now);
}

/* Whether the last event led to this action. */
static inline bool asked(enum action_kind kind, int rank, int code) {
    const struct action *actions = (const struct action *)supervisor.actions.data;
    for (size_t i = 0; i < supervisor.actions.size / sizeof *actions; i++)
        if (actions[i].kind == kind && actions[i].rank == rank && actions[i].code == code)
            return true;
    return false;
}

static inline void end(void) {
    supervisor_free(&supervisor);
}
