/* What Slurm's variables say about this process. */
#pragma once

#include "config/base/fault.h"
#include "config/settings.h"

struct slurm {
    bool in_job;
    bool in_step; /* started by srun, rather than by a batch script or salloc's shell */
    char job[48]; /* as scontrol wants it: "50", or "50_3" in an array */
    int job_nodes;

    /* The step's: */
    int step;
    int tasks, hosts;
    int position; /* of this task, counting machine by machine whatever the distribution */
    int local_rank, local_tasks;
    bool several_per_node;
    bool is_task;      /* srun started this very process, so its other tasks are launchers too */
    bool in_shell;     /* it was typed into the shell of `srun --pty`, which only task 0 has */
    int gpus_per_task; /* or 0 if the step's GPUs were not asked for that way */
    char first_host[256];
};

int slurm_detect(struct slurm *slurm, struct fault *fault);

/* How many tasks the step has on its node of that number. */
int slurm_tasks_on(int node);
/* How long before its time limit a job is to be warned. */
double slurm_warning_lead_s(const struct settings *settings);

/* A variable's value as a count, or `otherwise`. */
int count_variable(const char *name, int otherwise);
