/* One worker reads each tensor, checks it, and sends it to the others that need it. The workers
 * that can reach the run folder all read their share at the same time. */
#pragma once

#include "runtime/comm/group.h"
#include "runtime/state/registry.h"
#include "runtime/store/reader.h"

/* After this the tensors hold nothing of use, but no `load` function has been called, and another
 * checkpoint may follow. */
enum { RESTORE_DAMAGED = 1 };

/* Collective. `owners` gives, by name, the first owner of each tensor that is in a shard. The ranks
 * below `readers` can reach the checkpoint. With none, rank 0's replicated state is copied. */
int loader_run(const struct checkpoint *checkpoint, const struct registry *registry, json_t *owners,
               struct group *group, int readers, struct fault *fault);
