/* Frozen parts, which are hard-linked from an earlier checkpoint while their bytes are the same.
 *
 * Checkpoints that follow each other never share a file. So there are two copies on the disk, used
 * in turn, and damage to one of them leaves a sound checkpoint. */
#pragma once

#include "runtime/store/store.h"

/* Into the hidden folder. False if the part has to be written. */
bool reuse_part(const struct store *store, const struct listing *earlier, struct part *part,
                enum checkpoint_kind kind, json_t *files);
