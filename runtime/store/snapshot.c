#include "runtime/store/snapshot.h"

#include <stdlib.h>

#include "runtime/protocol/result.h"

int snapshot_own(struct snapshot *snapshot, void *memory, struct fault *fault) {
    buffer_append(&snapshot->owned, (const void *)&memory, sizeof memory);
    if (memory && !snapshot->owned.failed)
        return 0;
    free(memory);
    return fail_memory(fault);
}

void snapshot_free(struct snapshot *snapshot) {
    manifest_free(&snapshot->manifest);
    for (size_t file = 0; file < FILE_COUNT; file++)
        buffer_free(&snapshot->tensors[file]);
    for (size_t i = 0; i < snapshot->owned.size / sizeof(void *); i++)
        free(((void **)snapshot->owned.data)[i]);
    buffer_free(&snapshot->owned);
}
