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

struct request {
    enum request_kind kind;
    struct settings settings;
    const struct hardware *hardware;
    const char *config_file;
    char **argv;
    int argc;
    int options_end; /* where more options could be inserted */
    int program_at;
    bool as_module, without_python, expects_gpus;
    bool standalone;        /* one machine, whatever started this launcher */
    bool workers_are_total; /* --num-processes counts over all machines */
    /* torchrun's choices of what reaches the console, as typed */
    const char *redirects, *tee, *shown_ranks;
};

/* Reads the flags into the request. Call settings_free even if it fails. */
int request_parse(struct request *request, int argc, char **argv, const struct hardware *hardware,
                  struct fault *fault);

/* The same command, made to resume in `run_dir`. If that has `moved`, it overrides the name that
 * the user gave. */
void request_resume_command(const struct request *request, const char *run_dir, bool moved,
                            struct buffer *out);
