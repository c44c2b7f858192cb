#include "runtime/recovery/transfer.h"

#include <stdio.h>
#include <stdlib.h>

#include "runtime/protocol/result.h"

enum { CHUNK_BYTES = 8 * 1024 * 1024 };

void transfer_announce(const struct registry *registry, int shard, struct buffer *list) {
    for (size_t i = 0; i < registry->count; i++) {
        const accel_tensor *tensor = registry->tensors[i];
        if ((tensor->is_sharded ? tensor->shard : UNSHARDED) != shard)
            continue;
        struct announced announced = {tensor->layout, tensor->bytes, tensor_is_opaque(tensor), ""};
        snprintf(announced.name, sizeof announced.name, "%s", tensor->name);
        buffer_append(list, &announced, sizeof announced);
    }
}

int transfer_tensor(struct channel *channel, int root, struct place place, uint64_t bytes,
                    struct fault *fault) {
    if (channel->link->members.count == 1 || bytes == 0)
        return 0;
    bool is_direct = place.data && !place.copy, sends = channel->link->members.index == root;
    char *room = is_direct ? NULL : malloc(min_u64(bytes, CHUNK_BYTES));
    int result = is_direct || room ? 0 : fail_memory(fault);
    for (uint64_t at = 0; result == 0 && at < bytes; at += CHUNK_BYTES) {
        uint64_t size = min_u64(CHUNK_BYTES, bytes - at);
        char *own = place.data ? (char *)place.data + at : NULL;
        if (place.copy && sends)
            result = place.copy(place.device, room, own, size, fault);
        if (result == 0)
            result = channel->ops->broadcast(channel, is_direct ? own : room, size, root, fault);
        if (result == 0 && place.copy && !sends)
            result = place.copy(place.device, own, room, size, fault);
        link_progress(channel->link);
    }
    free(room);
    return result;
}
