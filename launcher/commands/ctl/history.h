/* What a run folder's records say. The metrics and the timings take memory that does not grow with
 * the number of steps. Each failure and warning is kept, and with the details so is a struct mark
 * for each checkpoint. */
#pragma once

#include <jansson.h>

#include "launcher/commands/ctl/logged.h"
#include "launcher/commands/ctl/marks.h"
#include "runtime/protocol/board.h"

/* The parts of a step: the phases from data to evaluation. */
enum { PARTS = PHASE_AFTER_LOOP - PHASE_DATA };

static inline const char *step_part_name(int part) {
    return phase_name((enum phase)(PHASE_DATA + part));
}

struct rank_time {
    double seconds[PARTS], caused;
};

/* What only the HTML report shows. The other forms do not spend the time to read it. */
struct details {
    struct series rate, gradient_norm;
    struct logged_values logged;
    struct marks marks;
    json_t *last_start; /* the event, or NULL */
};

struct history {
    const char *folder;
    uint64_t steps, skipped;
    struct series loss;
    bool has_loss; /* that is finite; the next two are the first and the last such */
    double first_loss, last_loss;

    uint64_t steps_run, steps_repeated;
    double seconds, useful_seconds;
    struct rank_time mean, *ranks;
    size_t rank_count;

    uint64_t replacements; /* in place */
    double absent_seconds; /* summed over the ranks */

    json_t *failures, *warnings; /* events */
    json_t *suspicion;           /* as suspicion_of_run gives it */
    struct details *details;     /* or NULL */
};

/* Lines that make no sense are passed over. */
void history_read(struct history *history, const char *folder, bool with_details);
void history_free(struct history *history);
/* The status of a folder in which no job runs. */
json_t *history_last_words(const char *folder);
size_t history_failed_saves(const char *folder);
