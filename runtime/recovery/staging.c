#include "runtime/recovery/staging.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "config/base/thread.h"
#include "runtime/protocol/result.h"

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif

enum { TOUCH_BYTES = 1024 * 1024 };

bool tensor_is_staged(const accel_tensor *tensor) {
    return !tensor->per_worker && !tensor->changes_in_forward && !tensor_is_opaque(tensor);
}

uint64_t staging_size(const struct registry *registry) {
    uint64_t size = 0;
    for (size_t i = 0; i < registry->count; i++)
        size += tensor_is_staged(registry->tensors[i]) ? registry->tensors[i]->bytes : 0;
    return size;
}

int staging_allocate(struct staging *staging, struct machine *machine,
                     const struct registry *registry, struct fault *fault) {
    uint64_t size = staging_size(registry);
    const struct link *link = machine->link;
    if (link_is_on_first_node(link))
        staging->share = share_of(size, link->rank, link->local_workers);
    staging->size = size;
    staging->bytes = machine_allocate(machine, size, fault);
    return staging->bytes ? 0 : ACCEL_ERROR_MEMORY;
}

/* Changes no byte, so it may run beside a copy. Kernels before 5.14 refuse, and the first save then
 * pays for the faults. */
static void *touch_share(void *argument) {
    struct staging *staging = argument;
    uint64_t at = staging->share.first - staging->share.first % (uint64_t)sysconf(_SC_PAGESIZE);
    for (; at < staging->share.end && !atomic_load(&staging->cancelled); at += TOUCH_BYTES)
        if (madvise(staging->bytes + at, min_u64(TOUCH_BYTES, staging->share.end - at),
                    MADV_POPULATE_WRITE) < 0)
            break;
    return NULL;
}

void staging_warm_up(struct staging *staging) {
    if (!staging->bytes || staging->is_resident)
        return;
    staging_stop(staging);
    atomic_store(&staging->cancelled, false);
    staging->is_resident = true;
    if (range_size(staging->share) > TOUCH_BYTES)
        staging->touching = thread_start(&staging->toucher, touch_share, staging) == 0;
}

void staging_give_back(struct staging *staging, bool removes) {
    staging_stop(staging);
    if (removes)
        madvise(staging->bytes, staging->size, MADV_REMOVE);
    staging->is_resident = false;
}

void staging_stop(struct staging *staging) {
    atomic_store(&staging->cancelled, true);
    if (staging->touching)
        pthread_join(staging->toucher, NULL);
    staging->touching = false;
}

int staging_fill(struct staging *staging, const struct registry *registry, struct range part,
                 struct fault *fault) {
    uint64_t offset = 0;
    for (size_t i = 0; i < registry->count; i++) {
        const accel_tensor *tensor = registry->tensors[i];
        if (!tensor_is_staged(tensor))
            continue;
        uint64_t first = max_u64(offset, part.first),
                 end = min_u64(offset + tensor->bytes, part.end);
        if (first < end && tensor->device->ops->read(tensor->device, staging->bytes + first,
                                                     (const char *)tensor->data + (first - offset),
                                                     end - first, fault) < 0)
            return ACCEL_ERROR_HARDWARE;
        offset += tensor->bytes;
    }
    return 0;
}
