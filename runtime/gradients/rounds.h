/* The exchange in rounds, which goes on while the program computes.
 *
 * The program's thread offers each micro-batch's buckets in their fixed order, through a ring of
 * slots. One thread scatters them within the machine, and another takes the last round's across
 * machines. So taking in a slice never waits for its owner's program, and a machine never waits for
 * the network before the sync.
 *
 * A slot is free again once all the machine's workers have offered that bucket. If one of them is
 * in a collective call instead, waiting for this one, the buckets go into extra memory until it is
 * back. */
#pragma once

#include "runtime/gradients/reducer.h"

struct rounds;

/* `*rounds` is to be freed even if it fails. */
int rounds_open(struct reducer *reducer, struct rounds **rounds, struct fault *fault);
/* Ends the threads, in the middle of a step too. These two accept NULL. */
void rounds_stop(struct rounds *rounds);
void rounds_free(struct rounds *rounds);

/* Sets the step going, unless it is already. A worker with no micro-batch must call it too. */
void rounds_begin(struct rounds *rounds, uint64_t micro_batches);
bool rounds_have_begun(const struct rounds *rounds);

/* Waits for room for the next bucket. After an error, every later call gives that too. */
int rounds_claim(struct rounds *rounds, float **room, struct fault *fault);
/* Once the filling of that room is queued on the program's stream. */
void rounds_offer(struct rounds *rounds);

/* Before the sync's collective call: waits until the machine's rounds are scattered. It returns
 * sooner if a peer is in another collective call, so that the mismatch can be reported. */
int rounds_await_machine(struct rounds *rounds, struct fault *fault);
/* After that call: waits for the rest. For a step that all have given up, it first lets the threads
 * run to the end without the buckets that are missing. */
int rounds_end(struct rounds *rounds, struct fault *fault);
