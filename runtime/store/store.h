/* A run folder's checkpoints, as one worker sees them.
 *
 * Any number of workers write their parts into one hidden folder, and sync them. One process at a
 * time, on behalf of the lock's holder, then commits: it writes the manifest, syncs the folder,
 * renames it, syncs the parent, moves `latest`, and only then prunes. Whenever any of them dies,
 * the checkpoints that are visible are whole, and the newest from before is among them unless a
 * newer one is.
 *
 * The hidden folders lie in a workspace, which is checkpoints/ itself unless the job has terms.
 * Then it is the term's folder, and the committer changes nothing outside it but by renaming into
 * or out of it (see fence.h). */
#pragma once

#include <string.h>

#include "runtime/protocol/link.h"
#include "runtime/store/listing.h"
#include "runtime/store/snapshot.h"

/* It serves one thread at a time. */
struct store {
    const struct link *link;
    uint64_t keep, keep_every; /* 0 to keep all, and for none */
    struct path checkpoints;
    struct path workspace;
    struct path hidden; /* in the workspace: the present save writes into it */
    bool leaves_aside;  /* it never commits, and goes on after its term, in checkpoints/ itself */
    bool has_saved;     /* in this folder, so that it is a loss if `checkpoints` is not there */
    bool told_of_link;
};

static inline bool store_is_fenced(const struct store *store) {
    return strcmp(store->workspace.text, store->checkpoints.text) != 0;
}

/* Finds the run folder, which may have been moved, and names the hidden folder after `token`. A
 * save's writers share that, and no other save has it, so a writer that was cut off from the job
 * cannot spoil a later one. It fails as run_folder_locate does. */
int store_locate(struct store *store, uint64_t token, struct fault *fault);
/* Finds it again in the middle of a save, after whatever may have taken long. */
void store_follow(struct store *store);

/* Makes a folder in the workspace or among the checkpoints, unless another writer has. */
int store_make_folder(const struct store *store, const char *folder, struct fault *fault);
/* Writes this worker's parts into the hidden folder, and adds their records to `files`. */
int store_write(struct store *store, const struct snapshot *snapshot, enum checkpoint_kind kind,
                json_t *files, struct fault *fault);
/* Adds the manifest and syncs the hidden folder, once all the parts are there. */
int store_seal(struct store *store, const struct manifest *manifest, struct fault *fault);

/* Whether the run's newest checkpoint makes this one needless. If so, the manifest gets its kind.
 */
bool store_has(const struct store *store, struct manifest *manifest);
/* For such a one: all of a commit but the publishing. */
int store_confirm(struct store *store, const struct manifest *manifest, struct fault *fault);

/* Seals, publishes and prunes. The manifest's `commit` is raised if the folder holds one as high.
 */
int store_commit(struct store *store, struct manifest *manifest, struct fault *fault);
/* Publishes checkpoints/NAME in place of the one before. It moves no link, and prunes nothing. */
int store_commit_named(struct store *store, const struct manifest *manifest, const char *name,
                       struct fault *fault);

/* Points `latest` at the checkpoint `name`, or warns. */
void store_mark_latest(struct store *store, const char *name);
