/* timings.jsonl: where each rank's time went. The periods lengthen with the job's age, so that a
 * month takes about two thousand lines. */
#pragma once

#include "launcher/coordinator/term.h"

void timings_open(struct coordinator *coordinator);
void timings_close(struct coordinator *coordinator);
void timings_tick(struct coordinator *coordinator);
void timings_end_attempt(struct coordinator *coordinator);
