/* What both ends of a connection between launchers go by, in waiting for each other. Pure. */
#pragma once

#include "config/base/basics.h"
#include "config/base/clock.h"

/* Instead of cluster.peer_timeout, once the user will wait no longer. */
#define IMPATIENT_NS (3 * NS_PER_S)
#define FIRST_REMINDER_NS (2 * NS_PER_S)

enum loss { LOST_CLOSED, LOST_FORGED, LOST_SENSELESS, LOST_SILENT, LOST_OFFICE };

/* The time between two pings, and between two heartbeats of a lease. */
static inline int64_t heartbeat_ns(int64_t peer_timeout_ns) {
    return (int64_t)min_u64(NS_PER_S, (uint64_t)peer_timeout_ns / 8);
}

/* Whether this process has been standing still, so that others' silence proves nothing yet. */
static inline bool has_overslept(int64_t *last_tick_ns, int64_t peer_timeout_ns, int64_t now) {
    int64_t gap = now - *last_tick_ns;
    *last_tick_ns = now;
    return gap > NS_PER_S || gap > peer_timeout_ns / 2;
}

/* Whether it is time to say again who is missing. The gaps grow. */
static inline bool reminder_is_due(int64_t waited_ns, int64_t *next_ns) {
    if (waited_ns < FIRST_REMINDER_NS || waited_ns < *next_ns)
        return false;
    *next_ns = 4 * waited_ns;
    return true;
}
