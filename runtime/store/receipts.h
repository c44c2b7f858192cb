/* How several writers make one checkpoint. Each leaves a receipt with the records of its parts in
 * the hidden folder, once those are on disk, and rank 0 leaves a draft of the manifest. So a save
 * whose parts were all written can be committed even if the job fails before it has got round to
 * that. */
#pragma once

#include "runtime/store/store.h"

/* Before rank 0's own parts. `writers` is an array of the ranks whose receipts are due. */
int receipts_announce(struct store *store, const struct manifest *manifest, json_t *writers,
                      struct fault *fault);
int receipts_leave(const struct store *store, json_t *files, struct fault *fault);
/* Adds the writers' records to `files`. The receipts and the draft stay until the folder is
 * published, so that a death at any moment before then loses nothing. */
int receipts_gather(const struct store *store, const json_t *writers, json_t *files,
                    struct fault *fault);

/* On node 0, when no writer of an earlier save is left: commits that save if it is complete, and
 * otherwise says that it is lost. It must come before store_recover. */
void receipts_salvage(const struct store *store);
