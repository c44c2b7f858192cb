/* Gives every worker its starting state. All of these are collective. */
#pragma once

#include "runtime/recovery/loader.h"

/* Gives the other ranks, in `*shared`, what rank 0 has found: `own`, or NULL for no checkpoint.
 * `checkpoints` is the path of that folder on this machine. Close `*shared` even if it fails. */
int restore_share(const struct checkpoint *own, const char *checkpoints, struct checkpoint *shared,
                  struct collective *collective, struct fault *fault);

/* Refuses unless the checkpoint holds exactly what the workers together have registered. */
int restore_check(const struct checkpoint *checkpoint, const struct registry *registry,
                  struct collective *collective, struct fault *fault);

/* With no checkpoint, it copies rank 0's replicated state instead. It may give RESTORE_DAMAGED. */
int restore_tensors(const struct checkpoint *checkpoint, const struct registry *registry,
                    struct group *group, bool shares_storage, struct fault *fault);
