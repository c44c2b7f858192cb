/* What is checked before the first step, so that a run does not train for hours and then find that
 * it cannot be saved. Either failure is ACCEL_ERROR_CHECKPOINT. */
#pragma once

#include "runtime/recovery/snapshots.h"
#include "runtime/store/store.h"

/* Collective. Tries a save's file operations, and gives all ranks a random `token` and whether
 * every machine can write where rank 0 does. */
int preflight_storage(struct group *group, struct store *store, uint64_t *token, bool *is_shared,
                      struct fault *fault);
/* On rank 0: whether a checkpoint of what is registered would fit. With `has_earlier`, frozen parts
 * may need no room. */
int preflight_room(const struct snapshots *snapshots, const struct store *store, bool has_earlier,
                   struct fault *fault);
