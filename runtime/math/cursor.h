/* The run's one clock, and the window of samples that each step consumes. All pure. */
#pragma once

#include "runtime/include/accel.h"

enum { MOST_MICRO_BATCHES = 65536 };

struct order {
    uint64_t samples; /* per epoch, or ACCEL_STREAM */
    uint64_t micro_batch;
    uint64_t global_batch;
    uint64_t epochs, steps; /* the run's length; one of the two is 0 */
    uint64_t seed;
    bool shuffle;
    bool drop_last;
};

struct cursor {
    uint64_t step; /* windows consumed */
    uint64_t epoch;
    uint64_t position; /* of the next window in the epoch */
    uint64_t updates;  /* steps applied */
    uint64_t samples_applied;
    double loss_scale;
    uint64_t steady_updates; /* since the loss scale last changed */
    uint64_t overflows;      /* in a row */
};

struct window {
    uint64_t samples;
    uint64_t micro_batches;
    bool ends_epoch;
};

struct range {
    uint64_t first, end;
};

static inline uint64_t range_size(struct range range) {
    return range.end - range.first;
}

/* A rank's contiguous part of `count` things. Lower ranks get the longer parts. */
struct range share_of(uint64_t count, int rank, int workers);

/* These two give 0 when the answer is unknown, as for a stream. */
uint64_t order_total_steps(const struct order *order);
uint64_t order_total_samples(const struct order *order);

/* The run's length as seen from the cursor, which holds even if the order has changed on the way.
 * The samples are those applied so far and those that remain. */
uint64_t cursor_total_steps(const struct order *order, const struct cursor *cursor);
uint64_t cursor_total_samples(const struct order *order, const struct cursor *cursor);
/* Whether the run has trained on a short window, or as a stream may have. */
bool cursor_used_short_window(const struct order *order, const struct cursor *cursor);
/* Ends the epoch if only a short window is left of it, and that is now to be dropped. */
void cursor_pass_dropped_window(const struct order *order, struct cursor *cursor);
/* Moves to where a window begins, after the global batch has changed: back, so that no sample is
 * missed, but in a stream forward, since its reader may be unable to go back. */
void cursor_align(const struct order *order, struct cursor *cursor);

bool cursor_at_end(const struct order *order, const struct cursor *cursor);
struct window cursor_window(const struct order *order, const struct cursor *cursor);
/* Moves past the window in the data. Counting it as an update is the caller's business. */
void cursor_consume(struct cursor *cursor, const struct window *window);
/* Likewise past so many windows. A stream is taken to go on. */
void cursor_advance(const struct order *order, struct cursor *cursor, uint64_t steps);

/* Describes micro-batch `number` of the cursor's window. `indices` has room for a micro-batch. */
accel_batch cursor_batch(const struct order *order, const struct cursor *cursor, uint64_t number,
                         uint64_t *indices);
