/* The Open MPI parameters that the user or the site has set. A variable from the launcher would
 * override those in files, so it looks for them first. */
#pragma once

#include "config/base/buffer.h"
#include "launcher/base/environment.h"

/* Whether one of `names`, which end with NULL, is set for workers that run `program` with these
 * `variables`. If so, and `where` is not NULL, appends words such as "NAME in FILE" to it. */
bool mpi_parameter_is_set(const struct environment *variables, const char *program,
                          const char *const *names, struct buffer *where);
