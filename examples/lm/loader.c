#include "examples/lm/loader.h"

#include <string.h>

#include "examples/common/support.h"

static struct order_slip *slip_for(struct loader *loader, uint64_t number) {
    return &loader->slips[number % (PREFETCHED + 1)];
}

static bool is_for(const struct order_slip *slip, const accel_batch *batch) {
    return slip->step == batch->step && slip->number == batch->number;
}

static void wait_for(sem_t *semaphore) {
    while (sem_wait(semaphore) < 0) { /* a signal handler has run */
    }
}

static void *load(void *argument) {
    struct loader *loader = argument;
    for (uint64_t number = 0;; number++) {
        wait_for(&loader->wanted);
        struct order_slip *slip = slip_for(loader, number);
        if (!slip->indices)
            return NULL;
        text_read(loader->text, slip->indices, slip->count, &slip->tokens);
        sem_post(&loader->ready);
    }
}

/* With NULL, asks the thread to end. */
static void ask(struct loader *loader, const accel_batch *batch) {
    struct order_slip *slip = slip_for(loader, loader->asked++);
    free(slip->indices);
    slip->indices = NULL;
    if (batch) {
        slip->step = batch->step;
        slip->number = batch->number;
        slip->count = batch->count;
        slip->indices = allocate(batch->count, sizeof *slip->indices);
        memcpy(slip->indices, batch->indices, batch->count * sizeof *slip->indices);
    }
    sem_post(&loader->wanted);
}

void loader_start(struct loader *loader, const struct text *text) {
    *loader = (struct loader){.text = text};
    sem_init(&loader->wanted, 0, 0);
    sem_init(&loader->ready, 0, 0);
    if (pthread_create(&loader->thread, NULL, load, loader) != 0)
        errx(1, "cannot start the loader's thread");
}

const struct tokens *loader_take(struct loader *loader, accel_run *run, const accel_batch *batch) {
    /* When a worker is lost or replaced, the micro-batches are dealt otherwise than was foretold.
     */
    for (; loader->taken < loader->asked && !is_for(slip_for(loader, loader->taken), batch);
         loader->taken++)
        wait_for(&loader->ready);
    if (loader->asked == loader->taken)
        ask(loader, batch);
    const struct order_slip *slip = slip_for(loader, loader->taken++);
    while (loader->asked - loader->taken < PREFETCHED &&
           (batch = accel_peek(run, loader->asked - loader->taken)))
        ask(loader, batch);
    wait_for(&loader->ready);
    return &slip->tokens;
}

void loader_stop(struct loader *loader) {
    ask(loader, NULL);
    pthread_join(loader->thread, NULL);
    for (size_t i = 0; i <= PREFETCHED; i++) {
        free(loader->slips[i].indices);
        tokens_free(&loader->slips[i].tokens);
    }
}
