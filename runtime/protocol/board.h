/* The board: memory shared by a machine's launcher and its workers for one attempt. Each worker
 * writes its own status page with plain stores, and the launcher samples them. */
#pragma once

#include <stdatomic.h>

#include "config/base/basics.h"

enum phase {
    PHASE_STARTUP,
    PHASE_DATA,
    PHASE_COMPUTE,
    PHASE_WAITING,
    PHASE_EXCHANGE,
    PHASE_UPDATE,
    PHASE_CHECKPOINT,
    PHASE_EVALUATION,
    PHASE_AFTER_LOOP,
    PHASE_COUNT,
};

enum stage { STAGE_OPENED, STAGE_TRAINING, STAGE_ENDED };

/* What the runtime does for the program. Only the full service keeps the program's state, and so
 * can save, rescue and resume it. The others are for managed Python scripts. */
enum service { SERVICE_FULL, SERVICE_SUMS, SERVICE_WATCH };

/* A checkpoint's way to the disk or back, which may go on beside training. */
enum disk_work { DISK_IDLE, DISK_SAVING, DISK_LOADING };

struct status_page {
    _Alignas(128) _Atomic uint64_t step; /* the last one finished */
    _Atomic uint64_t steps_here;         /* how many this process has finished */
    _Atomic uint64_t micro_batches;      /* likewise */
    _Atomic uint64_t progress;           /* grows whenever the worker gets anywhere */
    _Atomic uint64_t collectives;        /* how many waits for its peers it has arrived at */
    _Atomic int64_t long_work_until_ns;
    _Atomic uint32_t stage;
    _Atomic uint32_t phase;
    _Atomic int64_t phase_ns[PHASE_COUNT]; /* time spent, not counting the current stretch */
    _Atomic int64_t caused_ns;             /* the mean worker's time in waiting for this one */
    _Atomic uint32_t has_own_state;        /* so the worker count cannot change */
    _Atomic uint32_t service;
    _Atomic uint32_t disk_work;
    _Atomic uint64_t disk_done, disk_total; /* this worker's bytes in that work */
    /* For the user, as of the last finished step: */
    _Atomic uint64_t total_steps, samples_here;
    _Atomic double loss, learning_rate;
    /* For the machine's other workers, to tell whether this one holds their gradients up: */
    _Atomic uint64_t calls;           /* how many collective calls it has entered */
    _Atomic uint64_t buckets_offered; /* in this step; UINT64_MAX once it has no more to offer */
    /* For the launcher, which gives that a deadline: */
    _Atomic uint32_t starting_mpi;
    /* For the launcher, to tell a fault that follows the data: */
    _Atomic uint32_t open_batch; /* the number of the step's open micro-batch plus 1, or 0 */
};

struct board {
    /* From the launcher: */
    _Atomic uint32_t aborted; /* a worker has failed; every wait ends */
    _Atomic int32_t stop_signal;
    _Atomic uint32_t hurry; /* the grace runs out: give up the step in flight for a rescue */
    _Atomic uint32_t save_requests;
    _Atomic uint32_t pause; /* save and leave at the next boundary, with no signal */
    _Atomic uint32_t group; /* the newest; every wait in an older one ends */
    _Atomic uint32_t ready; /* that number plus 1 while a replacement is ready to join, or else 0 */

    _Alignas(128) _Atomic uint32_t bell; /* the futex on which the workers sleep, at any barrier */

    struct status_page pages[];
};

#define page_get(field) atomic_load_explicit(&(field), memory_order_relaxed)
#define page_set(field, value) atomic_store_explicit(&(field), value, memory_order_relaxed)
#define page_add(field, amount) page_set(field, page_get(field) + (amount))

static inline void page_begin_disk_work(struct status_page *page, enum disk_work work,
                                        uint64_t bytes) {
    page_set(page->disk_done, 0);
    page_set(page->disk_total, bytes);
    page_set(page->disk_work, work);
}

/* It counts as progress, so that a slow disk is no hang. */
static inline void page_count_disk_bytes(struct status_page *page, uint64_t bytes) {
    atomic_fetch_add_explicit(&page->disk_done, bytes, memory_order_relaxed);
    atomic_fetch_add_explicit(&page->progress, 1, memory_order_relaxed);
}

/* Returns a descriptor, or -1 with errno set. */
int board_create(int workers);
/* NULL with errno set on failure. */
struct board *board_map(int fd, int workers);
void board_unmap(struct board *board, int workers);

void board_ring(struct board *board);
/* Returns once the bell no longer reads `heard`, or sooner. */
void board_sleep(struct board *board, uint32_t heard);

const char *phase_name(enum phase phase);
