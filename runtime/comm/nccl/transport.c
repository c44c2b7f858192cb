/* An NCCL communicator that never blocks, on a stream of its own. Every wait ends at a deadline, or
 * when the launcher ends the group, and a failure aborts the communicator, which frees the GPU
 * for a rescue. */
#include "runtime/comm/transport.h"

#include <nccl.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/clock.h"
#include "config/base/thread.h"
#include "runtime/comm/nccl/library.h"
#include "runtime/device/cuda/gpu.h"
#include "runtime/device/cuda/loading.h"
#include "runtime/protocol/result.h"

/* clang-format off */
#define CALLS(X) \
    X(ncclGetVersion) X(ncclGetUniqueId) X(ncclCommInitRankConfig) X(ncclCommGetAsyncError) \
    X(ncclCommAbort) X(ncclGetErrorString) X(ncclGetLastError) X(ncclGroupStart) X(ncclGroupEnd) \
    X(ncclSend) X(ncclRecv) X(ncclAllGather) X(ncclBroadcast) X(ncclAllReduce) X(ncclCommFinalize)
static struct { CALLS(DECLARE_CALL) } nccl;
/* clang-format on */

/* Before this, aborting from another thread is not safe. */
#define OLDEST_VERSION NCCL_VERSION(2, 19, 0)
#define OLDEST_VERSION_TEXT "2.19"
_Static_assert(sizeof(struct nccl_id) == sizeof(ncclUniqueId), "the id is another size");

enum { PARTING_SECONDS = 2 };

struct communicator {
    struct transport base;
    ncclComm_t handle;
    int64_t timeout_ns;
    char *staging; /* on the GPU, for what lies in the host's memory; made at its first use */
    uint64_t staging_bytes;
    void *context;
    bool aborted, has_aborter;
    pthread_t aborter;
    struct timespec abort_deadline;
};

/* A new thread's device is 0, and NCCL would make a context there, of half a GiB, for
 * every rank. */
static void *abort_communicator(void *argument) {
    struct communicator *communicator = argument;
    gpu_enter_context(communicator->context);
    nccl.ncclCommAbort(communicator->handle);
    return NULL;
}

static void set_abort_deadline(struct communicator *communicator) {
    clock_gettime(CLOCK_REALTIME, &communicator->abort_deadline);
    communicator->abort_deadline.tv_sec += PARTING_SECONDS;
}

/* Not ncclCommDestroy, which waits for peers; whatever mattered has been waited for. Abort may wait
 * for them too, but ends the kernels first, so it gets a thread that can be left behind. */
static void abort_transport(struct transport *transport) {
    struct communicator *communicator = (struct communicator *)transport;
    if (communicator->aborted || !communicator->handle)
        return;
    communicator->aborted = true;
    set_abort_deadline(communicator);
    communicator->has_aborter =
        thread_start(&communicator->aborter, abort_communicator, communicator) == 0;
}

static int describe(ncclResult_t result, struct fault *fault) {
    return fail_as(ACCEL_ERROR_HARDWARE, fault, "NCCL failed: %s: %.400s",
                   nccl.ncclGetErrorString(result), nccl.ncclGetLastError(NULL));
}

static bool is_sound(ncclResult_t state) {
    return state == ncclSuccess || state == ncclInProgress;
}

/* 1 once the call has ended and its stream is idle, 0 if not yet, or an error. */
static int look(struct communicator *communicator, ncclResult_t state, struct fault *fault) {
    if (is_sound(state) && communicator->handle) {
        ncclResult_t asked = nccl.ncclCommGetAsyncError(communicator->handle, &state);
        state = asked == ncclSuccess ? state : asked;
    }
    if (state == ncclInProgress)
        return 0;
    int result =
        state == ncclSuccess ? gpu_poll(communicator->base.device, fault) : describe(state, fault);
    /* A peer's death may show as an error of CUDA's too, since its memory was mapped here. */
    return result < 0 && link_await_interruption(communicator->base.link) ? fail_aborted(fault)
                                                                          : result;
}

/* `state` is what the call that is waited for has returned. */
static int await(struct communicator *communicator, ncclResult_t state, struct fault *fault) {
    struct transport *transport = &communicator->base;
    int64_t since = clock_now_ns(), waited = 0;
    int result = 0;
    for (int64_t last = since; (result = look(communicator, state, fault)) == 0;) {
        gpu_relax(since);
        /* A long gap means that this process was stopped, as by Ctrl-Z, which is nobody's fault. */
        int64_t now = clock_now_ns();
        waited += now - last < NS_PER_S && !transport->patient ? now - last : 0;
        last = now;
        if (link_interrupted(transport->link) || transport->cancelled)
            result = fail_aborted(fault);
        else if (waited > communicator->timeout_ns)
            result = fail_as(ACCEL_ERROR_HARDWARE, fault,
                             "NCCL has not finished in %g s (training.exchange_timeout); "
                             "NCCL_DEBUG=INFO may show why",
                             seconds_from_ns(communicator->timeout_ns));
        if (result < 0)
            break;
    }
    if (result < 0)
        abort_transport(transport);
    return result < 0 ? result : 0;
}

static int make_staging(struct communicator *communicator, struct fault *fault) {
    struct device *device = communicator->base.device;
    if (!communicator->staging)
        communicator->staging = device->ops->allocate(device, communicator->staging_bytes);
    return communicator->staging ? 0
                                 : fail_as(ACCEL_ERROR_MEMORY, fault,
                                           "the GPU has no room for the workers' messages");
}

static int all_gather(struct transport *transport, void *all, uint64_t bytes_each,
                      struct fault *fault) {
    struct communicator *communicator = (struct communicator *)transport;
    struct device *device = transport->device;
    uint64_t own = (uint64_t)transport->link->members.index * bytes_each;
    int result = make_staging(communicator, fault);
    char *staging = communicator->staging;
    if (result == 0)
        result = device->ops->write(device, staging + own, (char *)all + own, bytes_each, fault);
    if (result == 0)
        result = await(communicator,
                       nccl.ncclAllGather(staging + own, staging, bytes_each, ncclUint8,
                                          communicator->handle, gpu_stream(device)),
                       fault);
    return result < 0
               ? result
               : device->ops->read(device, all, staging,
                                   (uint64_t)transport->link->members.count * bytes_each, fault);
}

static int broadcast(struct transport *transport, void *data, uint64_t bytes, int root,
                     struct fault *fault) {
    struct communicator *communicator = (struct communicator *)transport;
    struct device *device = transport->device;
    bool sending = transport->link->members.index == root;
    int result = make_staging(communicator, fault);
    char *staging = communicator->staging;
    for (uint64_t at = 0; result == 0 && at < bytes; at += communicator->staging_bytes) {
        uint64_t size = min_u64(communicator->staging_bytes, bytes - at);
        if (sending)
            result = device->ops->write(device, staging, (char *)data + at, size, fault);
        if (result == 0)
            result = await(communicator,
                           nccl.ncclBroadcast(staging, staging, size, ncclUint8, root,
                                              communicator->handle, gpu_stream(device)),
                           fault);
        if (result == 0 && !sending)
            result = device->ops->read(device, (char *)data + at, staging, size, fault);
        link_progress(transport->link);
    }
    return result;
}

static int transfer(struct transport *transport, const struct transfer *transfers, size_t count,
                    struct fault *fault) {
    struct communicator *communicator = (struct communicator *)transport;
    cudaStream_t stream = gpu_stream(transport->device);
    ncclResult_t state = nccl.ncclGroupStart();
    for (const struct transfer *one = transfers; one < transfers + count && is_sound(state); one++)
        state = one->sending ? nccl.ncclSend(one->data, one->bytes, ncclUint8, one->peer,
                                             communicator->handle, stream)
                             : nccl.ncclRecv(one->data, one->bytes, ncclUint8, one->peer,
                                             communicator->handle, stream);
    ncclResult_t ended = nccl.ncclGroupEnd();
    return await(communicator, is_sound(state) ? ended : state, fault);
}

static int all_reduce(struct transport *transport, float *values, uint64_t count,
                      struct fault *fault) {
    struct communicator *communicator = (struct communicator *)transport;
    return await(communicator,
                 nccl.ncclAllReduce(values, values, count, ncclFloat32, ncclSum,
                                    communicator->handle, gpu_stream(transport->device)),
                 fault);
}

static bool close_transport(struct transport *transport, bool together) {
    struct communicator *communicator = (struct communicator *)transport;
    /* What this rank has sent may still be on its way to a peer, and an abort would cut it off. */
    if (communicator->handle && !communicator->aborted) {
        struct fault ignored;
        transport->patient = false;
        communicator->timeout_ns = PARTING_SECONDS * NS_PER_S;
        gpu_enter_context(communicator->context);
        await(communicator, nccl.ncclCommFinalize(communicator->handle), &ignored);
    }
    abort_transport(transport);
    /* An abort may wait for the peers' aborts, and the last of those has only just begun. */
    if (together)
        set_abort_deadline(communicator);
    if (communicator->handle &&
        (!communicator->has_aborter ||
         pthread_timedjoin_np(communicator->aborter, NULL, &communicator->abort_deadline) != 0)) {
        if (communicator->has_aborter)
            pthread_detach(communicator->aborter);
        gpu_keep_all();
        return false;
    }
    if (transport->device) {
        transport->device->ops->release(transport->device, communicator->staging);
        transport->device->ops->close(transport->device);
    }
    free(communicator);
    return true;
}

static int load(struct fault *fault) {
    const char *const names[] = {CALLS(NAME_CALL) NULL};
    int version = 0;
    void *library = nccl_open_library(fault);
    if (!library || find_calls(library, NCCL_LIBRARY, names, &nccl, fault) < 0)
        return -1;
    if (nccl.ncclGetVersion(&version) != ncclSuccess || version < OLDEST_VERSION)
        return fail(fault, "libnccl.so.2 is version %d.%d", version / 10000, version / 100 % 100);
    return 0;
}

int nccl_prepare(const struct link *link, struct device *gpu, struct nccl_id *id,
                 struct fault *fault) {
    if (load(fault) < 0)
        return fail_as(ACCEL_ERROR_SETTINGS, fault,
                       "gradients cross between GPUs by NCCL " OLDEST_VERSION_TEXT
                       " or later, but %s",
                       fault->text);
    const char *blocking = getenv("NCCL_COMM_BLOCKING");
    if (blocking && *blocking == '1')
        return fail_as(ACCEL_ERROR_SETTINGS, fault,
                       "with NCCL_COMM_BLOCKING=1 a peer's death would hang this worker; unset it");
    gpu_enter_context(gpu_context(gpu));
    ncclResult_t state =
        link->members.index == 0 ? nccl.ncclGetUniqueId((ncclUniqueId *)id) : ncclSuccess;
    return state == ncclSuccess ? 0 : describe(state, fault);
}

int nccl_transport_open(struct link *link, struct device *gpu, const struct nccl_id *id,
                        double timeout_s, struct transport **transport, struct fault *fault) {
    static const struct transport_ops ops = {all_gather, broadcast,       transfer,
                                             all_reduce, abort_transport, close_transport};
    struct communicator *communicator = calloc(1, sizeof *communicator);
    if (!communicator)
        return fail_memory(fault);
    *communicator = (struct communicator){
        .base = {.ops = &ops, .link = link},
        .timeout_ns = ns_from_seconds(timeout_s),
        .staging_bytes =
            max_u64(LARGEST_ALL_GATHER_BYTES, (uint64_t)link->members.count * SMALL_PART_BYTES),
        .context = gpu_context(gpu)};
    *transport = &communicator->base;
    int result = gpu->ops->open_stream(gpu, &communicator->base.device, fault);
    if (result < 0)
        return result;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    return await(communicator,
                 nccl.ncclCommInitRankConfig(&communicator->handle, link->members.count,
                                             *(const ncclUniqueId *)id, link->members.index,
                                             &config),
                 fault);
}
