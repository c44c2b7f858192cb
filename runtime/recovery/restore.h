/* Gives every worker its starting state. All of these are collective.
 *
 * One worker reads each tensor, checks it, and sends it to the others that need it. The workers
 * that can reach the run folder all read their share at the same time. */
#pragma once

#include "runtime/comm/group.h"
#include "runtime/state/registry.h"
#include "runtime/store/reader.h"

/* Gives the other ranks, in `*shared`, what rank 0 has found: `own`, or NULL for no checkpoint.
 * `checkpoints` is the path of that folder on this machine. Close `*shared` even if it fails. */
int restore_share(const struct checkpoint *own, const char *checkpoints, struct checkpoint *shared,
                  struct collective *collective, struct fault *fault);

/* Refuses unless the checkpoint holds exactly what the workers together have registered. */
int restore_check(const struct checkpoint *checkpoint, const struct registry *registry,
                  struct collective *collective, struct fault *fault);

enum { RESTORE_DAMAGED = 1 };

/* With no checkpoint, it copies rank 0's replicated state instead. After RESTORE_DAMAGED the
 * tensors hold nothing of use, but no `load` function has been called, and another checkpoint may
 * follow. */
int restore_tensors(const struct checkpoint *checkpoint, const struct registry *registry,
                    struct group *group, bool shares_storage, struct fault *fault);
