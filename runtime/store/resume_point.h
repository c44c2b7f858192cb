/* Which checkpoint a start resumes from. Rank 0 decides.
 *
 * So that each byte is read once, a checkpoint's tensors are checked only as they are loaded. By
 * then the run has been set up by its manifest, and can fall back only to one that would have set
 * it up alike. Where the one before would not, or in format 1, every byte is checked beforehand. */
#pragma once

#include "runtime/store/reader.h"
#include "runtime/store/store.h"

struct resume_point {
    bool found;
    struct checkpoint checkpoint;
    struct listing listing;
    size_t chosen;         /* in the listing */
    struct buffer damaged; /* of struct entry: newer ones that were passed over */
    uint64_t doubt;        /* as from doubt_read */
};

/* Picks the newest that seems sound, saying what is wrong with any newer. Changes nothing on disk.
 * Fails if there are checkpoints but none is usable. Call resume_point_free even then. */
int resume_point_make(struct resume_point *point, const struct store *store,
                      const struct settings *settings, struct fault *fault);
/* Likewise for the next, when loading has shown the damage that `fault` describes. */
int resume_point_fall_back(struct resume_point *point, const struct store *store,
                           struct fault *fault);

/* Adds advice to a fault in reading that is no proof of damage. */
int fail_unreadable(const char *checkpoint, struct fault *fault);

/* Once the run is sure to go on: moves the damaged and the doubtful ones aside, and makes this one
 * `latest`. */
int resume_point_apply(const struct resume_point *point, struct store *store, struct fault *fault);
void resume_point_free(struct resume_point *point);
