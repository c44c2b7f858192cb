/* The step in progress. All of it but its arrays is set anew when a step begins. */
#pragma once

#include "config/base/buffer.h"
#include "runtime/math/dealing.h"

/* What a micro-batch adds to its step, besides the gradient. */
struct leaf {
    double loss, weight;
    uint64_t items;   /* of the order */
    uint64_t samples; /* the same, unless the program has counted them */
};

/* Among whom the micro-batches are dealt. */
struct dealt {
    uint32_t group;
    int index; /* this worker's */
    struct topology topology;
};

/* What the exchange has found, until the sync shows it to the program. */
struct sums {
    double loss, weight, gradient_norm;
    uint64_t items, samples;
    uint64_t balance; /* 0 if the replicas agree */
    bool has_mean;
    /* Of a stream: */
    bool ended;
    uint64_t first_short, last_with_items; /* micro-batches */
};

struct step {
    accel_step facts; /* as the program sees them */
    struct window window;
    struct cursor next; /* the run's place after this step; set by the sync */
    struct dealt dealt; /* which holds for the later steps too, until the members change */
    bool is_prepared;   /* for this try at its micro-batches */
    bool is_exchanged;
    bool began_with_own_call; /* a collective one of the program's */
    struct sums sums;
    struct buffer logged_before; /* the micro-batches, for another try at those */
    struct share share;          /* this worker's micro-batches */
    bool repeats_first;          /* before those it computes another's, for an audit */
    uint64_t taken;              /* how many of all these have been handed out */
    struct leaf *leaves;         /* one for each of them */
    uint64_t audited_gradient;   /* the digest of the first, in a step with an audit */
    uint64_t *opinions;          /* on that, by member */
    double *losses, *weights;    /* everyone's */
    uint64_t place;              /* for the logbook */
    bool owes_update;        /* in a sharded run, from the sync until the new values are shared */
    struct buffer own_rates; /* of double, if the program has set them */
    accel_batch batch, peeked;
    uint64_t *indices, *peeked_indices;
};

/* Makes room for any step of the order. False if memory runs out; call step_free even then. */
bool step_init(struct step *step, const struct order *order, const struct topology *whole);
void step_free(struct step *step);

static inline uint64_t step_batches_in_all(const struct step *step) {
    return step->repeats_first + step->share.count;
}

static inline bool step_has_batches_left(const struct step *step) {
    return step->taken < step_batches_in_all(step);
}

static inline struct leaf *step_open_leaf(struct step *step) {
    return &step->leaves[step->taken - 1];
}
