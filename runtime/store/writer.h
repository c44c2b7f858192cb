/* Writes a snapshot's files into an empty folder, and syncs each. */
#pragma once

#include <stdatomic.h>

#include "runtime/store/snapshot.h"

/* Fills in the manifest's `files`. `progress` grows as bytes are written. */
int write_snapshot(struct snapshot *snapshot, const char *folder, _Atomic uint64_t *progress,
                   struct fault *fault);
