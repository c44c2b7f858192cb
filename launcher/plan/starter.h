/* The srun or mpirun command that starts this same launcher on every machine. */
#pragma once

#include "launcher/plan/plan.h"

/* Set for the launchers, which then take ALRM for a stop. It names a file for the verdict. */
#define DELEGATED_VARIABLE "ACCEL_DELEGATED"

/* Appends the words of the command, each ending with a NUL. */
void starter_command(const struct plan *plan, struct buffer *words);
