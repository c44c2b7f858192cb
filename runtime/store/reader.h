/* Opening a checkpoint: every byte is checked against the manifest before any is used. */
#pragma once

#include <stdatomic.h>

#include "runtime/store/listing.h"
#include "runtime/store/safetensors.h"

struct checkpoint {
    struct path path;
    struct manifest manifest;
    int fds[FILE_COUNT];
    struct catalog catalogs[FILE_COUNT];
    _Atomic uint64_t *progress; /* grows as bytes are read, so that a slow disk is no hang */
};

enum { CHECKPOINT_DAMAGED = -1, CHECKPOINT_UNREADABLE = -2 };

/* On failure the fault says what is wrong with it, and there is nothing to close. */
int checkpoint_open(struct checkpoint *checkpoint, const char *path, _Atomic uint64_t *progress,
                    struct fault *fault);
void checkpoint_close(struct checkpoint *checkpoint);

int checkpoint_read(const struct checkpoint *checkpoint, enum tensor_file file,
                    const struct stored_tensor *tensor, void *data, struct fault *fault);
