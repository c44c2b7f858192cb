/* Asking things of Slurm's controller, through its commands.
 *
 * Each call blocks, for a limited time, so it belongs on a helper thread. Its children are left for
 * the main thread to reap. Nothing is printed: what a command says goes into the fault.
 * `job` is "50", or "50_3" in an array. */
#pragma once

#include "config/base/fault.h"

struct slurm_job {
    bool is_running;
    int restarts;
    bool can_requeue; /* it is a batch job, and Slurm would let us requeue it */
    int64_t left_ns;  /* until its time limit; NEVER without one */
};

int scontrol_describe(const char *job, struct slurm_job *description, struct fault *fault);

/* Requeues the job, and adds the nodes of `avoid` ("n1,n2", or "") to those that it excludes.
 * Returns 0; or 1 if it was requeued but may get those nodes again, and the fault says why; or -1.
 * Slurm sends TERM to every process of the job, usually before this returns. */
int scontrol_requeue(const char *job, const char *avoid, struct fault *fault);

/* Ends the job, which frees its nodes, unless it has been requeued meanwhile. TERM follows as it
 * does a requeue. */
int scontrol_cancel(const char *job, struct fault *fault);

/* Whether the srun that started this task can no longer be reached, as when the batch script's
 * machine has died. False if there is no telling. It waits a few seconds at most. */
bool srun_is_gone(int64_t patience_ns);
