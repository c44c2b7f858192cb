/* The Slurm job in which the launchers run. What asks Slurm or the disk waits for it. */
#pragma once

#include "launcher/plan/plan.h"
#include "launcher/system/scontrol.h"

struct allocation {
    struct slurm_job job; /* which cannot be requeued if Slurm does not answer */
    int requeues;         /* for want of a node, so far */
    bool has_lost_script; /* the batch script's machine is gone, so nothing would end the job */
};

static inline bool allocation_is_spread(const struct plan *plan) {
    return plan->placement.starter == STARTED_BY_SRUN && plan->placement.slurm.hosts > 1;
}

bool allocation_has_lost_script(const struct plan *plan);
/* `folder` is the run folder's descriptor, or -1. Only a launcher that has lost node 0 `has_doubts`
 * about the script. One that `insists` asks again if Slurm does not answer. */
struct allocation allocation_inspect(const struct plan *plan, int folder, bool has_doubts,
                                     bool insists);
/* Counts a requeue for want of a node. */
void allocation_count_requeue(const struct plan *plan, int folder);
/* Whether the job may be requeued for want of a node. */
bool allocation_can_requeue(const struct allocation *allocation, const struct plan *plan);
/* Appends, with commas, the nodes of the step in which not all launchers are `sound`. That has an
 * entry for each node rank. */
void allocation_list_unsound(const bool *sound, int node_ranks, struct buffer *out);
/* Requeues or cancels a job that has neither a coordinator nor a batch script. */
void allocation_abandon(const struct plan *plan, int folder, bool was_stopped);
/* For the process that has called srun or mpirun. Their own status would count a task that the job
 * has done without, and it may wait for ever for one that is cut off. It arrives only if the home
 * folder is shared. */
void allocation_tell_verdict(int status);
