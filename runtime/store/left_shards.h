/* In a rescue the workers cannot talk to each other, and none has all of a sharded optimizer. So
 * each survivor leaves its shards in one hidden folder, before it offers the step. The worker that
 * is then chosen takes them into its checkpoint.
 *
 * An empty receipt claims a shard, so that its other owners need not write it. The receipt is
 * filled in once the part is on disk. */
#pragma once

#include "runtime/store/store.h"

/* The same for all of an attempt's workers that hold the state of the same moment. */
struct path left_shards_folder(const struct store *store, uint64_t attempt_token,
                               const struct manifest *manifest);

/* Does nothing if another owner has claimed it. `part` may have no tensors. */
int left_shards_put(const struct store *store, const char *folder, struct part *part,
                    struct fault *fault);
/* Brings a shard into the store's hidden folder, and adds its record. False if it is not there. */
bool left_shards_take(const struct store *store, const char *folder, int shard, json_t *files);
