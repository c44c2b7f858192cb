/* What a run folder's records say, in memory that does not grow with the number of steps. */
#pragma once

#include <jansson.h>

#include "runtime/protocol/board.h"

/* The parts of a step: the phases from data to evaluation. */
enum { PARTS = PHASE_AFTER_LOOP - PHASE_DATA, CURVE_POINTS = 512 };

static inline const char *part_name(int part) {
    return phase_name((enum phase)(PHASE_DATA + part));
}

struct rank_time {
    double seconds[PARTS], caused;
};

struct point {
    double step, loss, count; /* the first two are means */
};

struct history {
    const char *folder;
    uint64_t steps, skipped;
    struct point curve[CURVE_POINTS];
    size_t points;
    double first_loss, last_loss;

    uint64_t steps_run, steps_repeated;
    double seconds, useful_seconds;
    struct rank_time mean, *ranks;
    size_t rank_count;

    uint64_t replacements; /* in place */
    double absent_seconds; /* summed over the ranks */

    json_t *failures, *warnings; /* events */
};

/* Lines that make no sense are passed over. */
void history_read(struct history *history, const char *folder);
void history_free(struct history *history);
/* The status of a folder in which no job runs. */
json_t *history_last_words(const char *folder);
size_t history_failed_saves(const char *folder);
