/* A set of steps, as a setting gives it: "120-135,300". */
#pragma once

#include "config/base/buffer.h"

enum { MOST_STEP_RANGES = 64 };

struct step_range {
    uint64_t first, last;
};

/* In rising order, with a gap between any two. A zeroed struct is the empty set. */
struct step_ranges {
    size_t count;
    struct step_range of[MOST_STEP_RANGES];
};

/* The ranges may come in any order, and may overlap. On failure the set is empty. */
bool step_ranges_parse(struct step_ranges *ranges, const char *text, uint64_t last_allowed);
void step_ranges_format(const struct step_ranges *ranges, struct buffer *out);

/* How many steps in a row, from `step` on, are in the set; 0 if `step` is not. */
uint64_t step_ranges_run_from(const struct step_ranges *ranges, uint64_t step);
/* The first step that only one of the two has, or UINT64_MAX if they are equal. */
uint64_t step_ranges_first_difference(const struct step_ranges *a, const struct step_ranges *b);
