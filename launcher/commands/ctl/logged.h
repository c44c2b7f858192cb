/* The values that a program has logged, as a series for each name. */
#pragma once

#include <jansson.h>

#include "launcher/commands/ctl/series.h"

/* A program may log a new name in every step, and each name takes memory. */
enum { MOST_NAMES = 512 };

struct named_series {
    char *name;
    struct series series;
};

/* A zeroed struct is empty. */
struct logged_values {
    struct named_series named[MOST_NAMES]; /* in the order in which they first came */
    size_t count;
    bool has_more;   /* names than there was room for */
    json_t *indices; /* by the name as the file spells it, with its quotes and escapes */
};

/* Adds what a line of metrics.jsonl has under "user". The line may be a step's, or the one from
 * after the loop. */
void logged_add_line(struct logged_values *values, const char *line);
/* NULL if there is no such value. */
const struct series *logged_find(const struct logged_values *values, const char *name);
void logged_free(struct logged_values *values);
