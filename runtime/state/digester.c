#include "runtime/state/digester.h"

#include <stdlib.h>
#include <string.h>

#include "runtime/protocol/result.h"

static int make_room(struct digester *digester, struct device *gpu, size_t count,
                     struct fault *fault) {
    digester_free(digester);
    /* The second half takes in the GPU's sums. */
    *digester = (struct digester){.sums = calloc(2 * count + 1, sizeof(uint64_t)), .gpu = gpu};
    if (gpu)
        digester->on_gpu = gpu->ops->allocate(gpu, count * sizeof(uint64_t));
    if (!digester->sums || (gpu && !digester->on_gpu))
        return fail_memory(fault);
    digester->capacity = count;
    return 0;
}

int digester_begin(struct digester *digester, struct device *gpu, size_t count,
                   struct fault *fault) {
    bool fits = digester->sums && count <= digester->capacity && gpu == digester->gpu;
    int result = fits ? 0 : make_room(digester, gpu, count, fault);
    if (result < 0)
        return result;
    digester->count = count;
    memset(digester->sums, 0, count * sizeof(uint64_t));
    if (gpu)
        gpu->ops->zero(gpu, digester->on_gpu, count * sizeof(uint64_t));
    return 0;
}

void digester_add(struct digester *digester, size_t sum, struct device *device, const void *data,
                  uint64_t bytes, uint64_t seed) {
    uint64_t *sums = device == &host_device ? digester->sums : digester->on_gpu;
    if (bytes > 0)
        device->ops->digest(device, sums + sum, data, bytes, seed);
}

int digester_end(struct digester *digester, struct fault *fault) {
    struct device *gpu = digester->gpu;
    if (!gpu)
        return 0;
    uint64_t *fetched = digester->sums + digester->count;
    int result =
        gpu->ops->read(gpu, fetched, digester->on_gpu, digester->count * sizeof *fetched, fault);
    for (size_t i = 0; i < digester->count; i++)
        digester->sums[i] += fetched[i];
    return result;
}

void digester_free(struct digester *digester) {
    if (digester->gpu)
        digester->gpu->ops->release(digester->gpu, digester->on_gpu);
    free(digester->sums);
}
