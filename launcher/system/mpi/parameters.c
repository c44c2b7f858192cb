#include "launcher/system/mpi/parameters.h"

#include <libgen.h>
#include <string.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "config/base/files.h"
#include "launcher/base/support.h"

#define SITE_FILE "openmpi-mca-params.conf"
enum { MOST_FILE_BYTES = 1 << 20 };

struct search {
    const struct environment *variables;
    const char *const *names;
    struct buffer *where;
};

/* Lines are "name = value", or in a file for --tune "--mca name value". */
static const char *find_in_line(const struct search *search, char *line) {
    line[strcspn(line, "#")] = '\0';
    while (line) {
        const char *word = strsep(&line, " \t=");
        for (const char *const *name = search->names; *name; name++)
            if (strcmp(word, *name) == 0)
                return *name;
    }
    return NULL;
}

static bool search_file(const struct search *search, const char *path) {
    struct buffer text = {0};
    const char *found = NULL;
    file_read(path, MOST_FILE_BYTES, &text);
    for (char *rest = text.data; rest && !found;)
        found = find_in_line(search, strsep(&rest, "\n"));
    buffer_free(&text);
    if (found && search->where)
        buffer_printf(search->where, "%s in %s", found, path);
    return found;
}

static bool search_folder(const struct search *search, const char *folder) {
    return search_file(search, path_join(folder, "openmpi-mca-params-override.conf").text) ||
           search_file(search, path_join(folder, SITE_FILE).text);
}

static bool search_prefix(const struct search *search, const char *prefix) {
    return search_folder(search, path_join(prefix, "etc").text);
}

static bool search_home(const struct search *search, const char *home) {
    return search_file(search, path_join(home, ".openmpi/mca-params.conf").text);
}

/* `folder` may be the bin or the lib of an installation. */
static bool search_beside(const struct search *search, const char *folder) {
    return search_prefix(search, path_join(folder, "..").text);
}

static bool search_list(const struct search *search, const char *variable, const char *separators,
                        bool (*search_item)(const struct search *, const char *)) {
    const char *list = environment_get(search->variables, variable);
    char *copy = format_text("%s", list ? list : "");
    bool found = false;
    for (char *rest = copy; rest && !found;) {
        const char *item = strsep(&rest, separators);
        found = *item && search_item(search, item);
    }
    free(copy);
    return found;
}

static bool search_variables(const struct search *search) {
    for (const char *const *name = search->names; *name; name++) {
        char variable[128];
        snprintf(variable, sizeof variable, "OMPI_MCA_%s", *name);
        const char *value = environment_get(search->variables, variable);
        if (value && search->where)
            buffer_printf(search->where, "%s=%s", variable, value);
        if (value)
            return true;
    }
    return false;
}

/* An Open MPI that stands behind another in PATH is not the one in use. */
static bool search_beside_mpirun(const struct search *search) {
    const char *list = environment_get(search->variables, "PATH");
    char *copy = format_text("%s", list ? list : "");
    const char *folder = NULL;
    for (char *rest = copy; rest && !folder;) {
        const char *item = strsep(&rest, ":");
        folder = access(path_join(item, "mpirun").text, X_OK) == 0 ? item : NULL;
    }
    bool found = folder && search_beside(search, folder);
    free(copy);
    return found;
}

/* Which Open MPI a worker will load is not known, so every one within its reach counts. */
static bool search_installations(const struct search *search, const char *program) {
    struct utsname system = {0};
    uname(&system);
    char red_hat[sizeof system.machine + 16];
    snprintf(red_hat, sizeof red_hat, "/etc/openmpi-%s", system.machine);
    struct path copy = {""};
    snprintf(copy.text, sizeof copy.text, "%s", program);
    return search_list(search, "OPAL_SYSCONFDIR", "", search_folder) ||
           search_list(search, "OPAL_PREFIX", "", search_prefix) ||
           search_list(search, "LD_LIBRARY_PATH", ":", search_beside) ||
           search_beside(search, dirname(copy.text)) || search_beside_mpirun(search) ||
           search_folder(search, "/etc/openmpi") || search_folder(search, red_hat);
}

bool mpi_parameter_is_set(const struct environment *variables, const char *program,
                          const char *const *names, struct buffer *where) {
    static const char *const file_lists[] = {
        "OMPI_MCA_mca_base_param_files", "OMPI_MCA_mca_param_files",
        "OMPI_MCA_mca_base_param_file_prefix", "OMPI_MCA_mca_base_envar_file_prefix"};
    struct search search = {variables, names, where};
    bool found = search_variables(&search);
    for (size_t i = 0; i < COUNT_OF(file_lists) && !found; i++)
        found = search_list(&search, file_lists[i], ",:", search_file);
    return found || search_list(&search, "HOME", "", search_home) ||
           search_installations(&search, program);
}
