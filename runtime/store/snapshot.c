#include "runtime/store/snapshot.h"

#include <stdlib.h>

#include "runtime/protocol/result.h"

struct part *snapshot_add(struct snapshot *snapshot, struct part_name name) {
    struct part *part = buffer_extend(&snapshot->parts, sizeof *part);
    if (part)
        *part = (struct part){.name = name};
    return part;
}

uint64_t part_bytes(const struct part *part) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < part_count(part); i++)
        bytes += part_tensors(part)[i].bytes;
    return bytes;
}

uint64_t snapshot_bytes(const struct snapshot *snapshot) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < snapshot_count(snapshot); i++)
        bytes += part_bytes(snapshot_part(snapshot, i));
    return bytes;
}

int snapshot_own(struct snapshot *snapshot, void *memory, struct fault *fault) {
    buffer_append(&snapshot->owned, (const void *)&memory, sizeof memory);
    if (memory && !snapshot->owned.failed)
        return 0;
    free(memory);
    return fail_memory(fault);
}

void snapshot_free(struct snapshot *snapshot) {
    for (size_t i = 0; i < snapshot_count(snapshot); i++) {
        buffer_free(&snapshot_part(snapshot, i)->tensors);
        buffer_free(&snapshot_part(snapshot, i)->text);
    }
    buffer_free(&snapshot->parts);
    for (size_t i = 0; i < snapshot->owned.size / sizeof(void *); i++)
        free(((void **)snapshot->owned.data)[i]);
    buffer_free(&snapshot->owned);
}
