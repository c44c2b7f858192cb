/* What the command line asks for. */
#pragma once

#include "config/settings.h"
#include "launcher/plan/hardware.h"

enum request_kind {
    REQUEST_RUN,
    REQUEST_DRY_RUN,
    REQUEST_HELP,
    REQUEST_HELP_SETTINGS,
    REQUEST_VERSION,
};

/* Each is a list of words that end in NUL. */
struct accelerate {
    struct buffer shared;    /* flags that it is told of, if it is asked */
    struct buffer own;       /* flags for which it must be asked */
    struct buffer variables; /* its answer: a name, then a value */
};

struct request {
    enum request_kind kind;
    struct settings settings;
    const struct hardware *hardware;
    const char *config_file;
    char **argv;
    int argc;
    int options_end; /* where more options could be inserted */
    int program_at;
    bool as_module, without_python;
    bool verifies;
    const char *expects_gpus; /* the flag or file that asks for several, or NULL */
    bool is_torchruns;        /* it has a flag that `accelerate launch` lacks */
    bool standalone;          /* one machine, whatever started this launcher */
    bool workers_are_total;   /* --num-processes counts over all machines */
    /* torchrun's choices of what reaches the console, as typed */
    const char *redirects, *tee, *shown_ranks;
    struct buffer flag_names; /* of those that it has, each between spaces */
    struct accelerate accelerate;
    struct buffer warnings; /* each ends in NUL */
};

/* Reads the PET_ variables and then the flags. Call request_free even if it fails. */
int request_parse(struct request *request, int argc, char **argv, const struct hardware *hardware,
                  struct fault *fault);

/* Adds the other sources of settings: the INI file, which `file` may name, the ACCEL_ variables,
 * and Accelerate's answer. */
int request_resolve(struct request *request, const char *file, struct fault *fault);
void request_free(struct request *request);
/* Keeps a warning for the one launcher that speaks for the job. */
void request_warn(struct request *request, const char *format, ...) PRINTF_LIKE(2, 3);

/* The same command, made to resume in `run_dir`. If that has `moved`, it overrides the name that
 * the user gave. */
void request_resume_command(const struct request *request, const char *run_dir, bool moved,
                            struct buffer *out);
