/* Whether a checkpoint's tensors are those that the program has registered. Nothing here waits. */
#pragma once

#include "runtime/state/registry.h"
#include "runtime/store/reader.h"

/* Takes the dotted parts that are keys of `parts` out of the checkpoint's names. */
int matching_ignore_in_names(struct checkpoint *checkpoint, const json_t *parts,
                             struct fault *fault);

/* `rank` matters only for per-worker state. The stored name is not kept. */
bool matching_find(const struct checkpoint *checkpoint, const accel_tensor *tensor, int rank,
                   struct stored_tensor *stored);

/* Refuses unless the checkpoint holds all that this worker has registered. */
int matching_check(const struct checkpoint *checkpoint, const struct registry *registry,
                   int workers, struct fault *fault);
/* Refuses if it holds more, since dropping an optimizer's state would change the result without a
 * sign. The keys of `elsewhere` are the state that other workers have. */
int matching_check_nothing_is_left(const struct checkpoint *checkpoint,
                                   const struct registry *registry, const json_t *elsewhere,
                                   struct fault *fault);
