/* A GPU through the driver's API, in the primary context, which CUDA's runtime and PyTorch
 * use too. */
#include "runtime/device/cuda/gpu.h"

#include <cuda.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/clock.h"
#include "config/base/number.h"
#include "config/base/words.h"
#include "runtime/device/cuda/loading.h"
#include "runtime/device/cuda/task.h"
#include "runtime/math/blocks.h"
#include "runtime/protocol/protocol.h"
#include "runtime/protocol/result.h"

/* clang-format off */
#define CALLS(X) \
    X(cuInit) X(cuGetErrorName) X(cuDeviceGet) X(cuDeviceGetCount) X(cuDevicePrimaryCtxRetain) \
    X(cuDevicePrimaryCtxRelease) X(cuCtxSetCurrent) X(cuPointerGetAttribute) X(cuModuleLoadData) \
    X(cuModuleUnload) X(cuModuleGetFunction) X(cuLaunchKernel) X(cuMemAlloc) X(cuMemFree) \
    X(cuMemHostAlloc) X(cuMemFreeHost) X(cuMemsetD8Async) X(cuMemcpyAsync) X(cuStreamQuery) \
    X(cuDeviceGetName) X(cuMemGetInfo) X(cuStreamCreate) X(cuStreamDestroy) X(cuEventCreate) \
    X(cuEventRecord) X(cuStreamWaitEvent) X(cuEventDestroy) X(cuCtxGetCurrent)
static struct { CALLS(DECLARE_CALL) } cuda;
/* clang-format on */

enum { PINNED_BYTES = 8 << 20, THREADS = 256, MOST_BLOCKS = 4096 };

extern const char gpu_kernel_ptx[];

static atomic_bool keeps_all;

struct gpu {
    struct device base;
    int index;
    CUdevice handle;
    CUcontext context;
    CUstream stream;
    CUmodule module;
    CUfunction kernel;
    void *pinned;
    bool owns_stream;
    char name[128];
    struct fault fault; /* the first; empty while there is none */
};

static const char *error_name(CUresult result) {
    const char *name = NULL;
    return cuda.cuGetErrorName(result, &name) == CUDA_SUCCESS ? name : "an unknown error";
}

static bool check(struct gpu *gpu, CUresult result, const char *what) {
    if (result != CUDA_SUCCESS && !gpu->fault.text[0])
        fault_set(&gpu->fault, "GPU %d failed %s: %s", gpu->index, what, error_name(result));
    return result == CUDA_SUCCESS;
}

static int outcome(const struct gpu *gpu, struct fault *fault) {
    return gpu->fault.text[0] ? fail_as(ACCEL_ERROR_HARDWARE, fault, "%s", gpu->fault.text) : 0;
}

/* The program may call from another thread each time. */
static struct gpu *enter(struct device *device) {
    struct gpu *gpu = (struct gpu *)device;
    check(gpu, cuda.cuCtxSetCurrent(gpu->context), "to take this thread");
    return gpu;
}

void *gpu_stream(struct device *device) {
    return enter(device)->stream;
}

void *gpu_context(struct device *device) {
    return ((struct gpu *)device)->context;
}

void *gpu_current_context(void) {
    CUcontext context = NULL;
    return cuda.cuCtxGetCurrent && cuda.cuCtxGetCurrent(&context) == CUDA_SUCCESS ? context : NULL;
}

void gpu_enter_context(void *context) {
    if (cuda.cuCtxSetCurrent)
        cuda.cuCtxSetCurrent(context);
}

static void launch(struct device *device, struct task task) {
    struct gpu *gpu = enter(device);
    unsigned blocks = (unsigned)min_u64(divide_up(task.count, THREADS), MOST_BLOCKS);
    if (blocks > 0)
        check(gpu,
              cuda.cuLaunchKernel(gpu->kernel, blocks, 1, 1, THREADS, 1, 1, 0, gpu->stream,
                                  (void *[]){&task}, NULL),
              "to start a kernel");
}

int gpu_poll(struct device *device, struct fault *fault) {
    struct gpu *gpu = enter(device);
    CUresult result = cuda.cuStreamQuery(gpu->stream);
    if (result != CUDA_ERROR_NOT_READY)
        check(gpu, result,
              gpu->owns_stream ? "in the exchange of gradients"
                               : "in the work on the program's stream");
    return outcome(gpu, fault) < 0 ? ACCEL_ERROR_HARDWARE : result == CUDA_SUCCESS;
}

void gpu_keep_all(void) {
    keeps_all = true;
}

void gpu_relax(int64_t since_ns) {
    enum { LONGEST_NAP_NS = 200000 };
    int64_t waited = clock_now_ns() - since_ns;
    if (waited < 2 * NS_PER_MS)
        sched_yield();
    else
        nanosleep(
            &(struct timespec){.tv_nsec = (long)min_u64((uint64_t)waited / 100, LONGEST_NAP_NS)},
            NULL);
}

static int wait(struct device *device, struct fault *fault) {
    int done = 0;
    for (int64_t since = clock_now_ns(); (done = gpu_poll(device, fault)) == 0;)
        gpu_relax(since);
    return done < 0 ? done : 0;
}

static void zero(struct device *device, void *memory, uint64_t bytes) {
    struct gpu *gpu = enter(device);
    if (bytes > 0)
        check(gpu, cuda.cuMemsetD8Async((CUdeviceptr)memory, 0, bytes, gpu->stream), "to clear");
}

static uint64_t available(struct device *device) {
    size_t unused = 0, total = 0;
    struct gpu *gpu = enter(device);
    check(gpu, cuda.cuMemGetInfo(&unused, &total), "to tell its free memory");
    return unused;
}

static void *allocate(struct device *device, uint64_t bytes) {
    union {
        CUdeviceptr number;
        void *pointer;
    } memory;
    enter(device);
    if (cuda.cuMemAlloc(&memory.number, max_u64(bytes, 1)) != CUDA_SUCCESS)
        return NULL;
    zero(device, memory.pointer, bytes);
    return memory.pointer;
}

static void release(struct device *device, void *memory) {
    struct fault ignored;
    if (memory && !keeps_all && wait(device, &ignored) == 0)
        cuda.cuMemFree((CUdeviceptr)memory);
}

/* -1 for memory that no GPU has. */
static int index_holding(const void *memory) {
    unsigned type = 0;
    int index = -1;
    if (cuda.cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, (CUdeviceptr)memory) ==
            CUDA_SUCCESS &&
        type == CU_MEMORYTYPE_DEVICE)
        cuda.cuPointerGetAttribute(&index, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                                   (CUdeviceptr)memory);
    return index;
}

static bool holds(struct device *device, const void *memory) {
    return enter(device)->index == index_holding(memory);
}

static void widen(struct device *device, float *out, const void *in, accel_type type,
                  uint64_t count, bool adding) {
    launch(device, (struct task){adding ? OP_ACCUMULATE : OP_WIDEN, out, in, count, .type = type});
}

static void narrow(struct device *device, void *out, const float *in, accel_type type,
                   uint64_t count) {
    launch(device,
           (struct task){type == ACCEL_F32 ? OP_WIDEN : OP_NARROW, out, in, count, .type = type});
}

static void scale(struct device *device, float *values, float factor, uint64_t count) {
    launch(device, (struct task){OP_SCALE, values, values, count, .number = factor});
}

static void add(struct device *device, float *out, const float *left, const float *right,
                uint64_t count) {
    launch(device, (struct task){OP_ADD, out, left, count, .other = right});
}

static void divide(struct device *device, float *out, const float *in, float divisor,
                   uint64_t count, double *squares) {
    launch(device, (struct task){OP_DIVIDE, out, in, count, .number = divisor});
    launch(device, (struct task){OP_SQUARES, squares, out, divide_up(count, BLOCK_FLOATS),
                                 .floats = count});
}

static void digest(struct device *device, uint64_t *sum, const void *memory, uint64_t bytes,
                   uint64_t seed) {
    /* Each lane ends with an atomic addition to the one sum, so there are only as many as keep the
     * memory busy. */
    enum { BYTES_IN_LANE = 256, MOST_LANES = 1 << 17 };
    launch(device, (struct task){OP_DIGEST, sum, memory,
                                 min_u64(divide_up(bytes, BYTES_IN_LANE), MOST_LANES),
                                 .bytes = bytes, .seed = seed});
}

static void *mark(struct device *device) {
    struct gpu *gpu = enter(device);
    CUevent event = NULL;
    if (check(gpu, cuda.cuEventCreate(&event, CU_EVENT_DISABLE_TIMING), "to make an event"))
        check(gpu, cuda.cuEventRecord(event, gpu->stream), "to record an event");
    return event;
}

/* The driver keeps an event that is destroyed until the waits for it are over. */
static void follow(struct device *device, void *event) {
    struct gpu *gpu = enter(device);
    if (event && check(gpu, cuda.cuStreamWaitEvent(gpu->stream, event, 0), "to wait for an event"))
        cuda.cuEventDestroy(event);
}

static void forget(struct device *device, void *event) {
    enter(device);
    if (event)
        cuda.cuEventDestroy(event);
}

static void copy(struct device *device, void *to, const void *from, uint64_t bytes) {
    struct gpu *gpu = enter(device);
    if (bytes > 0)
        check(gpu, cuda.cuMemcpyAsync((CUdeviceptr)to, (CUdeviceptr)from, bytes, gpu->stream),
              "to copy");
}

static int read_memory(struct device *device, void *host, const void *memory, uint64_t bytes,
                       struct fault *fault) {
    struct gpu *gpu = enter(device);
    for (uint64_t at = 0; at < bytes; at += PINNED_BYTES) {
        uint64_t size = min_u64(PINNED_BYTES, bytes - at);
        copy(device, gpu->pinned, (const char *)memory + at, size);
        if (wait(device, fault) < 0)
            return ACCEL_ERROR_HARDWARE;
        memcpy((char *)host + at, gpu->pinned, size);
    }
    return 0;
}

static int write_memory(struct device *device, void *memory, const void *host, uint64_t bytes,
                        struct fault *fault) {
    struct gpu *gpu = enter(device);
    for (uint64_t at = 0; at < bytes; at += PINNED_BYTES) {
        uint64_t size = min_u64(PINNED_BYTES, bytes - at);
        memcpy(gpu->pinned, (const char *)host + at, size);
        copy(device, (char *)memory + at, gpu->pinned, size);
        if (wait(device, fault) < 0)
            return ACCEL_ERROR_HARDWARE;
    }
    return 0;
}

static void close_gpu(struct device *device) {
    struct gpu *gpu = (struct gpu *)device;
    struct fault ignored;
    if (!keeps_all && gpu->pinned && wait(device, &ignored) == 0) {
        cuda.cuMemFreeHost(gpu->pinned);
        cuda.cuModuleUnload(gpu->module);
        if (gpu->owns_stream)
            cuda.cuStreamDestroy(gpu->stream);
    }
    if (!keeps_all && gpu->context)
        cuda.cuDevicePrimaryCtxRelease(gpu->handle);
    free(gpu);
}

static int start_driver(struct fault *fault) {
    if (load_calls("libcuda.so.1", (const char *[]){CALLS(NAME_CALL) NULL}, &cuda, fault) < 0)
        return fail_as(ACCEL_ERROR_SETTINGS, fault,
                       "the program needs a GPU, but there is no NVIDIA driver (%s)", fault->text);
    CUresult result = cuda.cuInit(0);
    if (result == CUDA_SUCCESS)
        return 0;
    return fail_as(
        ACCEL_ERROR_SETTINGS, fault,
        "the program needs a GPU, but the driver says %s; see nvidia-smi and CUDA_VISIBLE_DEVICES",
        error_name(result));
}

/* A process can use only the first MIG instance that it is shown. */
static bool show_only_own_instance(int64_t index) {
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    for (; list && index > 0 && strchr(list, ','); index--)
        list = strchr(list, ',') + 1;
    if (!list || !starts_with(list, "MIG-"))
        return false;
    char *own = strndup(list, strcspn(list, ","));
    bool shown = own && setenv("CUDA_VISIBLE_DEVICES", own, 1) == 0;
    free(own);
    return shown;
}

int gpu_choose(struct fault *fault) {
    const char *told = getenv(DEVICE_VARIABLE);
    int64_t index = 0;
    if (!told || !number_parse_count(told, &index) || show_only_own_instance(index))
        index = 0;
    int count = 0, result = start_driver(fault);
    if (result == 0 && (cuda.cuDeviceGetCount(&count) != CUDA_SUCCESS || index >= count))
        return fail_as(
            ACCEL_ERROR_SETTINGS, fault,
            "this worker is to use GPU %s, but the driver shows %d; see CUDA_VISIBLE_DEVICES",
            told ? told : "0", count);
    return result < 0 ? result : (int)index;
}

static int open_stream(struct device *device, struct device **other, struct fault *fault);

static int open_handle(int index, void *stream, struct device **device, struct fault *fault) {
    static const struct device_ops ops = {
        available, allocate, release,     holds,        zero,        copy,     widen,
        narrow,    scale,    add,         divide,       digest,      mark,     follow,
        forget,    wait,     read_memory, write_memory, open_stream, close_gpu};
    struct gpu *gpu = calloc(1, sizeof *gpu);
    if (!gpu)
        return fail_memory(fault);
    *gpu = (struct gpu){.base = {&ops, gpu->name}, .index = index, .stream = stream};
    *device = &gpu->base;
    if (check(gpu, cuda.cuDeviceGet(&gpu->handle, index), "to open") &&
        check(gpu, cuda.cuDeviceGetName(gpu->name, sizeof gpu->name - 1, gpu->handle), "to open") &&
        check(gpu, cuda.cuDevicePrimaryCtxRetain(&gpu->context, gpu->handle), "to open") &&
        check(gpu, cuda.cuCtxSetCurrent(gpu->context), "to open") &&
        check(gpu, cuda.cuModuleLoadData(&gpu->module, gpu_kernel_ptx),
              "to load the runtime's kernel") &&
        check(gpu, cuda.cuModuleGetFunction(&gpu->kernel, gpu->module, KERNEL_NAME),
              "to find the runtime's kernel"))
        check(gpu, cuda.cuMemHostAlloc(&gpu->pinned, PINNED_BYTES, 0), "to pin host memory");
    return outcome(gpu, fault);
}

/* Non-blocking, or it would take turns with a program that uses the default stream. */
static int open_stream(struct device *device, struct device **other, struct fault *fault) {
    int result = open_handle(((struct gpu *)device)->index, NULL, other, fault);
    if (result < 0)
        return result;
    struct gpu *gpu = (struct gpu *)*other;
    gpu->owns_stream =
        check(gpu, cuda.cuStreamCreate(&gpu->stream, CU_STREAM_NON_BLOCKING), "to make a stream");
    return outcome(gpu, fault);
}

int gpu_open(const void *memory, void *stream, struct device **device, struct fault *fault) {
    int result = memory ? start_driver(fault) : gpu_choose(fault);
    int index = result >= 0 && memory ? index_holding(memory) : result;
    if (result < 0 || index < 0)
        return result < 0 ? result : fail_as(ACCEL_ERROR_USAGE, fault, "its data is on no GPU");
    if (stream == CU_STREAM_PER_THREAD) /* the program may call from any thread */
        return fail_as(ACCEL_ERROR_USAGE, fault,
                       "the stream is cudaStreamPerThread; create one instead");
    return open_handle(index, stream, device, fault);
}
