/* Puts registered tensors into a snapshot, under the names that they are stored by. */
#pragma once

#include "runtime/state/registry.h"
#include "runtime/store/snapshot.h"

enum tensor_file file_of(const accel_tensor *tensor);

/* "rank3/name" for per-worker state, else the tensor's own name. */
struct stored_name {
    char text[LONGEST_TENSOR_NAME + 20];
};
struct stored_name stored_name_of(const accel_tensor *tensor, int rank);

/* `data` must stay as it is until the snapshot has been written. */
int snapshot_refer(struct snapshot *snapshot, const accel_tensor *tensor, int rank,
                   const void *data, uint64_t bytes, struct fault *fault);
/* Keeps a copy of the tensor's present bytes. */
int snapshot_copy(struct snapshot *snapshot, const accel_tensor *tensor, struct fault *fault);
