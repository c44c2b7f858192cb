/* A worker's view of the coordinator's term that it belongs to (see fence.h). */
#pragma once

#include "runtime/protocol/link.h"

/* Sets the link's `term` from the environment. */
int term_read(struct link *link, struct fault *fault);

/* The term's folder in `parent`, or with no term `parent` itself. */
struct path term_workspace(const struct link *link, const char *parent);

/* Returns 0 if there is no term or it still lasts, and otherwise -1 with errno set. The term may
 * end at any moment after that, so this proves something only about what was done before it. */
int term_check(const struct link *link);
/* If the term has ended, says so in `fault`. That explains a failed file operation better than the
 * operation's own error does. */
bool term_has_ended(const struct link *link, struct fault *fault);
