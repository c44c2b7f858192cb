/* Turns the workers' state into a checkpoint, one save at a time.
 *
 * Each writer has a thread for its parts. If rank 0 is the only one, that thread goes on to commit.
 * Otherwise rank 0 commits after the first boundary between steps at which all have finished. */
#pragma once

#include "runtime/recovery/snapshots.h"
#include "runtime/store/store.h"

struct saver {
    struct snapshots snapshots;
    size_t prepared_for;  /* tensors */
    uint64_t token;       /* random, and the same on all of the attempt's workers */
    uint64_t last_commit; /* counted on every rank, since any may have to rescue */
    uint64_t last_step;   /* that was saved, or resumed from */
    int64_t staged_at_ns;
    bool awaits_receipts; /* the same on all ranks */

    /* The thread's, while it is `working`: */
    struct store store;
    struct snapshot snapshot;
    struct manifest manifest; /* only its kind counts on the other ranks, and its `files` */
    json_t *writers;          /* their ranks */
    const char *name;         /* of a named checkpoint, or NULL */
    int result;
    struct fault fault;

    pthread_t thread;
    bool working;
    atomic_bool has_finished;
};

/* Collective, once `snapshots` and `store` have their settings. It learns whether all machines see
 * the run folder, and at a job's first start fails if no checkpoint could be written there, unless
 * the run `is_finished`. */
int saver_open(struct saver *saver, bool is_finished, struct fault *fault);
/* Collective: once the state has been loaded. It fails likewise if the disk has no room for that.
 */
int saver_start(struct saver *saver, const struct manifest *resumed, bool is_finished,
                struct fault *fault);
/* What a replacement takes over from a peer, in place of those two calls. */
struct saver_legacy {
    uint64_t token, last_commit, shares_storage;
};

static inline struct saver_legacy saver_legacy_of(const struct saver *saver) {
    return (struct saver_legacy){saver->token, saver->last_commit, saver->snapshots.shares_storage};
}

void saver_inherit(struct saver *saver, const struct saver_legacy *legacy);
/* Collective, after `step`, once all ranks are present again. From a loss until then only the calls
 * of rescuer.h can save. */
int saver_reopen(struct saver *saver, uint64_t step, struct fault *fault);
/* Collective, whenever any rank has registered more. */
int saver_prepare(struct saver *saver, struct fault *fault);
void saver_free(struct saver *saver);

/* Before the collective call between two steps: takes the staging area's memory if the next save is
 * near, and gives it back if none is. */
void saver_expect(struct saver *saver, int64_t now_ns, int64_t next_save_in_ns);
/* Whether this worker's thread is at work. */
bool saver_is_writing(struct saver *saver);
static inline bool saver_is_busy(struct saver *saver) {
    return saver_is_writing(saver) || saver->awaits_receipts;
}
/* Collective, once no rank is writing: has a save that awaits its receipts committed. */
int saver_collect(struct saver *saver, struct fault *fault);
/* Lets this worker's thread finish. A save that awaits its receipts is left for receipts_salvage.
 */
void saver_stop(struct saver *saver);

/* Collective, and takes `manifest` over; only rank 0's counts. A regular save returns after a
 * memory copy, and only warns if it cannot be written. The others return once it is on disk. */
int saver_save(struct saver *saver, struct manifest *manifest, struct fault *fault);

enum { SAVER_NOT_WRITTEN = 1 };

/* Likewise for checkpoints/NAME. If only the writing fails, every rank gets SAVER_NOT_WRITTEN. */
int saver_save_named(struct saver *saver, struct manifest *manifest, const char *name,
                     struct fault *fault);
