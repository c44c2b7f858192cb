/* A checkpoint in memory, ready to be written. */
#pragma once

#include "runtime/store/manifest.h"
#include "runtime/store/safetensors.h"

struct snapshot {
    struct manifest manifest;
    struct buffer tensors[FILE_COUNT]; /* of struct stored_tensor */
    struct buffer owned;               /* of pointers to free with it */
};

/* Takes `memory` over, even if it fails. */
int snapshot_own(struct snapshot *snapshot, void *memory, struct fault *fault);
void snapshot_free(struct snapshot *snapshot);
