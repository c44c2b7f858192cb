/* Who sums which floats of the gradient. All pure.
 *
 * The gradient is cut into buckets, which are exchanged one by one. On each machine a bucket is cut
 * into one slice for each worker, who owns it. Machines may differ in their number of workers, and
 * so in their slices; a segment is a stretch that has one owner on every machine. Those owners cut
 * the segment into one piece for each machine, and each finishes the sum of its piece. */
#pragma once

#include "runtime/math/dealing.h"

/* Whole blocks, so that the norm does not depend on the split. Lower workers get the
 * longer ones. */
struct range slice_of(struct range bucket, int worker, int workers);

/* The segment that starts at `position`. Fills in the rank of its owner on each machine. */
struct range segment_at(const struct topology *topology, struct range bucket, uint64_t position,
                        int *owners);

/* Whole groups of LANES floats. */
struct range piece_of(struct range segment, int machine, int machines);

/* An owner keeps a stack of partial sums of its slice. Until a bucket's mean is gathered, the
 * bucket's place in the mean is free, and has room for this many of them. */
unsigned levels_in_mean(struct range bucket, struct range slice);
/* Where one of those starts. Level 0 is the slice's own place. */
uint64_t level_in_mean(struct range bucket, struct range slice, unsigned level);
