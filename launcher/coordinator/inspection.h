/* Under srun, keeps track of what Slurm would allow, and of whether the batch script still lives.
 * If it does not, the coordinator stands in for it. */
#pragma once

#include "launcher/coordinator/allocation.h"
#include "launcher/coordinator/term.h"

void inspection_open(struct coordinator *coordinator);
void inspection_close(struct coordinator *coordinator);
/* It may give the policy an event. */
void inspection_tick(struct coordinator *coordinator);
/* What was last found. */
struct allocation inspection_findings(const struct coordinator *coordinator);
