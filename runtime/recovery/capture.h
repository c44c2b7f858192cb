/* Registered tensors as a checkpoint has them: their parts, their names, and where their bytes lie.
 */
#pragma once

#include "runtime/state/registry.h"
#include "runtime/store/snapshot.h"

enum part_kind kind_of(const accel_tensor *tensor);

/* "rank3/name" for per-worker state, else the tensor's own name. */
struct stored_name {
    char text[LONGEST_TENSOR_NAME + 20];
};
struct stored_name stored_name_of(const accel_tensor *tensor, int rank);

/* The tensor's own memory, for copying from it or to it. */
struct place source_of(const accel_tensor *tensor);
struct place target_of(const accel_tensor *tensor);

/* Adds a tensor, whose bytes must stay as they are until the snapshot has been written. */
int part_refer(struct part *part, struct stored_tensor stored, struct fault *fault);
/* Likewise, by a name that the snapshot keeps a copy of. */
int part_refer_as(struct snapshot *snapshot, struct part *part, const char *name,
                  struct stored_tensor stored, struct fault *fault);
/* Adds the tensor's own memory; or a copy, if it is opaque or `copies` is set. */
int part_capture(struct snapshot *snapshot, struct part *part, const accel_tensor *tensor,
                 bool copies, struct fault *fault);

/* `bytes` is the size of an opaque tensor's present value. */
struct stored_tensor stored_as(const accel_tensor *tensor, struct place place, uint64_t bytes);
