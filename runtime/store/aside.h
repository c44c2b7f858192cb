/* Rescues by a worker that is not on node 0. It may have been cut off from a job that has gone on,
 * so it never publishes: it leaves its checkpoint beside the others, under a name that nothing
 * resumes from, and the lock's next holder decides. */
#pragma once

#include "runtime/store/store.h"

/* In place of store_commit. */
int aside_commit(struct store *store, const struct manifest *manifest, struct fault *fault);

/* Rank 0, before it chooses a checkpoint. Publishes the furthest one that verifies and that no
 * later attempt has overtaken, and removes those that have been. What goes wrong is only said. */
void aside_adopt(const struct store *store);
