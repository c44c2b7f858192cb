/* Where the workers are: at a hang, and for accel-ctl. */
#pragma once

#include "launcher/agent/attempt.h"

/* `blamed` has a byte for each local rank. EVENT_DIAGNOSED follows. */
void diagnosis_begin(struct agent *agent, const char *blamed, size_t size);
/* The attempt goes on, and the stacks of those who were not blamed would pass for a later
 * failure's. */
void diagnosis_end(struct attempt *attempt);
void diagnosis_tick(struct agent *agent);
/* REPORT_STACKS follows. */
void diagnosis_show_stacks(struct agent *agent);
