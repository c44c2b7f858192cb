/* Has accel-stack read workers' stacks, off the loop and within a time limit. */
#pragma once

#include "launcher/agent/attempt.h"

/* Reads the stacks of `pids`, one per local rank or 0, into the workers. With `thread` set, the one
 * process has crashed in that thread. `done` may be called before this returns. */
void stacks_read(struct agent *agent, const pid_t *pids, pid_t thread, void (*done)(void *),
                 void *context);
void stacks_read_all(struct agent *agent, void (*done)(void *agent));
/* For stacks that were read only to be looked at, which would pass for a later failure's. */
void stacks_forget(struct attempt *attempt);
void stacks_tick(struct agent *agent);
void stacks_cancel(struct agent *agent);
void stacks_on_exit(struct agent *agent, pid_t pid);
