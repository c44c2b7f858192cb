/* What the workers of `accel-config test` have reported, and what that says of the machines that
 * the settings describe. */
#pragma once

#include "config/settings.h"
#include "runtime/protocol/self_test.h"

struct finding {
    const char *of[SELF_TEST_FIELD_COUNT];
};

/* A zeroed struct is empty. */
struct findings {
    char *text;           /* into which the list points */
    struct finding *list; /* by node, and then by device */
    size_t count;
};

/* Replaces the findings with those in a job's stdout, and prints its other lines. */
void findings_read(struct findings *findings, const char *output);
void findings_free(struct findings *findings);

/* Prints a line for each device that is wrong or slow. Returns how many there are. */
size_t findings_print_faults(const struct findings *findings);

/* For a job that has succeeded: prints each device, and what the settings ask for that the job did
 * not reach. `command` would run the test again. Returns the status to exit with. */
int findings_conclude(const struct findings *findings, const struct settings *settings,
                      bool in_slurm_job, const char *command);

/* Whether the settings describe nodes that only Slurm can give. */
bool findings_need_slurm(const struct settings *settings);
