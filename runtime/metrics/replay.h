/* A start that goes back to a checkpoint makes steps again which metrics.jsonl already has. Rank 0
 * keeps their figures before it cuts the file, and says so if a step comes out otherwise. */
#pragma once

#include "runtime/protocol/link.h"
#include "runtime/store/manifest.h"

/* A zeroed struct expects nothing. */
struct replay {
    struct buffer lines; /* of struct metrics_line, in the order of their steps */
    size_t next;
};

/* Before journal_start. `resumed` is NULL if the run begins again at its first step. */
void replay_remember(struct replay *replay, const struct link *link,
                     const struct manifest *resumed);
/* For each finished step. After a difference it expects nothing more. */
void replay_compare(struct replay *replay, const struct link *link, const accel_step *step);
void replay_free(struct replay *replay);
