/* Serves accel-ctl, one request at a time. The files are handled by errands, since the run folder
 * may be on a slow server. */
#pragma once

#include "launcher/coordinator/term.h"

/* Once the office is open, and again if its control folder has been made anew. */
void control_open(struct coordinator *coordinator);
/* The rest do nothing before that. */
void control_close(struct coordinator *coordinator);
void control_tick(struct coordinator *coordinator);
/* Our own agent has answered COMMAND_SAMPLE, so a request can be judged by how things stand. */
void control_on_fresh_samples(struct coordinator *coordinator);
/* One machine's part of the answer to `accel-ctl stacks`. */
void control_take_stacks(struct coordinator *coordinator, const char *text);
