/* A list of variables for a worker, each with the reason that it is there. */
#pragma once

#include "config/base/basics.h"

struct assignment {
    char *text;         /* "NAME=value", or just "NAME" to remove an inherited one */
    const char *origin; /* for --dry-run */
};

struct environment {
    struct assignment *list;
    size_t count;
};

/* A later assignment replaces an earlier one. `value` may be NULL to remove the variable. */
void environment_set(struct environment *environment, const char *name, const char *value,
                     const char *origin);
void environment_set_number(struct environment *environment, const char *name, int64_t value);
bool environment_mentions(const struct environment *environment, const char *name);
/* What a worker would see, given that it inherits the rest; NULL if nothing. */
const char *environment_get(const struct environment *environment, const char *name);

/* An array for execve: ours, overridden by `shared`, then by `own`. It borrows their strings. */
char **environment_compose(const struct environment *shared, const struct environment *own);
void environment_free(struct environment *environment);
