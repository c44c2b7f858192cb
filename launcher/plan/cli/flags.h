/* The flags besides those that the table of settings defines. */
#pragma once

#include "launcher/plan/cli/request.h"

struct flag;

/* One use of a flag. */
struct flag_use {
    struct request *request;
    const struct flag *flag;
    const char *typed; /* "--nproc_per_node" */
    const char *value;
    struct fault *fault;
};

struct flag {
    const char *name; /* one that ends in * stands for all that begin so */
    char letter;
    const char *placeholder; /* NULL if it takes no value */
    int (*apply)(const struct flag_use *use);
    const char *target;  /* a setting or variable for `apply`, or the reason for a refusal */
    const char *choices; /* the values allowed, each between spaces; NULL for any */
    const char *help;
};

/* Each ends with an entry that has no name. */
extern const struct flag own_flags[];
extern const struct flag foreign_flags[]; /* torchrun's and `accelerate launch`'s */

bool flag_exists(const char *name);
/* Why a flag of theirs that the tables lack cannot be honoured, or NULL. */
const char *foreign_refusal(const char *name);

/* Sets the setting or "env.NAME" called `name`. */
int flag_set(const struct flag_use *use, const char *name, const char *value);
/* Sets the flag's `target` to its value. */
int flag_set_target(const struct flag_use *use);
/* Sets launch.master_port, where 0 is a free one. */
int flag_set_port_to(const struct flag_use *use, const char *port);
/* The same, to the flag's value. */
int flag_set_port(const struct flag_use *use);
