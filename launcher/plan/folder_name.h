/* The run folder of a Slurm job that names none. */
#pragma once

#include "launcher/plan/plan.h"

/* Reads the disk, and in a requeued job marks the folder that it picks, so call it before the event
 * loop runs. Launchers that see the same accel-runs/ get the same answer, in any order. Node 0 says
 * on stderr if the job begins again although an earlier folder of it has a checkpoint. */
struct path folder_name_for_slurm(const struct plan *plan);
