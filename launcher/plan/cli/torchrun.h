/* torchrun's other ways of giving its flags: by abbreviation, in PET_ variables and in --rdzv-conf.
 */
#pragma once

#include "launcher/plan/cli/flags.h"

struct torchrun_flag {
    const char *name;
    enum { PET_NONE, PET_VALUE, PET_SWITCH } variable;
};

/* All that torchrun has, whether or not they are honoured here. It ends with no name. */
extern const struct torchrun_flag torchrun_flags[];

/* Sets `*name` to the flag that `typed`, with its dashes, begins, or to NULL if there is none.
 * Fails if there are several. */
int torchrun_expand(const char *typed, const char **name, struct fault *fault);

struct pet_variable {
    char name[48];
    const char *value; /* NULL for a switch */
};

/* Returns 1 if the flag's variable gives the flag, 0 if it does not, or -1. */
int torchrun_read_variable(const struct torchrun_flag *flag, struct pet_variable *variable,
                           struct fault *fault);

int torchrun_configure_rendezvous(const struct flag_use *use);
