/* This machine's part in recovery in place: it passes each new group on to its workers, and starts
 * the replacements of those that it has lost. */
#pragma once

#include "launcher/agent/attempt.h"

/* For ACTION_GROUP. */
void replacing_take_group(struct agent *agent, const char *data, size_t size);
/* For ACTION_REPLACE. */
void replacing_start(struct agent *agent, int rank);
