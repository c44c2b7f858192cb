/* The shape of one worker's exchange of gradients, and all the memory that it needs. Pure, so that
 * it can be checked before anything is allocated, and computed for a job that does not exist. */
#pragma once

#include "runtime/math/ownership.h"
#include "runtime/math/sum_plan.h"

/* How many buckets a worker may have on their way at once. */
enum { RING_SLOTS = 4 };

struct plan_request {
    const struct topology *topology;
    int rank;
    uint64_t floats;        /* of the gradient; a multiple of LANES */
    uint64_t bucket_floats; /* 0 to have it chosen */
    enum dealing dealing;   /* in rounds only if `exact` */
    /* The micro-batches in a step, and in an epoch's last. With `any_window`, any number up to
     * that. */
    uint64_t window, last_window;
    bool any_window;
    bool exact, on_gpu;
    bool overwrites;       /* the program sets its buffers, rather than adding to them */
    bool lends_mean;       /* the program provides the mean's memory */
    uint64_t lent_floats;  /* that it has provided already, for an earlier group */
    bool needs_leaf;       /* the program asks the runtime for somewhere to write a gradient */
    int copies;            /* of each shard; 0 unless the run is sharded */
    uint64_t owned_floats; /* of the gradient, in a sharded run */
};

/* What one stage of the reducer needs. */
struct stage_plan {
    uint64_t part;   /* the most floats that it sums at once */
    uint64_t tile;   /* the floats that go through all the additions together */
    size_t received; /* terms */
    unsigned temporaries;
};

struct exchange_plan {
    struct plan_request of;
    int machine, worker, workers_here;
    uint64_t bucket_floats, buckets;
    size_t most_terms;
    /* The machine's workers read each other's slots in shared memory. */
    bool reads_in_place;
    /* In ranges a slot holds one of the worker's partial sums, and in rounds one bucket of
     * a leaf. */
    unsigned own_slots, most_slots; /* the most among the machine's workers */
    uint64_t slot_floats, slot_stride;
    unsigned levels;       /* of an owner's stack */
    uint64_t spare_floats; /* in rounds, for each bucket's levels that do not fit in the mean */
    uint64_t slice_floats; /* this worker's, of a full bucket */
    uint64_t mean_floats;
    uint64_t chunk_bytes; /* of each shard's new values that travel at a time */
    struct stage_plan within, across;
};

/* In floats, of the device's memory. */
struct footprint {
    uint64_t slots, mean, leaf, levels, within, across, squares, sharing;
};

/* The bytes that the worker sends in a whole step. */
struct traffic {
    double within, across;
};

/* False if out of memory. */
bool plan_exchange(struct exchange_plan *plan, const struct plan_request *request);
struct footprint plan_footprint(const struct exchange_plan *plan);
uint64_t plan_bytes(const struct exchange_plan *plan);
struct traffic plan_traffic(const struct exchange_plan *plan);

static inline bool plan_has_rounds(const struct exchange_plan *plan) {
    return plan->of.dealing == DEALT_IN_ROUNDS;
}

/* The mean then holds only the parameters that this worker owns, end to end. Until the sync its
 * memory has the stack's upper levels. In ranges a slot holds a whole gradient in any case. */
static inline bool plan_has_partial_mean(const struct exchange_plan *plan) {
    return plan_has_rounds(plan) && plan->of.copies > 0;
}

/* Buckets are numbered in the order of their exchange. That is from the gradient's end to its
 * start, as a backward pass finishes them. */
struct range plan_bucket(const struct exchange_plan *plan, uint64_t number);

/* How often the machine's workers hand their terms to the owners. In ranges that is once. */
uint64_t plan_rounds(const struct exchange_plan *plan, uint64_t micro_batches);
/* The additions within the machine, for each round in turn; and those between machines. */
void plan_within(const struct exchange_plan *plan, uint64_t micro_batches, uint64_t round,
                 struct sum_plan *sums);
void plan_across(const struct exchange_plan *plan, uint64_t micro_batches, struct sum_plan *sums);
