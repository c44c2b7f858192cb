/* A communicator of MPI's, whose calls a thread of its own makes. When a peer dies, Open MPI may
 * never return from one, and the caller must stay free to rescue. A program that uses MPI itself
 * decides which thread may call it, so there the calls are made directly. */
#include "runtime/comm/transport.h"

#include <dlfcn.h>
#include <errno.h>
#include <semaphore.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/clock.h"
#include "config/base/thread.h"
#include "runtime/comm/mpi/plugin/plugin.h"
#include "runtime/protocol/result.h"

#define LOOK_EVERY_NS (20 * NS_PER_MS)
enum { LOOKS_AFTER_ABORT = 10 };

struct proxy {
    struct transport base;
    const struct mpi_plugin *plugin;
    void *communicator;
    bool threaded, stuck, stopping;
    pthread_t thread;
    sem_t asked, answered;
    struct mpi_request request;
    _Atomic uint32_t aborted; /* the board's, which a stuck thread would outlive */
    bool done;
};

static void *serve(void *argument) {
    struct proxy *proxy = argument;
    while (sem_wait(&proxy->asked) == 0 && !proxy->stopping) {
        proxy->done = proxy->plugin->carry_out(&proxy->request);
        sem_post(&proxy->answered);
    }
    return NULL;
}

static bool is_called_off(const struct proxy *proxy) {
    return link_aborted(proxy->base.link) || proxy->base.cancelled;
}

static bool ask_thread(struct proxy *proxy) {
    proxy->request.aborted = &proxy->aborted;
    sem_post(&proxy->asked);
    for (int looks = 0; looks < LOOKS_AFTER_ABORT;) {
        /* Setting the wall clock can only move the next look, since an answer ends the wait. */
        struct timespec now;
        clock_gettime(CLOCK_REALTIME, &now);
        struct timespec deadline =
            timespec_from_ns(now.tv_sec * NS_PER_S + now.tv_nsec + LOOK_EVERY_NS);
        if (sem_timedwait(&proxy->answered, &deadline) == 0)
            return proxy->done;
        if (errno == ETIMEDOUT && is_called_off(proxy)) {
            atomic_store(&proxy->aborted, 1);
            looks++;
        }
    }
    proxy->stuck = true;
    return false;
}

/* What comes back is in the proxy's `request`. */
static int carry_out(struct transport *transport, struct mpi_request request, struct fault *fault) {
    struct proxy *proxy = (struct proxy *)transport;
    if (proxy->stuck || is_called_off(proxy))
        return fail_aborted(fault);
    proxy->request = request;
    proxy->request.communicator = proxy->communicator;
    proxy->request.aborted = &transport->link->board->aborted;
    if (proxy->threaded ? ask_thread(proxy) : proxy->plugin->carry_out(&proxy->request))
        return 0;
    if (transport->cancelled || link_await_interruption(transport->link))
        return fail_aborted(fault);
    return fail_as(ACCEL_ERROR_HARDWARE, fault, "MPI failed: %s", proxy->request.error);
}

static int all_gather(struct transport *transport, void *all, uint64_t bytes_each,
                      struct fault *fault) {
    return carry_out(transport, (struct mpi_request){NETWORK_ALL_GATHER, all, .bytes = bytes_each},
                     fault);
}

static int broadcast(struct transport *transport, void *data, uint64_t bytes, int root,
                     struct fault *fault) {
    return carry_out(transport, (struct mpi_request){NETWORK_BROADCAST, data, bytes, .rank = root},
                     fault);
}

static int transfer(struct transport *transport, const struct transfer *transfers, size_t count,
                    struct fault *fault) {
    return carry_out(
        transport,
        (struct mpi_request){NETWORK_TRANSFER, .transfers = transfers, .transfer_count = count},
        fault);
}

static int all_reduce(struct transport *transport, float *values, uint64_t count,
                      struct fault *fault) {
    return carry_out(
        transport,
        (struct mpi_request){NETWORK_ALL_REDUCE, values, .bytes = count * sizeof *values}, fault);
}

/* MPI has no way to let go of a peer. */
static void abort_transport(struct transport *transport) {
    (void)transport;
}

static bool close_transport(struct transport *transport, bool together) {
    struct proxy *proxy = (struct proxy *)transport;
    struct fault ignored;
    transport->cancelled = false;
    if (together)
        carry_out(transport, (struct mpi_request){.operation = NETWORK_CLOSE}, &ignored);
    if (proxy->stuck) {
        pthread_detach(proxy->thread);
        return false;
    }
    if (proxy->threaded) {
        proxy->stopping = true;
        sem_post(&proxy->asked);
        pthread_join(proxy->thread, NULL);
    }
    free(proxy);
    return true;
}

/* Both libraries have the same functions, so the plugin's calls would reach the wrong one. */
static bool program_has_other_mpi(void) {
    static const char *const libraries[] = {"libmpi.so.12", "libmpich.so.12"};
    for (size_t i = 0; i < COUNT_OF(libraries); i++) {
        void *library = dlopen(libraries[i], RTLD_LAZY | RTLD_NOLOAD);
        if (library) {
            dlclose(library);
            return true;
        }
    }
    return dlsym(RTLD_DEFAULT, "PMPI_Init") && !dlsym(RTLD_DEFAULT, "ompi_mpi_comm_world");
}

static int load(const struct mpi_plugin **plugin, struct fault *fault) {
    const char *path = getenv(NETWORK_VARIABLE);
    if (program_has_other_mpi())
        return fail_as(ACCEL_ERROR_SETTINGS, fault,
                       "gradients cross between launchers by Open MPI, but this program has loaded "
                       "MPICH or a relative, such as Intel MPI; build it with Open MPI, or run it "
                       "under one launcher");
    if (!path || path[0] != '/')
        return fail_as(ACCEL_ERROR_SETTINGS, fault,
                       "gradients cross between machines by MPI, but %s",
                       path ? path : "the launcher does not host it");
    void *library = dlopen(path, RTLD_NOW | RTLD_GLOBAL);
    *plugin = library ? dlsym(library, NETWORK_PLUGIN_SYMBOL) : NULL;
    return *plugin ? 0
                   : fail_as(ACCEL_ERROR_SETTINGS, fault,
                             "gradients cross between machines by Open MPI, which cannot be "
                             "loaded: %s; install it, or load the site's module",
                             dlerror());
}

int mpi_transport_open(struct link *link, struct transport **transport, struct fault *fault) {
    static const struct transport_ops ops = {all_gather, broadcast,       transfer,
                                             all_reduce, abort_transport, close_transport};
    const struct mpi_plugin *plugin = NULL;
    if (load(&plugin, fault) < 0)
        return ACCEL_ERROR_SETTINGS;
    struct proxy *proxy = calloc(1, sizeof *proxy);
    if (!proxy)
        return fail_memory(fault);
    *proxy = (struct proxy){
        .base = {&ops, link, &host_device, .needs_training_thread = plugin->is_programs_own()},
        .plugin = plugin};
    *transport = &proxy->base;
    if (!proxy->base.needs_training_thread) {
        sem_init(&proxy->asked, 0, 0);
        sem_init(&proxy->answered, 0, 0);
        int error = thread_start(&proxy->thread, serve, proxy);
        if (error)
            return fail_as(ACCEL_ERROR_SYSTEM, fault, "cannot start a thread: %s", strerror(error));
        proxy->threaded = true;
    }
    /* Only the first communicator has to start MPI and make its connections. */
    static bool has_started;
    page_set(link->page->starting_mpi, !has_started);
    int result = carry_out(*transport, (struct mpi_request){.operation = NETWORK_OPEN}, fault);
    page_set(link->page->starting_mpi, false);
    has_started = true;
    if (result < 0)
        return result;
    const struct mpi_request *answer = &proxy->request;
    proxy->communicator = answer->communicator;
    if (answer->rank != link->rank || answer->size != link->workers)
        return fail_as(ACCEL_ERROR_SYSTEM, fault,
                       "MPI takes this worker for rank %d of %d, but it is rank %d of %d",
                       answer->rank, answer->size, link->rank, link->workers);
    return 0;
}
