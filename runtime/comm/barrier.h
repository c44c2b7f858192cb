/* A barrier among the workers of one machine. One thread of each at a time takes part. */
#pragma once

#include "runtime/protocol/link.h"

/* What the parties to a barrier share. */
struct barrier_counts {
    _Atomic uint64_t arrivals;
    _Atomic uint32_t sleepers;
};

struct barrier {
    const struct link *link;
    struct barrier_counts *counts; /* in shared memory */
    uint64_t entered;              /* how many times */
    atomic_bool cancelled;
};

/* True if this worker was the last to come. Otherwise call barrier_await. */
bool barrier_arrive(struct barrier *barrier);
/* `may_spin` is for a thread that has a processor to itself, unless the workers outnumber those.
 * ACCEL_ERROR_PEER if the launcher ends the group, or the barrier is cancelled. */
int barrier_await(struct barrier *barrier, bool may_spin, struct fault *fault);

static inline int barrier_pass(struct barrier *barrier, bool may_spin, struct fault *fault) {
    return barrier_arrive(barrier) ? 0 : barrier_await(barrier, may_spin, fault);
}

/* From another thread: ends this worker's wait, and all later ones. */
void barrier_cancel(struct barrier *barrier);
