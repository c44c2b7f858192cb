/* The coordinator's side of one attempt: its start and actions go out to the machines that they
 * concern, and what all machines must share is gathered and sent back. */
#pragma once

#include "launcher/coordinator/term.h"

/* Makes the table of ranks, and sends every machine its part. */
void relay_begin_attempt(struct coordinator *coordinator);
/* Does nothing between attempts. */
void relay_end_attempt(struct coordinator *coordinator);
/* Empties the rank's row, for its replacement. */
void relay_forget_process(struct coordinator *coordinator, int rank);
void relay_action(struct coordinator *coordinator, struct action action);
void relay_take_fence(struct coordinator *coordinator, const struct message *report);
void relay_take_bootstrap(struct coordinator *coordinator, const struct message *report);
/* The event "start", once there is a folder to record it in. */
void relay_record_start(struct coordinator *coordinator);
