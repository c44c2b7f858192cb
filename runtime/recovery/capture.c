#include "runtime/recovery/capture.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/protocol/result.h"

enum part_kind kind_of(const accel_tensor *tensor) {
    if (tensor->per_worker)
        return PART_WORKERS;
    return tensor->is_parameter ? PART_MODEL : PART_STATE;
}

struct stored_name stored_name_of(const accel_tensor *tensor, int rank) {
    struct stored_name name;
    if (tensor->per_worker)
        snprintf(name.text, sizeof name.text, "rank%d/%s", rank, tensor->name);
    else
        snprintf(name.text, sizeof name.text, "%s", tensor->name);
    return name;
}

static int read_gpu(void *gpu, void *to, const void *from, uint64_t bytes, struct fault *fault) {
    return ((struct device *)gpu)->ops->read(gpu, to, from, bytes, fault);
}

static int write_gpu(void *gpu, void *to, const void *from, uint64_t bytes, struct fault *fault) {
    return ((struct device *)gpu)->ops->write(gpu, to, from, bytes, fault);
}

struct place source_of(const accel_tensor *tensor) {
    return (struct place){tensor->data, tensor_is_on_host(tensor) ? NULL : read_gpu,
                          tensor->device};
}

struct place target_of(const accel_tensor *tensor) {
    return (struct place){tensor->data, tensor_is_on_host(tensor) ? NULL : write_gpu,
                          tensor->device};
}

struct stored_tensor stored_as(const accel_tensor *tensor, struct place place, uint64_t bytes) {
    struct stored_tensor stored = {tensor->name, tensor->layout, bytes, .place = place};
    if (tensor_is_opaque(tensor))
        stored.layout.shape[0] = bytes;
    return stored;
}

int part_refer(struct part *part, struct stored_tensor stored, struct fault *fault) {
    buffer_append(&part->tensors, &stored, sizeof stored);
    return part->tensors.failed ? fail_memory(fault) : 0;
}

int part_refer_as(struct snapshot *snapshot, struct part *part, const char *name,
                  struct stored_tensor stored, struct fault *fault) {
    char *copy = strdup(name);
    stored.name = copy;
    return snapshot_own(snapshot, copy, fault) < 0 ? ACCEL_ERROR_MEMORY
                                                   : part_refer(part, stored, fault);
}

int part_capture(struct snapshot *snapshot, struct part *part, const accel_tensor *tensor,
                 bool copies, struct fault *fault) {
    if (!copies && !tensor_is_opaque(tensor))
        return part_refer(part, stored_as(tensor, source_of(tensor), tensor->bytes), fault);
    struct buffer copy = {0};
    int result = tensor_append_bytes(tensor, &copy, fault);
    if (result < 0) {
        buffer_free(&copy);
        return result;
    }
    result = snapshot_own(snapshot, copy.data, fault);
    return result < 0
               ? result
               : part_refer(part, stored_as(tensor, (struct place){.data = copy.data}, copy.size),
                            fault);
}
