/* One tensor's way from one worker to others, with no whole copy of it on the way. */
#pragma once

#include "runtime/comm/channel.h"
#include "runtime/store/safetensors.h"

/* Collective. `place` is the source on `root`. Elsewhere it is the target, or has no data on a rank
 * that does not want the bytes. */
int transfer_tensor(struct channel *channel, int root, struct place place, uint64_t bytes,
                    struct fault *fault);
