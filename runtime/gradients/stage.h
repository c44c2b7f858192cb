/* A reduce-scatter and an all-gather among some workers, the members, in the tree's order. The
 * reducer has one stage within its machine and one across machines. Each serves one thread at a
 * time.
 *
 * Every member holds some terms, and owns one part of the floats. It fetches that part of all
 * terms, and adds them up as the stage's sum plan says. */
#pragma once

#include "runtime/comm/transport.h"
#include "runtime/gradients/plan.h"

struct reduce_stage {
    struct device *device;
    struct transport *transport; /* NULL if there is nothing to send */
    struct stage_plan plan;
    struct sum_plan sums;
    int members, own;
    /* The caller sets these three for each stretch of floats: */
    int *ranks;          /* by member */
    struct range *parts; /* by member, from the stretch's start */
    float **operands;    /* by their numbers in the sum plan; stage_fetch sets the terms' */
    float *received;
    struct transfer *transfers;
};

/* Makes the last addition divide as well, on the host. */
struct division {
    float divisor;
    double *squares; /* receives each block's sum of squares */
};

/* `scratch` has room for what the plan receives, and its temporaries. False if out of memory; call
 * stage_free even then. */
bool stage_init(struct reduce_stage *stage, size_t most_terms, float *scratch);
void stage_free(struct reduce_stage *stage);

/* `held` gives, by slot, the start of the stretch in each of this member's terms. */
int stage_fetch(struct reduce_stage *stage, float *const *held, struct fault *fault);
/* Queues the additions on the device. `division` may be NULL. */
void stage_add(struct reduce_stage *stage, const struct division *division);
/* Gives all members each other's parts of the stretch at `values`, and waits for the device. */
int stage_all_gather(struct reduce_stage *stage, float *values, struct fault *fault);
