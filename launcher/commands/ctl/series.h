/* One value over the steps of a run, in memory that does not grow with their number.
 *
 * The steps are divided into bins of equal width. A bin is one step wide at first, and the width
 * doubles whenever there would be too many. A bin keeps its extremes as well as its mean, so a
 * spike of a single step outlasts any thinning. Empty bins are not stored, so a value that is
 * logged rarely keeps each of its points. */
#pragma once

#include "config/base/basics.h"

enum { MOST_BINS = 512 };
/* No run gets further, so a record that says so is wrong. */
#define LAST_STEP UINT64_C(1000000000000000000)

struct sample {
    uint64_t step;
    double value;
};

struct bin {
    uint64_t first_step, last_step;
    uint64_t finite, not_finite; /* how many values of each kind it stands for */
    /* These are of the finite values, and mean nothing if there is none. */
    double mean;
    struct sample lowest, highest;
    double last; /* the value at `last_step`, finite or not */
};

/* A zeroed struct is empty. */
struct series {
    struct bin *bins; /* in the order of their steps */
    size_t count;
    unsigned doublings; /* of the bins' width */
};

/* A step that comes again replaces the bins from that step on. */
void series_add(struct series *series, uint64_t step, double value);
/* All the bins as one. */
struct bin series_total(const struct series *series);
void series_free(struct series *series);
