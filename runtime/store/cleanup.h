/* Removing checkpoints, and what writers that died have left. Only the committer does this. */
#pragma once

#include "runtime/store/store.h"

#define LEFT_SHARDS ".accel-shards"
#define RECEIPT_SUFFIX ".receipt"

/* For a hidden folder in the workspace: removes only files that we write, and the folder if that
 * empties it. */
void store_remove(const struct store *store, const char *folder);
/* Hides a checkpoint and then removes it, unless somebody has added to it. */
void store_discard(const struct store *store, const char *path);
/* A link, or a folder to which somebody has added a file, is theirs now. */
bool holds_only_our_files(const char *folder);

/* `older` was listed before `newest` was published. */
void store_prune(const struct store *store, const struct listing *older,
                 const struct manifest *newest);

/* Removes the shards that survivors have left. They may be at it during any commit but a rescue's.
 */
void store_forget_shards(const struct store *store);
/* In a term: undoes any rename that a dead worker left half done, and brings the hidden folders
 * that lie among the checkpoints into the workspace. */
void store_gather(const struct store *store);
/* Removes every other hidden folder but the present one. If a writer died between moving a
 * checkpoint aside and publishing its replacement, it first puts that back. */
void store_recover(const struct store *store);

/* From a checkpoint that has just been published. */
void remove_receipts(const struct store *store, const char *folder);
