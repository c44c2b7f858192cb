/* Saving without all the ranks: after a failure, or while one is absent. Nothing here waits for
 * another worker. Each call takes `manifest` over, and must follow saver_stop. */
#pragma once

#include "runtime/recovery/saver.h"

/* On rank 0, while nobody leaves any: removes the shards of a save that was cut short. */
void rescuer_forget_shards(struct saver *saver);
/* In a sharded run, on every survivor that has the step, before the next call. */
int rescuer_leave_shards(struct saver *saver, struct manifest *manifest, struct fault *fault);
/* On one of them: writes the rest. Node 0's commits it, and another leaves it aside. `name` is that
 * of a named checkpoint, or NULL. */
int rescuer_save(struct saver *saver, struct manifest *manifest, const char *name,
                 struct fault *fault);
