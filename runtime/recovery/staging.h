/* Shared memory into which the workers copy the replicated tensors for a background save. Each
 * copies an equal share of the bytes, so training stalls for 1/N of one memory copy. Its pages
 * take memory only from shortly before a save until shortly after. */
#pragma once

#include <pthread.h>

#include "runtime/comm/machine.h"
#include "runtime/math/cursor.h"
#include "runtime/state/registry.h"

struct staging {
    char *bytes; /* the staged tensors end to end; NULL if there is no room for them */
    uint64_t size;
    struct range share;
    bool is_resident; /* as far as this worker knows */
    pthread_t toucher;
    bool touching;
    atomic_bool cancelled;
};

bool tensor_is_staged(const accel_tensor *tensor);
uint64_t staging_size(const struct registry *registry);

int staging_allocate(struct staging *staging, struct machine *machine,
                     const struct registry *registry, struct fault *fault);
/* Has a thread fault this worker's share in, which takes several times as long as the copy. */
void staging_warm_up(struct staging *staging);
/* One worker `removes` the pages for all, when nobody is using them. */
void staging_give_back(struct staging *staging, bool removes);
void staging_stop(struct staging *staging);

/* Copies the part of the staged bytes that lies in `part`. */
int staging_fill(struct staging *staging, const struct registry *registry, struct range part,
                 struct fault *fault);
