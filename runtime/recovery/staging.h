/* Memory into which tensors are copied for a background save. Its pages take memory only from
 * shortly before a save until shortly after.
 *
 * A machine's workers have one area in common, for the replicated tensors that the machine writes.
 * Each copies an equal share of those bytes, so training stalls for 1/N of one memory copy. A
 * worker that writes a shard has another area for that. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "runtime/math/cursor.h"
#include "runtime/state/registry.h"

struct staging {
    char *bytes;        /* NULL if there is no room */
    uint64_t capacity;  /* of the mapping */
    uint64_t size;      /* of the next save's tensors, which lie end to end */
    struct range share; /* of those, which this worker copies */
    bool is_resident;   /* as far as this worker knows */
    pthread_t toucher;
    bool touching;
    atomic_bool cancelled;
};

/* For an area that `workers` have in common, or for 1 this worker's own. */
void staging_expect(struct staging *staging, uint64_t size, int worker, int workers);
/* Has a thread fault this worker's share in, which takes several times as long as the copy. */
void staging_warm_up(struct staging *staging);
/* One worker `removes` the pages for all, when nobody is using them. */
void staging_give_back(struct staging *staging, bool removes);
void staging_stop(struct staging *staging);

/* Copies as much of a tensor that is to lie at `offset` as falls in this worker's share. */
int staging_fill(struct staging *staging, const accel_tensor *tensor, uint64_t offset,
                 struct fault *fault);
