/* The program's own values for one step's line. Ranks hand over single entries rather than sums,
 * so that totals follow the tree and a rank without micro-batches learns the names. */
#pragma once

#include "config/base/buffer.h"
#include "config/base/fault.h"

enum { LONGEST_METRIC_NAME = 63, MOST_METRICS = 256 };

enum logged_kind { LOGGED_AS_IS, LOGGED_SUM, LOGGED_MEAN };

/* Where in its step a value was logged. Micro-batch n, and what follows it, has the place n + 1. */
#define PLACE_BEFORE_BATCHES UINT64_C(0)
#define PLACE_AFTER_BATCHES UINT64_MAX
/* Another worker logs that micro-batch, so nothing is kept. */
#define PLACE_IN_AUDIT (UINT64_MAX - 1)

struct logged {
    char name[LONGEST_METRIC_NAME + 1];
    uint64_t place;
    uint64_t arrival;
    double value;
    uint32_t kind, times;
};

/* Each is a list of struct logged. */
struct logbook {
    struct buffer unsent;
    struct buffer received; /* the caller appends every rank's `unsent`, in rank order */
    struct buffer values;   /* the step's, so far */
    bool drops_excess;      /* rather than refusing a name beyond MOST_METRICS */
    bool has_dropped;
};

/* A sum or a mean needs the place of a micro-batch. */
int logbook_add(struct logbook *logbook, const char *name, enum logged_kind kind, uint64_t place,
                double value, struct fault *fault);
/* Sets one of the step's values on this rank alone. */
int logbook_set(struct logbook *logbook, const char *name, double value, struct fault *fault);
/* Moves what was received into the step's values. `weights` has one entry for each micro-batch. */
int logbook_settle(struct logbook *logbook, const double *weights, uint64_t micro_batches,
                   struct fault *fault);
/* Appends the values as JSON members, by name. */
void logbook_format(struct logbook *logbook, struct buffer *members);
/* Forgets them, for the next step. */
void logbook_clear(struct logbook *logbook);
void logbook_free(struct logbook *logbook);

/* A JSON number, or null for what JSON cannot hold. */
void append_json_number(struct buffer *out, double value);
