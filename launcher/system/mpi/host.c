#include "launcher/system/mpi/host.h"

#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "config/base/words.h"
#include "launcher/base/support.h"

struct mpi_host {
    uv_loop_t *loop;
    const struct pmix_plugin *plugin; /* NULL if it is not running */
    struct mpi_calls calls;
    char world[64]; /* empty between attempts */
    struct fence *fence;
    struct pmi_server *pmi;
    uv_async_t wake;
    pthread_mutex_t lock;
    struct buffer inbox; /* from PMIx's thread */
};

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

struct mpi_host *mpi_host_open(uv_loop_t *loop, struct mpi_calls calls) {
    /* It is never freed, since libpmix's thread may call with it until the process ends. */
    static struct mpi_host host = {.lock = PTHREAD_MUTEX_INITIALIZER};
    host.loop = loop;
    host.calls = calls;
    return &host;
}

int mpi_host_start(struct mpi_host *host, const char *host_name, struct fault *fault) {
    const struct pmix_plugin *plugin = pmix_plugin_load(fault);
    struct path folder;
    if (!plugin || make_folder(&folder, temporary_folder(), fault) < 0)
        return -1;
    mpi_forget_outer_job();
    /* Its shared-memory stores can be left locked by a rank that is killed. */
    setenv("PMIX_MCA_gds", "hash", 1);
    host->plugin = plugin;
    uv_async_init(host->loop, &host->wake, read_inbox);
    host->wake.data = host;
    int result =
        plugin->start(folder.text, host_name, &(struct pmix_calls){on_fence, on_news, host}, fault);
    /* The server's files are for tools that look for it, whereas the ranks are given its address.
     * Without them, a launcher that is killed between attempts leaves nothing behind. */
    folder_remove(folder.text);
    if (result < 0)
        mpi_host_close(host);
    return result;
}

/* PMIx_server_finalize is not called: it can wait for ever on a world whose ranks were killed. */
void mpi_host_close(struct mpi_host *host) {
    if (!host || !host->plugin)
        return;
    pthread_mutex_lock(&host->lock);
    host->plugin = NULL;
    buffer_free(&host->inbox);
    pthread_mutex_unlock(&host->lock);
    uv_close((uv_handle_t *)&host->wake, NULL);
}

void mpi_host_begin_world(struct mpi_host *host, const struct pmix_world *description,
                          bool offers_pmi, struct mpi_world *world) {
    host->pmi = offers_pmi ? pmi_open(host->loop, description, host->calls) : NULL;
    snprintf(host->world, sizeof host->world, "%s", description->name);
    world->plugin = host->plugin;
}

struct pmi_server *mpi_host_pmi(const struct mpi_host *host) {
    return host->pmi;
}

int mpi_world_open(struct mpi_world *world, struct pmix_world description, struct fault *fault) {
    /* Open MPI's segments lie here, and outlive ranks that are killed. */
    if (make_folder(&world->folder, "/dev/shm", fault) < 0 &&
        make_folder(&world->folder, temporary_folder(), fault) < 0)
        return -1;
    description.folder = world->folder.text;
    return world->plugin->add_world(&description, fault);
}

void mpi_world_close(const struct mpi_world *world) {
    if (!world->folder.text[0])
        return;
    world->plugin->remove_world(world->name);
    folder_remove(world->folder.text);
}

int mpi_world_add_rank(const struct mpi_world *world, int rank, struct environment *own,
                       struct fault *fault) {
    static const char *const folders[] = {"OMPI_MCA_btl_vader_backing_directory",
                                          "OMPI_MCA_btl_sm_backing_directory", "PMIX_SERVER_TMPDIR",
                                          "PMIX_SYSTEM_TMPDIR"};
    char **variables = NULL;
    int result = world->plugin->add_rank(world->name, rank, &variables, fault);
    for (size_t i = 0; variables && variables[i]; i++) {
        char *value = variables[i];
        const char *name = strsep(&value, "=");
        environment_set(own, name, value, "PMIx");
        free(variables[i]);
    }
    free((void *)variables);
    /* Without this, Open MPI 4 silently runs every worker as rank 0 of 1. */
    environment_set(own, "OMPI_MCA_schizo", "^orte,slurm", "PMIx");
    for (size_t i = 0; i < COUNT_OF(folders); i++)
        environment_set(own, folders[i], world->folder.text, "PMIx");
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
    mpi_host_finish_fence(host, NULL, 0);
    host->world[0] = '\0';
}
