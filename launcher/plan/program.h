/* Finding what to run. */
#pragma once

#include "config/base/files.h"
#include "launcher/plan/cli/request.h"

struct program {
    struct path path;
    char **argv; /* ends with NULL; the words are the request's or static */
    int argc;
};

/* Returns 0, or the status to exit with. Free `argv` in either case. */
int program_find(struct program *program, const struct request *request, struct fault *fault);

/* The Python that runs scripts. Returns 0, or the status to exit with. */
int program_find_python(const struct settings *settings, struct path *path, struct fault *fault);

/* The launcher's own Python files, for installed_file. */
#define PYTHON_FOLDER "libexec/accel/python"
bool program_is_in_path(const char *name);
