/* Which checkpoint a start resumes from. Rank 0 decides. */
#pragma once

#include "runtime/protocol/link.h"
#include "runtime/store/reader.h"

struct resume_point {
    bool found;
    struct checkpoint checkpoint;
    struct buffer damaged; /* of struct entry: newer ones that were passed over */
};

/* Picks the newest that verifies, saying what is wrong with any newer. Changes nothing on disk.
 * Fails if there are checkpoints but none is usable. Call resume_point_free even then. */
int resume_point_make(struct resume_point *point, const struct link *link,
                      const struct settings *settings, struct fault *fault);

/* Once the run is sure to go on: moves the damaged ones aside, and makes this one `latest`. */
int resume_point_apply(const struct resume_point *point, const struct link *link,
                       struct fault *fault);
void resume_point_free(struct resume_point *point);
