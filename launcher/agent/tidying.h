/* Removes what an attempt's processes have needed. The attempt is reported as swept after that, or
 * once a disk has kept it waiting for two seconds. */
#pragma once

#include "launcher/agent/attempt.h"

/* Once no process is left. */
void tidying_begin(struct agent *agent);
void tidying_tick(struct agent *agent);
/* Once the coordinator has spoken of the attempt. */
void tidying_forget_attempt(struct agent *agent);
