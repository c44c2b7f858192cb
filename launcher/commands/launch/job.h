/* Runs a plan to its verdict: the process's event loop, its signals and its exit, around one node.
 */
#pragma once

#include "launcher/plan/plan.h"

/* Returns the status to exit with. */
int job_run(const struct plan *plan);
