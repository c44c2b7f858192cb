/* One worker's gradients, from the program's backward pass to the step's mean. This is all of the
 * folder that the calls of accel.h use. */
#pragma once

#include "runtime/gradients/accumulator.h"
#include "runtime/gradients/packer.h"
#include "runtime/gradients/sharing.h"
#include "runtime/state/digester.h"

/* What becomes of a micro-batch's gradient. */
struct batch_use {
    struct digester *digester; /* whose first sum gets its digest; or NULL */
    bool is_dropped;           /* rather than summed; only a worker's first in a step can be */
};

struct gradients {
    const struct registry *registry;
    struct exchange_plan plan;
    struct reducer reducer;
    struct sharing sharing;         /* in a sharded run */
    struct accumulator accumulator; /* in ranges */
    struct packer packer;           /* in rounds, as are the next two */
    struct rounds *rounds;
    float *leaf;             /* where a program that asks for buffers writes */
    struct leaf_part *parts; /* of the open micro-batch, by trainable parameter */
    bool has_taken_values;   /* of the open micro-batch */
    struct batch_use use;    /* likewise */
    uint8_t *given;          /* by trainable parameter: whether it got a gradient in this step */
    uint64_t micro_batches;
};

/* Counts all the memory, refuses if it is not there, and allocates it. The group must be connected.
 * Collective. Sets the group's `gradients`, which is to be freed even if it fails. */
int gradients_open(struct group *group, const struct registry *registry, struct device *device,
                   const struct plan_request *request, struct fault *fault);
/* Ends the exchange in the middle of a step. These three accept NULL. */
void gradients_stop(struct gradients *gradients);
void gradients_free(struct gradients *gradients);
/* Likewise, once no worker uses them any more, and gives the memory that they share back too. */
void gradients_retire(struct gradients *gradients);

/* It may be called again, with another number, until gradients_engage. */
void gradients_begin_step(struct gradients *gradients, uint64_t micro_batches);
/* From here on the worker takes in the others' gradients, whether or not it has any of its own. */
void gradients_engage(struct gradients *gradients);

void gradients_begin_batch(struct gradients *gradients, struct batch_use use);
/* Where the program writes the parameter's gradient. */
void *gradients_buffer(struct gradients *gradients, const accel_tensor *parameter);
/* That buffer will not change again. With `is_void` it counts as never having been asked for. */
void gradients_finish_part(struct gradients *gradients, const accel_tensor *parameter,
                           bool is_void);
/* In place of those two, for a gradient that lies in the program's memory. */
void gradients_take_part(struct gradients *gradients, const accel_tensor *parameter,
                         struct leaf_part part);
/* Lets final parts leave. After an error, gradients_end_batch gives that too. */
int gradients_send(struct gradients *gradients, struct fault *fault);
/* The final parts from this parameter on are no longer read. */
size_t gradients_first_sent(const struct gradients *gradients);
int gradients_end_batch(struct gradients *gradients, uint64_t number, bool is_void,
                        struct fault *fault);

/* Before the sync's collective call. */
int gradients_await_machine(struct gradients *gradients, struct fault *fault);
/* After it, on all ranks. Leaves the clipped mean, and gives its norm before clipping. */
int gradients_reduce(struct gradients *gradients, float divisor, double clip_norm, double *norm,
                     struct fault *fault);
/* Likewise for a step with nothing to apply: leaves a mean of zeros, not each rank's leftovers. */
int gradients_discard(struct gradients *gradients, struct fault *fault);
/* Once all ranks are known to have left the step without a sync. */
int gradients_give_up(struct gradients *gradients, struct fault *fault);

/* For a parameter that this worker owns. */
static inline uint64_t gradients_place_in_mean(const struct gradients *gradients,
                                               const accel_tensor *parameter) {
    return plan_has_partial_mean(&gradients->plan) ? parameter->gradient.owned_offset
                                                   : parameter->gradient.offset;
}

static inline float *gradients_mean(const struct gradients *gradients,
                                    const accel_tensor *parameter) {
    return gradients->reducer.mean + gradients_place_in_mean(gradients, parameter);
}
