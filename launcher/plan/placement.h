/* This launcher's place in the job: from the settings, or from whichever tool started it. */
#pragma once

#include "launcher/net/endpoint.h"
#include "launcher/plan/cli/request.h"
#include "launcher/plan/slurm.h"

enum { ANY_NODE_RANK = -1 };

enum starter {
    STARTED_BY_HAND,
    STARTED_BY_SRUN,
    STARTED_BY_MPIRUN,
    TO_CALL_SRUN, /* this process only has the launchers started */
    TO_CALL_MPIRUN,
};

struct placement {
    enum starter starter;
    struct slurm slurm;
    int least_nodes, most_nodes; /* launchers, strictly */
    int spare_nodes;             /* of `most_nodes`, those that wait in any one attempt */
    int node_rank;               /* or ANY_NODE_RANK */
    /* With several tasks per machine, each launcher has its task's share of the workers. */
    bool per_task;
    int local_rank, local_tasks;
    bool ignores_other_tasks; /* because of --standalone */

    /* `ports` is how many, from this one on, may be tried; 0 under mpirun, where it is found later.
     */
    struct endpoint rendezvous;
    int ports;
    bool rendezvous_is_master; /* it came from launch.master_addr and launch.master_port */
    char job_id[128];          /* launchers with another are strangers */
    struct buffer hosts;       /* for mpirun, with commas */
};

/* Call placement_free even if it fails. */
int placement_make(struct placement *placement, const struct request *request, struct fault *fault);
void placement_free(struct placement *placement);
void placement_warn(const struct placement *placement);

/* The most that the settings alone give; -1 if [cluster] is wrong wherever the job starts. */
int placement_count_nodes(const struct settings *settings, struct fault *fault);

/* Whether all the launchers write to one console, so that only one should speak for the job. */
static inline bool placement_shares_console(const struct placement *placement) {
    return placement->starter != STARTED_BY_HAND;
}

/* mpirun ends the job when any launcher dies. */
static inline bool placement_can_replace_node_0(const struct placement *placement) {
    return placement->most_nodes > 1 && placement->starter != STARTED_BY_MPIRUN;
}

static inline bool placement_delegates(const struct placement *placement) {
    return placement->starter == TO_CALL_SRUN || placement->starter == TO_CALL_MPIRUN;
}
