/* Publishing and pruning. One process at a time may do this, on behalf of the lock's holder.
 *
 * The order is: write into a hidden folder, sync its files and itself, rename it, sync the parent,
 * move `latest`, and only then prune. Whenever the writer dies, the checkpoints that are visible
 * are whole, and the newest from before is among them unless a newer one is. */
#pragma once

#include "runtime/protocol/link.h"
#include "runtime/store/snapshot.h"

/* `keep` is 0 to keep all. Does nothing if the run's newest checkpoint is of the same step,
 * unless the manifest supersedes it or has done its hooks. The manifest's `commit` is raised if the
 * folder holds one as high. */
int store_commit(const struct link *link, struct snapshot *snapshot, uint64_t keep,
                 struct fault *fault);

/* Publishes checkpoints/NAME in place of the one before. It moves no link, and prunes nothing. */
int store_commit_named(const struct link *link, struct snapshot *snapshot, const char *name,
                       struct fault *fault);

/* Points `latest` at the checkpoint `name`, or warns. */
void store_mark_latest(const struct link *link, const char *name);

/* Removes only files that we write, and the folder if that empties it. */
void store_remove(const struct link *link, const char *folder);
/* If a writer died between moving a checkpoint aside and publishing its replacement, puts
 * it back. */
void store_recover(const struct link *link);
