/* What rewind, fork and diff share: the checkpoint of a chosen step. */
#pragma once

#include "runtime/store/reader.h"

#define REWOUND_PREFIX "rewound-"

/* Opens the run folder's checkpoint of a step, without verifying it. If there is none, the fault
 * lists those there are.
 */
int chosen_open(struct checkpoint *checkpoint, const char *folder, uint64_t step,
                struct fault *fault);
