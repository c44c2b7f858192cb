/* What the checks leave in the run folder for the next start, by whichever launcher.
 *
 * A file that is missing or makes no sense says that there is none. The writers report no failure,
 * since the job is about to end for a graver reason, or the loss costs a needless warning at most.
 * `folder` is the run folder's descriptor. */
#pragma once

#include "config/base/basics.h"

enum { TENSOR_NAME_BYTES = 256 };

/* difference.json: the difference between replicas for which the run last went back, so that it can
 * tell whether the same one comes again. */
struct difference {
    uint64_t step; /* the last that had been finished */
    int rank;
    int times; /* that the run has gone back for it; 0 if there is none */
    char tensor[TENSOR_NAME_BYTES];
};

struct difference difference_read(int folder);
void difference_write(int folder, const struct difference *difference);
void difference_forget(int folder);

/* doubt.json: a worker has failed an audit, so the checkpoints after this step may be wrong. */
#define NO_DOUBT UINT64_MAX

uint64_t doubt_read(int folder);
void doubt_write(int folder, uint64_t last_sound_step);
void doubt_forget(int folder);

/* changed.json: the steps after this one were made with other settings than its checkpoint has. */
void change_write(int folder, uint64_t step);
/* Whether that is so of any step after `step`. */
bool change_follows(int folder, uint64_t step);
void change_forget(int folder);
