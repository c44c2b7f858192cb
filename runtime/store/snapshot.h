/* The files of a checkpoint that one worker is to write, as they lie in memory. */
#pragma once

#include "runtime/store/parts.h"
#include "runtime/store/safetensors.h"

struct part {
    struct part_name name;
    struct buffer tensors; /* of struct stored_tensor */
    struct buffer text;    /* in their place, for PART_TEXT */
    bool is_frozen;        /* so an earlier checkpoint is likely to have the same bytes */
};

struct snapshot {
    struct buffer parts; /* of struct part */
    struct buffer owned; /* of pointers to free with it */
};

/* NULL if memory runs out. It is valid until the next is added. */
struct part *snapshot_add(struct snapshot *snapshot, struct part_name name);
/* Takes `memory` over, even if it fails. */
int snapshot_own(struct snapshot *snapshot, void *memory, struct fault *fault);
uint64_t snapshot_bytes(const struct snapshot *snapshot);
void snapshot_free(struct snapshot *snapshot);

static inline size_t snapshot_count(const struct snapshot *snapshot) {
    return snapshot->parts.size / sizeof(struct part);
}

static inline struct part *snapshot_part(const struct snapshot *snapshot, size_t index) {
    return (struct part *)snapshot->parts.data + index;
}

static inline size_t part_count(const struct part *part) {
    return part->tensors.size / sizeof(struct stored_tensor);
}

static inline struct stored_tensor *part_tensors(const struct part *part) {
    return (struct stored_tensor *)part->tensors.data;
}

/* Of its tensors alone. */
uint64_t part_bytes(const struct part *part);
