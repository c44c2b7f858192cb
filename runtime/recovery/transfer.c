#include "runtime/recovery/transfer.h"

#include <stdlib.h>

#include "runtime/protocol/result.h"

enum { CHUNK_BYTES = 8 * 1024 * 1024 };

int transfer_tensor(struct channel *channel, int root, struct place place, uint64_t bytes,
                    struct fault *fault) {
    if (channel->link->workers == 1 || bytes == 0)
        return 0;
    bool is_direct = place.data && !place.copy, sends = channel->link->rank == root;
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
