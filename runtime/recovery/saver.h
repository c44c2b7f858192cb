/* Turns the workers' state into a checkpoint. Rank 0 alone writes, one save at a time, and only
 * once every rank has handed over its part. */
#pragma once

#include "runtime/comm/collective.h"
#include "runtime/recovery/capture.h"
#include "runtime/recovery/staging.h"

struct saver {
    struct machine *machine;
    struct collective *collective;
    const struct registry *registry;
    uint64_t keep;
    size_t prepared_for; /* tensors */
    bool reads_gpu;
    uint64_t last_commit; /* counted on every rank, since any may have to rescue */
    struct staging staging;
    int64_t staged_at_ns;
    bool warned_of_divergence;

    struct snapshot snapshot; /* the writer's, while `writing` */
    pthread_t writer;
    bool writing;
    atomic_bool written;
};

/* Collective: at the start, and again whenever more has been registered. */
int saver_prepare(struct saver *saver, struct fault *fault);
/* Before the collective call between two steps: takes the staging area's memory if the next save is
 * near, and gives it back if none is. */
void saver_expect(struct saver *saver, int64_t now_ns, int64_t next_save_in_ns);
/* Lets a save that is under way finish. */
void saver_stop(struct saver *saver);
bool saver_is_busy(struct saver *saver);

/* Collective, and takes `manifest` over; only rank 0's counts. A regular save returns after a
 * memory copy, and only warns if it cannot be written. The others return once it is on disk. */
int saver_save(struct saver *saver, struct manifest *manifest, struct fault *fault);

enum { SAVER_NOT_WRITTEN = 1 };

/* Likewise for checkpoints/NAME. If only the writing fails, every rank gets SAVER_NOT_WRITTEN. */
int saver_save_named(struct saver *saver, struct manifest *manifest, const char *name,
                     struct fault *fault);

/* Writes this worker's state with no help from the others. Takes `manifest` over. */
int saver_rescue(struct saver *saver, struct manifest *manifest, struct fault *fault);
