/* Rescues by a worker that is not on node 0. It may have been cut off from a job that has gone on,
 * so it never publishes: it leaves its checkpoint beside the others, under a name that nothing
 * resumes from, and the lock's next holder decides. */
#pragma once

#include "runtime/protocol/link.h"
#include "runtime/store/snapshot.h"

int aside_write(const struct link *link, struct snapshot *snapshot, struct fault *fault);

/* Rank 0, before it chooses a checkpoint. Publishes the furthest one that verifies and that no
 * later attempt has overtaken, and removes those that have been. What goes wrong is only said. */
void aside_adopt(const struct link *link);
