/* One tensor's way from one worker to others, with no whole copy of it on the way. */
#pragma once

#include "runtime/comm/channel.h"
#include "runtime/state/registry.h"
#include "runtime/store/safetensors.h"

/* What a worker says of a tensor that it is about to send. */
struct announced {
    struct layout layout;
    uint64_t bytes;
    bool is_opaque;
    char name[LONGEST_TENSOR_NAME + 1];
};

enum { UNSHARDED = -1 };

/* Appends a struct announced for each tensor of one shard's state, or for each that is in none. */
void transfer_announce(const struct registry *registry, int shard, struct buffer *list);

/* Collective. `place` is the source on `root`. Elsewhere it is the target, or has no data on a rank
 * that does not want the bytes. */
int transfer_tensor(struct channel *channel, int root, struct place place, uint64_t bytes,
                    struct fault *fault);
