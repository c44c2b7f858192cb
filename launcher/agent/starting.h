/* Starts an attempt's processes. What needs the disk or PMIx is made by an errand first, and the
 * keeper is forked once that is back. */
#pragma once

#include "launcher/agent/attempt.h"

/* For COMMAND_START. False if it makes no sense. */
bool starting_begin(struct agent *agent, const struct message *command);
void starting_tick(struct agent *agent);
void starting_discard_plan(struct plan *plan);
