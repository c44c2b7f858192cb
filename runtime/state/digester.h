/* Digests of memory, taken where that lies, so that only eight bytes a sum leave a GPU.
 *
 * A sum is the total of the digests that were added to it, in any order. The host and a GPU give
 * the same digest only of a few bytes, and no digest is part of any file's format. */
#pragma once

#include "runtime/device/device.h"

/* A zeroed struct is ready. */
struct digester {
    uint64_t *sums; /* valid from digester_end until the next digester_begin */
    size_t count, capacity;
    struct device *gpu;
    uint64_t *on_gpu;
};

/* Sets `count` sums to zero. `gpu` is NULL if nothing will lie on one. */
int digester_begin(struct digester *digester, struct device *gpu, size_t count,
                   struct fault *fault);
/* It only queues the work on a GPU. Equal bytes with another seed have another digest. */
void digester_add(struct digester *digester, size_t sum, struct device *device, const void *data,
                  uint64_t bytes, uint64_t seed);
int digester_end(struct digester *digester, struct fault *fault);
/* Before the GPU is closed. */
void digester_free(struct digester *digester);
