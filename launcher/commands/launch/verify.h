/* accel-launch --verify: whether the promise holds for a program's first steps. */
#pragma once

#include "launcher/plan/plan.h"

/* Returns the status to exit with. */
int verify_run(const struct plan *plan);
