/* Settings that the user gave a run, and that may change on resume. Leaving one out of a later
 * command keeps it, since falling back to a default would change the run, or prune it, unasked. */
#pragma once

#include <jansson.h>

#include "config/settings.h"

/* Whether the user has set it, rather than the program or a default. */
bool overrides_include(const struct settings *settings, enum setting_id id);

/* For the manifest; NULL if memory runs out. */
json_t *overrides_record(const struct settings *settings);
/* Sets those that the user has not set again, and appends their names and values to `kept`. */
int overrides_restore(struct settings *settings, const json_t *chosen, struct buffer *kept,
                      struct fault *fault);
/* Likewise, and takes on `workers` as training.reference_workers unless that is NULL or set. */
int overrides_recall(struct settings *settings, const json_t *chosen, const char *workers,
                     struct buffer *kept, struct fault *fault);
