/* What rewind and fork share: the checkpoint that the user has chosen, and its metrics. */
#pragma once

#include "runtime/store/reader.h"

#define METRICS_FILE "metrics.jsonl"

/* Opens the run folder's checkpoint of a step, without verifying it. If there is none, the fault
 * lists those there are.
 */
int chosen_open(struct checkpoint *checkpoint, const char *folder, uint64_t step,
                struct fault *fault);

/* Whether the open metrics can have the lines that the checkpoint expects before its own. */
bool metrics_reach(int fd, const struct manifest *manifest);

/* Makes the file `path` of the first `bytes` of `fd` and then `tail`, if any, and syncs it. */
int write_copy(const char *path, int fd, uint64_t bytes, const struct buffer *tail,
               struct fault *fault);
