/* What the settings ask of Slurm. */
#pragma once

#include "config/settings.h"

/* A setting that goes to Slurm as it is. */
struct slurm_term {
    enum setting_id id;
    const char *option; /* "--time=" */
};

/* Ends with an entry that has no option. */
extern const struct slurm_term slurm_terms[];

/* Refuses a value that sbatch would refuse for its form. Those that pass need no quotes. */
int slurm_terms_check(const struct settings *settings, struct fault *fault);

/* How many nodes to ask for besides the spares; -1 if cluster.nodes is wrong. */
int slurm_terms_count_nodes(const struct settings *settings, struct fault *fault);
