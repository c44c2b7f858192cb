/* A plot's axes: their ranges, their ticks and the ticks' labels. All of it is pure.
 *
 * The arithmetic is in long double, since both the distance between two doubles and the round
 * number above the largest one may be too large for a double. */
#pragma once

#include "config/base/basics.h"

enum { MOST_TICKS = 12 };

struct tick {
    long double value;
    char label[24];
};

struct axis {
    long double low, high; /* never equal */
    bool is_logarithmic;
    struct tick ticks[MOST_TICKS]; /* at least two, in rising order */
    size_t tick_count;
};

/* The ticks are multiples of 1, 2 or 5 times a power of ten, and both ends are ticks. The range
 * covers `low` and `high`, which must be finite and may be equal. */
struct axis axis_linear(double low, double high);
/* Likewise for positive values, of which `high` is at least ten times `low`. The ticks are powers
 * of ten, with their doubles and fivefolds if there is room. */
struct axis axis_logarithmic(double low, double high);
/* The ticks are whole numbers, and the axis ends at `last` even if that is not round. */
struct axis axis_of_steps(uint64_t first, uint64_t last);

/* Where a value lies, from 0 at the low end to 1 at the high end. */
double axis_fraction(const struct axis *axis, long double value);
