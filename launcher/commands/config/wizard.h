/* accel-config's commands. Each returns 0, a status to exit with, or -1 with a fault. */
#pragma once

#include "launcher/base/support.h"
#include "launcher/commands/config/document.h"
#include "launcher/plan/hardware.h"

struct survey {
    struct hardware hardware;
    struct cards cards;
    bool has_mpi, has_slurm;
};

struct call {
    const char *file; /* from -c, or NULL */
    char **words;     /* after the command */
    int count;
    struct survey *survey;
};

/* survey.c */
void survey_take(struct survey *survey);
/* "2 GPUs (H100), 16 cores, MPI, no Slurm" */
void survey_print(const struct survey *survey);
int config_env(const struct call *call, struct fault *fault);

/* questions.c */
int config_ask(const struct call *call, struct fault *fault);

/* commands.c */
/* As accel-launch would resolve them. Call settings_free even if it fails. */
int config_resolve(struct settings *settings, const char *file, struct fault *fault);
int config_default(const struct call *call, struct fault *fault);
int config_show(const struct call *call, struct fault *fault);
int config_check(const struct call *call, struct fault *fault);
int config_set(const struct call *call, struct fault *fault);
int config_unset(const struct call *call, struct fault *fault);

/* import.c, sbatch.c, self_test.c */
int config_import(const struct call *call, struct fault *fault);
int config_sbatch(const struct call *call, struct fault *fault);
int config_test(const struct call *call, struct fault *fault);
