#include "launcher/plan/program.h"

#include <errno.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "config/base/words.h"
#include "launcher/base/support.h"

#define WHEEL_MARK "libexec/accel/from-wheel"
#define fail_with(status, ...) (fault_set(__VA_ARGS__), (int)(status))

static bool is_usable(const char *path, int mode) {
    struct stat status;
    return stat(path, &status) == 0 && S_ISREG(status.st_mode) && access(path, mode) == 0;
}

static bool is_same_file(const char *a, const char *b) {
    struct stat first, second;
    return stat(a, &first) == 0 && stat(b, &second) == 0 && first.st_dev == second.st_dev &&
           first.st_ino == second.st_ino;
}

/* The PATH that the workers get. */
static const char *search_folders(const struct settings *settings) {
    const char *given = settings_variable(settings, "PATH"), *inherited = getenv("PATH");
    return given ? given : inherited ? inherited : "/usr/local/bin:/usr/bin:/bin";
}

/* The first folder that has any of `names` wins, so an active environment's Python does. */
static bool search_path(const struct settings *settings, const char *const *names,
                        struct path *found) {
    char *folders = format_text("%s", search_folders(settings)), *rest = folders;
    bool any = false;
    while (rest && !any) {
        const char *folder = strsep(&rest, ":");
        for (const char *const *name = names; *name && !any; name++) {
            *found = path_join(*folder ? folder : ".", *name);
            any = is_usable(found->text, X_OK);
        }
    }
    free(folders);
    return any;
}

bool program_is_in_path(const char *name) {
    static const struct settings none;
    struct path found;
    return search_path(&none, (const char *[]){name, NULL}, &found);
}

static int check_named(const char *path, int mode, struct fault *fault) {
    struct stat status;
    if (stat(path, &status) < 0)
        return fail_with(errno == EACCES ? EXIT_CANNOT_RUN : EXIT_NOT_FOUND, fault,
                         "cannot run %s: %s", path, strerror(errno));
    if (S_ISDIR(status.st_mode))
        return fail_with(EXIT_CANNOT_RUN, fault, "cannot run %s: it is a folder", path);
    if (access(path, mode) < 0)
        return fail_with(EXIT_CANNOT_RUN, fault, "cannot run %s: %s", path,
                         mode == X_OK ? "it is not executable; try chmod +x" : strerror(errno));
    return 0;
}

static int find_executable(const struct settings *settings, const char *name, struct path *path,
                           struct fault *fault) {
    if (strchr(name, '/')) {
        snprintf(path->text, sizeof path->text, "%s", name);
        return check_named(name, X_OK, fault);
    }
    struct path local = path_join(".", name);
    if (!search_path(settings, (const char *[]){name, NULL}, path)) {
        *path = local;
        if (*name && access(local.text, F_OK) == 0)
            return check_named(local.text, X_OK, fault);
        return fail_with(EXIT_NOT_FOUND, fault,
                         "cannot run \"%.200s\": it is neither in PATH nor in the current folder",
                         name);
    }
    if (is_usable(local.text, X_OK) && !is_same_file(local.text, path->text))
        return fail_with(EXIT_WRONG_SETTING, fault, "%s is both %s and %s; name the one you mean",
                         name, local.text, path->text);
    return 0;
}

/* A wheel's launcher belongs to the environment that it was installed in, active or not. After
 * `pip install --user` there is no Python beside it. */
static bool find_own_python(struct path *path) {
    *path = installed_file("bin/python3");
    return access(installed_file(WHEEL_MARK).text, F_OK) == 0 && is_usable(path->text, X_OK);
}

int program_find_python(const struct settings *settings, struct path *path, struct fault *fault) {
    const char *chosen = getenv("PYTHON_EXEC");
    if (chosen && *chosen)
        return find_executable(settings, chosen, path, fault);
    if (find_own_python(path) ||
        search_path(settings, (const char *[]){"python3", "python", NULL}, path))
        return 0;
    return fail_with(EXIT_NOT_FOUND, fault,
                     "PATH has neither python3 nor python; activate an environment, or set "
                     "PYTHON_EXEC");
}

int program_find(struct program *program, const struct request *request, struct fault *fault) {
    char *name = request->argv[request->program_at];
    bool is_script = !request->as_module && !request->without_python && ends_with(name, ".py");
    program->argv = allocate((size_t)request->argc + 4, sizeof *program->argv);
    program->argc = 0;
    int status = is_script ? check_named(name, R_OK, fault) : 0;
    if (status == 0 && (is_script || request->as_module)) {
        status = program_find_python(&request->settings, &program->path, fault);
        program->argv[program->argc++] = program->path.text;
        program->argv[program->argc++] = "-u";
        if (request->as_module)
            program->argv[program->argc++] = "-m";
    } else if (status == 0) {
        status = find_executable(&request->settings, name, &program->path, fault);
    }
    for (int i = request->program_at; i < request->argc; i++)
        program->argv[program->argc++] = request->argv[i];
    return status;
}
