/* Reads micro-batches on a thread, ahead of their use. The runtime says which come next, so there
 * is no position to save, and nothing to get wrong on a resume. */
#pragma once

#include <pthread.h>
#include <semaphore.h>

#include "examples/lm/text.h"

enum { PREFETCHED = 4 };

struct loader {
    const struct text *text;
    struct order_slip {
        uint64_t step, number;
        uint64_t *indices; /* NULL tells the thread to end */
        size_t count;
        struct tokens tokens;
    } slips[PREFETCHED + 1];
    uint64_t asked, taken;
    sem_t wanted, ready;
    pthread_t thread;
};

void loader_start(struct loader *loader, const struct text *text);
/* The tokens of `batch`, which accel_next_batch has just given. Valid until the next call. */
const struct tokens *loader_take(struct loader *loader, accel_run *run, const accel_batch *batch);
void loader_stop(struct loader *loader);
