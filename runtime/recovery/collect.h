/* Brings state to a writer that does not have it. Both are collective, and add a part with a copy
 * of the bytes to that writer's snapshot. */
#pragma once

#include "runtime/comm/collective.h"
#include "runtime/state/registry.h"
#include "runtime/store/snapshot.h"

/* To rank 0. */
int collect_per_worker(struct collective *collective, const struct registry *registry,
                       struct snapshot *snapshot, struct fault *fault);
/* From the shard's first owner, whose machine cannot reach the run folder. */
int collect_shard(struct collective *collective, const struct registry *registry,
                  struct snapshot *snapshot, int shard, int writer, struct fault *fault);
