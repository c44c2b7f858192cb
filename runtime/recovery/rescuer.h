/* Saving after a failure, when the workers cannot talk to each other. Each takes `manifest` over,
 * and must follow saver_stop. */
#pragma once

#include "runtime/recovery/saver.h"

/* In a sharded run, on every survivor that offers the step, before it does. */
int rescuer_leave_shards(struct saver *saver, struct manifest *manifest, struct fault *fault);
/* On the one that is chosen: writes the rest. Node 0's commits it, and another leaves it aside. */
int rescuer_save(struct saver *saver, struct manifest *manifest, struct fault *fault);
