/* Which worker computes which micro-batch. The result does not depend on it, so it is chosen to
 * save memory and traffic. All pure.
 *
 * Each machine takes a contiguous range of a step's micro-batches, so that it can sum them before
 * it sends anything. Under either dealing a worker gets the same number of them. */
#pragma once

#include "runtime/math/cursor.h"

/* A machine's ranks are consecutive. */
struct topology {
    int machines;
    const int *firsts; /* each machine's first rank, and then the number of workers */
};

enum dealing {
    DEALT_IN_RANGES, /* each worker takes a contiguous part of its machine's range */
    DEALT_IN_ROUNDS, /* worker w of the machine's L takes the range's rL + w in round r */
};

/* A worker's micro-batches are first, first + stride, and so on. */
struct share {
    uint64_t first, stride, count;
};

static inline int topology_workers(const struct topology *topology) {
    return topology->firsts[topology->machines];
}

static inline int topology_workers_on(const struct topology *topology, int machine) {
    return topology->firsts[machine + 1] - topology->firsts[machine];
}

int topology_machine_of(const struct topology *topology, int rank);

struct range dealt_to_machine(const struct topology *topology, uint64_t micro_batches, int machine);
struct share dealt_to_rank(const struct topology *topology, enum dealing dealing,
                           uint64_t micro_batches, int rank);

static inline uint64_t share_at(struct share share, uint64_t index) {
    return share.first + index * share.stride;
}

/* The part of the workers' time for micro-batches in which they have none, if all take as long. */
double idle_fraction(uint64_t micro_batches, int workers);
