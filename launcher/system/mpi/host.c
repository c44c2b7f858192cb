#include "launcher/system/mpi/host.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "config/base/words.h"
#include "launcher/base/support.h"

/* Followed by the fence's data. */
struct letter {
    char world[64];
    struct fence *fence; /* NULL for news of a rank */
    enum rank_news news;
    int rank, status;
    size_t size;
};

static bool is_outer_mpi_variable(const char *entry) {
    static const char *const outer[] = {"OMPI_MCA_orte_",
                                        "OMPI_MCA_ess",
                                        "OMPI_MCA_pmix",
                                        "OMPI_MCA_mpi_oversubscribe",
                                        "OMPI_MCA_hwloc_base_binding",
                                        "OMPI_MCA_shmem_RUNTIME",
                                        "OMPI_MCA_initial_wdir",
                                        "I_MPI_PMI_LIBRARY="};
    for (size_t i = 0; i < COUNT_OF(outer); i++)
        if (starts_with(entry, outer[i]))
            return true;
    return (starts_with(entry, "OMPI_") && !starts_with(entry, "OMPI_MCA_")) ||
           (starts_with(entry, "PMIX_") && !starts_with(entry, "PMIX_MCA_") &&
            !starts_with(entry, "PMIX_INSTALL_")) ||
           starts_with(entry, "PMI_") || starts_with(entry, "MPI_LOCAL");
}

const struct pmix_plugin *pmix_plugin_load(struct fault *fault) {
    struct path path = installed_file(PMIX_PLUGIN);
    if (access(path.text, F_OK) < 0) {
        fault_set(fault,
                  "this accel was built without MPI; install libopenmpi-dev and libpmix-dev, "
                  "and build it again");
        return NULL;
    }
    void *library = dlopen(path.text, RTLD_NOW | RTLD_GLOBAL);
    const struct pmix_plugin *plugin = library ? dlsym(library, PMIX_PLUGIN_SYMBOL) : NULL;
    if (!plugin)
        fault_set(fault, "MPI needs libpmix on this machine: %s", dlerror());
    return plugin;
}

static void post(struct mpi_host *host, const char *world, struct letter letter, const void *data) {
    snprintf(letter.world, sizeof letter.world, "%s", world);
    pthread_mutex_lock(&host->lock);
    if (host->plugin) {
        buffer_append(&host->inbox, &letter, sizeof letter);
        buffer_append(&host->inbox, data, letter.size);
        must_have(host->inbox.failed ? NULL : host);
        uv_async_send(&host->wake);
    }
    pthread_mutex_unlock(&host->lock);
}

static void on_fence(void *host, const char *world, struct fence *fence, const void *data,
                     size_t size) {
    post(host, world, (struct letter){.fence = fence, .size = size}, data);
}

static void on_news(void *host, const char *world, int rank, enum rank_news news, int status) {
    post(host, world, (struct letter){.news = news, .rank = rank, .status = status}, NULL);
}

static void read_inbox(uv_async_t *wake) {
    struct mpi_host *host = wake->data;
    pthread_mutex_lock(&host->lock);
    struct buffer letters = host->inbox;
    host->inbox = (struct buffer){0};
    pthread_mutex_unlock(&host->lock);
    struct letter letter;
    for (size_t at = 0; at < letters.size; at += sizeof letter + letter.size) {
        memcpy(&letter, letters.data + at, sizeof letter);
        bool current = strcmp(letter.world, host->world) == 0;
        if (letter.fence && (!current || host->fence)) {
            host->plugin->finish_fence(letter.fence, NULL, 0);
        } else if (letter.fence) {
            host->fence = letter.fence;
            host->calls.on_fence(host->calls.context, letters.data + at + sizeof letter,
                                 letter.size);
        } else if (current) {
            host->calls.on_news(host->calls.context, letter.rank, letter.news, letter.status);
        }
    }
    buffer_free(&letters);
}

void mpi_host_catch_up(struct mpi_host *host) {
    if (host->plugin)
        read_inbox(&host->wake);
    pmi_catch_up(host->pmi);
}

static void remove_folder(struct path *folder) {
    if (folder->text[0])
        folder_remove(folder->text);
    folder->text[0] = '\0';
}

static int make_folder(struct path *folder, const char *parent, struct fault *fault) {
    *folder = path_join(parent, "accel-mpi-XXXXXX");
    if (mkdtemp(folder->text))
        return 0;
    folder->text[0] = '\0';
    return fail(fault, "cannot make a folder for MPI in %s: %s", parent, strerror(errno));
}

void mpi_forget_outer_job(void) {
    for (size_t i = 0; environ[i];) {
        if (!is_outer_mpi_variable(environ[i]) || !strchr(environ[i], '=')) {
            i++;
            continue;
        }
        char *name = format_text("%.*s", (int)strcspn(environ[i], "="), environ[i]);
        unsetenv(name);
        free(name);
    }
}

int mpi_host_start(struct mpi_host *host, uv_loop_t *loop, const char *host_name,
                   struct mpi_calls calls, struct fault *fault) {
    const struct pmix_plugin *plugin = pmix_plugin_load(fault);
    const char *temporary = getenv("TMPDIR");
    if (!plugin ||
        make_folder(&host->folder, temporary && *temporary ? temporary : "/tmp", fault) < 0)
        return -1;
    mpi_forget_outer_job();
    /* Its shared-memory stores can be left locked by a rank that is killed. */
    setenv("PMIX_MCA_gds", "hash", 1);
    host->plugin = plugin;
    host->calls = calls;
    pthread_mutex_init(&host->lock, NULL);
    uv_async_init(loop, &host->wake, read_inbox);
    host->wake.data = host;
    if (plugin->start(host->folder.text, host_name, &(struct pmix_calls){on_fence, on_news, host},
                      fault) == 0)
        return 0;
    mpi_host_stop(host);
    return -1;
}

/* PMIx_server_finalize is not called: it can wait for ever on a world whose ranks were killed. */
void mpi_host_stop(struct mpi_host *host) {
    if (!host->plugin)
        return;
    pthread_mutex_lock(&host->lock);
    host->plugin = NULL;
    buffer_free(&host->inbox);
    pthread_mutex_unlock(&host->lock);
    uv_close((uv_handle_t *)&host->wake, NULL);
    remove_folder(&host->folder);
}

int mpi_host_begin_world(struct mpi_host *host, struct pmix_world world, struct fault *fault) {
    /* Open MPI's segments lie here, and outlive ranks that are killed. */
    if (make_folder(&host->world_folder, "/dev/shm", fault) < 0 &&
        make_folder(&host->world_folder, host->folder.text, fault) < 0)
        return -1;
    snprintf(host->world, sizeof host->world, "%s", world.name);
    world.folder = host->world_folder.text;
    return host->plugin->add_world(&world, fault);
}

int mpi_host_add_rank(struct mpi_host *host, int rank, struct environment *own,
                      struct fault *fault) {
    char **variables = NULL;
    int result = host->plugin->add_rank(host->world, rank, &variables, fault);
    for (size_t i = 0; variables && variables[i]; i++) {
        char *value = variables[i];
        const char *name = strsep(&value, "=");
        environment_set(own, name, value, "PMIx");
        free(variables[i]);
    }
    free((void *)variables);
    /* Without this, Open MPI 4 silently runs every worker as rank 0 of 1. */
    environment_set(own, "OMPI_MCA_schizo", "^orte,slurm", "PMIx");
    environment_set(own, "OMPI_MCA_btl_vader_backing_directory", host->world_folder.text, "PMIx");
    environment_set(own, "OMPI_MCA_btl_sm_backing_directory", host->world_folder.text, "PMIx");
    return result;
}

void mpi_host_finish_fence(struct mpi_host *host, const void *data, size_t size) {
    if (pmi_finish_barrier(host->pmi, data, size))
        return;
    if (host->fence)
        host->plugin->finish_fence(host->fence, data, size);
    host->fence = NULL;
}

void mpi_host_end_world(struct mpi_host *host) {
    pmi_close(host->pmi);
    host->pmi = NULL;
    if (!host->world[0])
        return;
    mpi_host_finish_fence(host, NULL, 0);
    host->plugin->remove_world(host->world);
    host->world[0] = '\0';
    remove_folder(&host->world_folder);
}
