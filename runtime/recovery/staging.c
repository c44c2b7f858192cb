#include "runtime/recovery/staging.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "config/base/thread.h"

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif

enum { TOUCH_BYTES = 1024 * 1024 };

void staging_expect(struct staging *staging, uint64_t size, int worker, int workers) {
    struct range share = worker < workers ? share_of(size, worker, workers) : (struct range){0, 0};
    if (memcmp(&share, &staging->share, sizeof share) != 0) {
        staging_stop(staging);
        staging->share = share;
    }
    staging->size = size;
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
    if (removes && staging->bytes)
        madvise(staging->bytes, staging->capacity, MADV_REMOVE);
    staging->is_resident = false;
}

void staging_stop(struct staging *staging) {
    atomic_store(&staging->cancelled, true);
    if (staging->touching)
        pthread_join(staging->toucher, NULL);
    staging->touching = false;
}

int staging_fill(struct staging *staging, const accel_tensor *tensor, uint64_t offset,
                 struct fault *fault) {
    uint64_t first = max_u64(offset, staging->share.first),
             end = min_u64(offset + tensor->bytes, staging->share.end);
    return first < end ? tensor->device->ops->read(tensor->device, staging->bytes + first,
                                                   (const char *)tensor->data + (first - offset),
                                                   end - first, fault)
                       : 0;
}
