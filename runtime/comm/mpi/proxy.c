#include "runtime/comm/mpi/proxy.h"

#include <dlfcn.h>
#include <errno.h>
#include <semaphore.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "config/base/clock.h"
#include "config/base/thread.h"
#include "runtime/comm/machine.h"
#include "runtime/protocol/result.h"

#define LOOK_EVERY_NS (20 * NS_PER_MS)
enum { LOOKS_AFTER_ABORT = 10 };

struct proxy {
    struct link *link;
    const struct mpi_plugin *plugin;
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

int proxy_start(struct link *link, struct proxy **started, struct fault *fault) {
    const char *path = getenv(NETWORK_VARIABLE);
    if (!path || path[0] != '/')
        return fail_as(ACCEL_ERROR_SETTINGS, fault,
                       "gradients cross between machines by MPI, but %s",
                       path ? path : "the launcher does not host it");
    void *library = dlopen(path, RTLD_NOW | RTLD_GLOBAL);
    const struct mpi_plugin *plugin = library ? dlsym(library, NETWORK_PLUGIN_SYMBOL) : NULL;
    if (!plugin)
        return fail_as(ACCEL_ERROR_SETTINGS, fault,
                       "gradients cross between machines by Open MPI, which cannot be loaded: %s",
                       dlerror());
    struct proxy *proxy = *started = calloc(1, sizeof *proxy);
    if (!proxy)
        return fail_memory(fault);
    proxy->link = link;
    proxy->plugin = plugin;
    if (plugin->is_initialised())
        return 0;
    sem_init(&proxy->asked, 0, 0);
    sem_init(&proxy->answered, 0, 0);
    int error = thread_start(&proxy->thread, serve, proxy);
    proxy->threaded = error == 0;
    return error ? fail_as(ACCEL_ERROR_SYSTEM, fault, "cannot start a thread: %s", strerror(error))
                 : 0;
}

static bool ask_thread(struct proxy *proxy) {
    proxy->request.aborted = &proxy->aborted;
    sem_post(&proxy->asked);
    for (int looks = 0; looks < LOOKS_AFTER_ABORT;) {
        struct timespec deadline = timespec_from_ns(clock_now_ns() + LOOK_EVERY_NS);
        if (sem_clockwait(&proxy->answered, CLOCK_MONOTONIC, &deadline) == 0)
            return proxy->done;
        if (errno == ETIMEDOUT && link_aborted(proxy->link)) {
            atomic_store(&proxy->aborted, 1);
            looks++;
        }
    }
    proxy->stuck = true;
    return false;
}

int proxy_send(struct proxy *proxy, struct mpi_request *request, struct fault *fault) {
    struct link *link = proxy->link;
    if (proxy->stuck || link_aborted(link))
        return fail_aborted(fault);
    page_add(link->page->collectives, 1);
    link_progress(link);
    enum phase previous = link_enter(link, PHASE_WAITING);
    proxy->request = *request;
    proxy->request.aborted = &link->board->aborted;
    bool done = proxy->threaded ? ask_thread(proxy) : proxy->plugin->carry_out(&proxy->request);
    bool aborted = !done && link_await_abort(link);
    link_enter(link, previous);
    if (aborted)
        return fail_aborted(fault);
    *request = proxy->request;
    return done ? 0 : fail_as(ACCEL_ERROR_HARDWARE, fault, "MPI failed: %s", request->error);
}

bool proxy_stop(struct proxy *proxy) {
    if (proxy && proxy->stuck) {
        pthread_detach(proxy->thread);
        return false;
    }
    if (proxy && proxy->threaded) {
        proxy->stopping = true;
        sem_post(&proxy->asked);
        pthread_join(proxy->thread, NULL);
    }
    free(proxy);
    return true;
}
