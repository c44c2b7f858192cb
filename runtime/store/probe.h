/* Before the first step: whether a save can work, and whether other machines see the same folder.
 */
#pragma once

#include "runtime/store/store.h"

/* On rank 0: writes and syncs a small file in the hidden folder. */
int probe_begin(struct store *store, struct fault *fault);
/* On another machine: whether it can write in that folder too. It makes no folder of its own. */
bool probe_join(const struct store *store);
/* On rank 0, even if probe_begin has failed: renames the folder as a commit would, and removes it.
 * Unless the run `had_folder` for its checkpoints, that goes too, since scripts take it for a sign
 * that there are some. */
int probe_end(const struct store *store, bool had_folder, struct fault *fault);

/* Fails if the disk has no room for `bytes`, or if a file of `largest` bytes is not allowed. */
int probe_room(const struct store *store, uint64_t bytes, uint64_t largest, struct fault *fault);
