#include "runtime/comm/nccl/communicator.h"

#include <nccl.h>
#include <stdlib.h>

#include "config/base/clock.h"
#include "config/base/thread.h"
#include "runtime/device/cuda/gpu.h"
#include "runtime/device/cuda/loading.h"
#include "runtime/protocol/result.h"

/* clang-format off */
#define CALLS(X) \
    X(ncclGetUniqueId) X(ncclCommInitRankConfig) X(ncclCommGetAsyncError) X(ncclCommAbort) \
    X(ncclGetErrorString) X(ncclGetLastError) X(ncclGroupStart) X(ncclGroupEnd) X(ncclSend) \
    X(ncclRecv) X(ncclAllGather) X(ncclAllReduce)
static struct { CALLS(DECLARE_CALL) } nccl;
/* clang-format on */

static void *abort_communicator(void *handle) {
    nccl.ncclCommAbort(handle);
    return NULL;
}

/* Not ncclCommDestroy, which waits for peers; whatever mattered has been waited for. Abort may wait
 * for them too, but ends the kernels first, so it gets a thread that can be left behind. */
void communicator_close(struct communicator *communicator) {
    pthread_t thread;
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += 2;
    if (communicator->handle &&
        thread_start(&thread, abort_communicator, communicator->handle) == 0 &&
        pthread_timedjoin_np(thread, NULL, &deadline) != 0) {
        pthread_detach(thread);
        gpu_keep_all(communicator->device);
    }
    communicator->handle = NULL;
}

static int describe(ncclResult_t result, struct fault *fault) {
    return fail_as(ACCEL_ERROR_HARDWARE, fault, "NCCL failed: %s: %.400s",
                   nccl.ncclGetErrorString(result), nccl.ncclGetLastError(NULL));
}

/* 1 when it is over, 0 if not yet, or an error. */
static int look(struct communicator *communicator, ncclResult_t state, bool until_idle,
                struct fault *fault) {
    if ((state == ncclSuccess || state == ncclInProgress) && communicator->handle) {
        ncclResult_t asked = nccl.ncclCommGetAsyncError(communicator->handle, &state);
        state = asked == ncclSuccess ? state : asked;
    }
    if (state == ncclInProgress)
        return 0;
    int result = state != ncclSuccess ? describe(state, fault)
                 : until_idle         ? gpu_poll(communicator->device, fault)
                                      : 1;
    /* A peer's death may show as an error of CUDA's too, since its memory was mapped here. */
    return result < 0 && link_await_abort(communicator->link) ? fail_aborted(fault) : result;
}

/* `state` is what the call that is waited for has returned. */
static int await(struct communicator *communicator, ncclResult_t state, bool until_idle,
                 struct fault *fault) {
    int64_t since = clock_now_ns(), waited = 0;
    int result = 0;
    for (int64_t last = since; (result = look(communicator, state, until_idle, fault)) == 0;) {
        gpu_relax(since);
        /* A long gap means that this process was stopped, as by Ctrl-Z, which is nobody's fault. */
        int64_t now = clock_now_ns();
        waited += now - last < NS_PER_S ? now - last : 0;
        last = now;
        if (link_aborted(communicator->link))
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
        communicator_close(communicator);
    return result < 0 ? result : 0;
}

static int load(struct fault *fault) {
    const char *const names[] = {CALLS(NAME_CALL) NULL};
    struct fault second;
    /* By its name first, so that a copy which PyTorch has loaded is the one used. */
    if (load_calls("libnccl.so.2", names, &nccl, fault) < 0 &&
        load_calls(CUDA_LIBRARIES "/libnccl.so.2", names, &nccl, &second) < 0)
        return fail_as(ACCEL_ERROR_SETTINGS, fault,
                       "gradients cross between GPUs by NCCL 2.14 or later, but %s", fault->text);
    const char *blocking = getenv("NCCL_COMM_BLOCKING");
    if (blocking && *blocking == '1')
        return fail_as(ACCEL_ERROR_SETTINGS, fault,
                       "with NCCL_COMM_BLOCKING=1 a peer's death would hang this worker; unset it");
    return 0;
}

int communicator_open(struct communicator *communicator, struct collective *collective,
                      struct fault *fault) {
    const struct link *link = communicator->link;
    if (link->workers == 1)
        return 0;
    ncclUniqueId id = {{0}};
    int result = load(fault);
    gpu_stream(communicator->device);
    ncclResult_t state = result == 0 && link->rank == 0 ? nccl.ncclGetUniqueId(&id) : ncclSuccess;
    result = collective_agree(collective, CALL_START,
                              state == ncclSuccess ? result : describe(state, fault), fault);
    if (result == 0)
        result =
            collective->transport->ops->broadcast(collective->transport, &id, sizeof id, 0, fault);
    if (result < 0)
        return result;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclComm_t handle = NULL;
    state = nccl.ncclCommInitRankConfig(&handle, link->workers, id, link->rank, &config);
    communicator->handle = handle;
    return await(communicator, state, false, fault);
}

int communicator_ship(struct communicator *communicator, const struct shipment *shipments,
                      size_t number, size_t count, struct fault *fault) {
    if (number == 0)
        return 0;
    cudaStream_t stream = gpu_stream(communicator->device);
    ncclResult_t state = nccl.ncclGroupStart();
    for (size_t i = 0; i < number && (state == ncclSuccess || state == ncclInProgress); i++) {
        const struct shipment *one = &shipments[i];
        state = one->sending ? nccl.ncclSend(one->data, count, ncclFloat32, one->peer,
                                             communicator->handle, stream)
                             : nccl.ncclRecv(one->data, count, ncclFloat32, one->peer,
                                             communicator->handle, stream);
    }
    ncclResult_t ended = nccl.ncclGroupEnd();
    return await(communicator, state == ncclSuccess || state == ncclInProgress ? ended : state,
                 false, fault);
}

int communicator_gather(struct communicator *communicator, float *all, size_t count_each,
                        struct fault *fault) {
    if (communicator->link->workers == 1)
        return 0;
    const float *own = all + (size_t)communicator->link->rank * count_each;
    return await(communicator,
                 nccl.ncclAllGather(own, all, count_each, ncclFloat32, communicator->handle,
                                    gpu_stream(communicator->device)),
                 false, fault);
}

int communicator_add_up(struct communicator *communicator, float *data, size_t count,
                        struct fault *fault) {
    if (communicator->link->workers == 1)
        return 0;
    return await(communicator,
                 nccl.ncclAllReduce(data, data, count, ncclFloat32, ncclSum, communicator->handle,
                                    gpu_stream(communicator->device)),
                 false, fault);
}

int communicator_finish(struct communicator *communicator, struct fault *fault) {
    if (communicator->link->workers == 1)
        return communicator->device->ops->wait(communicator->device, fault);
    return await(communicator, ncclSuccess, true, fault);
}
