/* Who keeps which parameter's optimizer state. All pure.
 *
 * The trained parameters are divided, whole, into one shard for each worker. Shard s belongs to
 * rank s, its first owner, and to as many more as there are copies. */
#pragma once

#include "runtime/math/dealing.h"

enum { MOST_SHARD_COPIES = 8 };

/* Makes the shards about equally large. False if out of memory. */
bool shards_divide(const uint64_t *sizes, size_t count, int shards, int *shard_of);

/* Fills in `copies` different ranks, which are on different machines while there are any left.
 * There must be at least that many workers. */
void shard_owners(const struct topology *topology, int copies, int shard, int *owners);
bool shard_is_owned_by(const struct topology *topology, int copies, int shard, int rank);
