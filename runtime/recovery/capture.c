#include "runtime/recovery/capture.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/protocol/result.h"

enum tensor_file file_of(const accel_tensor *tensor) {
    if (tensor->per_worker)
        return FILE_WORKERS;
    return tensor->is_parameter ? FILE_MODEL : FILE_STATE;
}

struct stored_name stored_name_of(const accel_tensor *tensor, int rank) {
    struct stored_name name;
    if (tensor->per_worker)
        snprintf(name.text, sizeof name.text, "rank%d/%s", rank, tensor->name);
    else
        snprintf(name.text, sizeof name.text, "%s", tensor->name);
    return name;
}

int snapshot_refer(struct snapshot *snapshot, const accel_tensor *tensor, int rank,
                   const void *data, uint64_t bytes, struct fault *fault) {
    struct stored_tensor stored = {
        .name = tensor->name, .layout = tensor->layout, .bytes = bytes, .data = data};
    if (tensor_is_opaque(tensor))
        stored.layout.shape[0] = bytes;
    if (tensor->per_worker) {
        char *name = strdup(stored_name_of(tensor, rank).text);
        if (snapshot_own(snapshot, name, fault) < 0)
            return ACCEL_ERROR_MEMORY;
        stored.name = name;
    }
    struct buffer *list = &snapshot->tensors[file_of(tensor)];
    buffer_append(list, &stored, sizeof stored);
    return list->failed ? fail_memory(fault) : 0;
}

int snapshot_copy(struct snapshot *snapshot, const accel_tensor *tensor, struct fault *fault) {
    struct buffer copy = {0};
    int result = tensor_append_bytes(tensor, &copy, fault);
    if (result < 0) {
        buffer_free(&copy);
        return result;
    }
    result = snapshot_own(snapshot, copy.data, fault);
    return result < 0 ? result : snapshot_refer(snapshot, tensor, 0, copy.data, copy.size, fault);
}
