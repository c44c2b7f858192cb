/* Has srun or mpirun start this same command on every machine, and waits for it.
 *
 * Both kill their tasks within a second of TERM. So a stop travels to the launchers as ALRM through
 * mpirun, or by scancel, and only a second Ctrl-C reaches the tool itself. */
#pragma once

#include "launcher/plan/plan.h"

/* Returns the status to exit with. */
int delegate_run(const struct plan *plan);
