/* libcuda.so.1. Its memory is mapped without access except while queued work runs, begins as NaNs
 * and has a guard page after it. It has a GPU for each entry of CUDA_VISIBLE_DEVICES.
 *
 * STANDIN_SLOW and STANDIN_WRONG each list ranks, as in " 1 3 ", whose card is so. With
 * STANDIN_TIMED, work is done when it is first asked about, and a large kernel mostly sleeps, so
 * that its time does not depend on how busy the CPU is. */
#include <cuda.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "config/base/basics.h"
#include "tests/gpu/standins/standin.h"

static struct { unsigned x; } gridDim, blockDim, blockIdx, threadIdx;
#include "runtime/device/cuda/kernel.cu" /* NOLINT(bugprone-suspicious-include) */

enum { PINNED = -1, MOST_REGIONS = 1024, MOST_STREAMS = 16, PAGE = 65536 };
enum { LARGE_KERNEL = 1 << 14 };

struct region {
    char *start;
    size_t size;
    int gpu;
};

struct work {
    struct work *next;
    bool (*run)(void *);
    _Alignas(16) char data[];
};

struct CUstream_st {
    struct work *first, *last;
    uint64_t queued, done;
    bool asked, is_taken;
};

struct CUevent_st {
    CUstream stream;
    uint64_t place;
};

struct CUctx_st {
    int gpu;
};

static struct region regions[MOST_REGIONS];
static struct CUstream_st default_stream;
static struct CUctx_st contexts[16];
static _Thread_local CUcontext current;
static int gpus;
static _Atomic CUresult sticky;
static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;

/* NOLINTBEGIN(performance-no-int-to-ptr, misc-unused-parameters) */

int standin_lock(void) {
    return pthread_mutex_lock(&lock);
}

void standin_unlock(const int *held) {
    pthread_mutex_unlock(&lock);
}

enum mischief standin_mischief(const char *function) {
    EXCLUSIVELY;
    static long calls;
    const char *plan = getenv("STANDIN_FAULT"), *own = getenv("RANK");
    char name[64], rank[16], call[16], action[16];
    if (!plan || sscanf(plan, "%63[^:]:%15[^:]:%15[^:]:%15s", name, rank, call, action) != 4 ||
        strcmp(name, function) != 0 || strcmp(rank, own ? own : "0") != 0 ||
        ++calls != strtol(call, NULL, 10) || open("struck", O_CREAT | O_EXCL, 0666) < 0)
        return BEHAVE;
    if (strcmp(action, "die") == 0)
        raise(SIGKILL);
    return strcmp(action, "hang") == 0 ? HANG : FAIL;
}

static struct region *region_of(const void *memory, size_t bytes) {
    EXCLUSIVELY;
    for (struct region *region = regions; region < regions + MOST_REGIONS; region++)
        if (region->start && (const char *)memory >= region->start &&
            (const char *)memory + bytes <= region->start + region->size)
            return region;
    return NULL;
}

int standin_current_gpu(void) {
    DEMAND(current);
    return current->gpu;
}

bool standin_is_on_gpu(const void *memory, size_t bytes) {
    return region_of(memory, bytes) && region_of(memory, bytes)->gpu == standin_current_gpu();
}

static void allow(int access) {
    for (const struct region *region = regions; region < regions + MOST_REGIONS; region++)
        if (region->start && region->gpu != PINNED)
            mprotect(region->start, region->size, access);
}

void standin_enqueue(void *handle, bool (*run)(void *), const void *data, size_t size) {
    EXCLUSIVELY;
    CUstream stream = handle ? handle : &default_stream;
    struct work *work = malloc(sizeof *work + size);
    DEMAND(work && current);
    *work = (struct work){.run = run};
    memcpy(work->data, data, size);
    *(stream->first ? &stream->last->next : &stream->first) = work;
    stream->last = work;
    stream->queued++;
    stream->asked = getenv("STANDIN_TIMED") != NULL;
}

static void run_up_to(CUstream stream, uint64_t place) {
    for (struct work *work;
         stream->done < place && (work = stream->first) && !sticky && work->run(work->data);
         free(work)) {
        stream->first = work->next;
        stream->done++;
    }
}

CUresult cuStreamQuery(CUstream stream) {
    EXCLUSIVELY;
    stream = stream ? stream : &default_stream;
    DEMAND(current);
    if (stream->first && stream->asked && !sticky) {
        allow(PROT_READ | PROT_WRITE);
        run_up_to(stream, stream->queued);
        allow(PROT_NONE);
    }
    stream->asked = true;
    return sticky ? sticky : stream->first ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    *event = calloc(1, sizeof **event);
    DEMAND(*event && current);
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    EXCLUSIVELY;
    event->stream = stream ? stream : &default_stream;
    event->place = event->stream->queued;
    return sticky;
}

CUresult cuEventDestroy(CUevent event) {
    free(event);
    return CUDA_SUCCESS;
}

/* The other stream gets no further than it must, so that a missing wait leaves its work undone. */
static bool run_wait(void *data) {
    const struct CUevent_st *event = data;
    run_up_to(event->stream, event->place);
    return event->stream->done >= event->place;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    DEMAND(event->stream && event->stream != stream);
    standin_enqueue(stream, run_wait, event, sizeof *event);
    return sticky;
}

CUresult cuStreamSynchronize(CUstream stream) {
    CUresult result = CUDA_SUCCESS;
    while ((result = cuStreamQuery(stream)) == CUDA_ERROR_NOT_READY) {
    }
    return result;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    static struct CUstream_st streams[MOST_STREAMS];
    EXCLUSIVELY;
    int vacant = 0;
    while (vacant < MOST_STREAMS && streams[vacant].is_taken)
        vacant++;
    DEMAND(current && vacant < MOST_STREAMS && flags == CU_STREAM_NON_BLOCKING);
    *stream = &streams[vacant];
    (*stream)->is_taken = true;
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) {
    EXCLUSIVELY;
    DEMAND(stream && stream->is_taken && !stream->first);
    stream->is_taken = false;
    return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t *unused, size_t *total) {
    const char *given = getenv("STANDIN_FREE_BYTES");
    DEMAND(current);
    *unused = *total = given ? strtoull(given, NULL, 10) : UINT64_C(80) << 30;
    return CUDA_SUCCESS;
}

CUresult cuInit(unsigned flags) {
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    gpus = !list || *list;
    for (; list && strncmp(list, "MIG-", 4) != 0 && strchr(list, ','); list = strchr(list, ',') + 1)
        gpus++;
    return gpus ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuGetErrorName(CUresult error, const char **name) {
    *name = error == CUDA_ERROR_NO_DEVICE ? "CUDA_ERROR_NO_DEVICE" : "CUDA_ERROR_ECC_UNCORRECTABLE";
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
    *count = gpus;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int index) {
    DEMAND(index >= 0 && index < gpus);
    *device = index + 100; /* a handle is no index */
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int room, CUdevice device) {
    snprintf(name, (size_t)room, "%s",
             getenv("STANDIN_MODEL") ? getenv("STANDIN_MODEL") : "Stand-in");
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    DEMAND(device >= 100);
    *context = &contexts[device - 100];
    (*context)->gpu = device - 100;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    DEMAND(device >= 100);
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    *context = current;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    current = context;
    return CUDA_SUCCESS;
}

static void *map(size_t size, int gpu) {
    EXCLUSIVELY;
    struct region *region = regions;
    while (region->start)
        DEMAND(++region < regions + MOST_REGIONS);
    char *start = mmap(NULL, size + PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    DEMAND(size > 0 && start != MAP_FAILED && mprotect(start, size, PROT_READ | PROT_WRITE) == 0);
    memset(start, 0xff, size);
    *region = (struct region){start, size, gpu};
    allow(PROT_NONE);
    return start;
}

CUresult cuMemAlloc(CUdeviceptr *memory, size_t size) {
    if (standin_mischief("cuMemAlloc"))
        return CUDA_ERROR_OUT_OF_MEMORY;
    *memory = (CUdeviceptr)map(size, standin_current_gpu());
    return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void **memory, size_t size, unsigned flags) {
    DEMAND(current);
    *memory = map(size, PINNED);
    return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void *memory) {
    EXCLUSIVELY;
    struct region *region = region_of(memory, 1);
    DEMAND(region && region->start == memory);
    munmap(memory, region->size + PAGE);
    region->start = NULL;
    return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr memory) {
    DEMAND(standin_is_on_gpu((void *)memory, 1));
    return cuMemFreeHost((void *)memory);
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr memory) {
    const struct region *region = region_of((void *)memory, 1);
    if (!region)
        return CUDA_ERROR_INVALID_VALUE;
    DEMAND(attribute == CU_POINTER_ATTRIBUTE_MEMORY_TYPE ||
           attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
    int type = region->gpu == PINNED ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
    *(int *)value = attribute == CU_POINTER_ATTRIBUTE_MEMORY_TYPE ? type : region->gpu;
    return CUDA_SUCCESS;
}

struct copy {
    void *to;
    const void *from; /* NULL to fill */
    size_t bytes;
    int value;
};

static bool run_copy(void *data) {
    const struct copy *copy = data;
    if (copy->from)
        memcpy(copy->to, copy->from, copy->bytes);
    else
        memset(copy->to, copy->value, copy->bytes);
    return true;
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
    DEMAND(region_of((void *)to, bytes) && region_of((void *)from, bytes));
    standin_enqueue(stream, run_copy, &(struct copy){(void *)to, (void *)from, bytes, 0},
                    sizeof(struct copy));
    return sticky;
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream) {
    DEMAND(standin_is_on_gpu((void *)to, bytes));
    standin_enqueue(stream, run_copy, &(struct copy){(void *)to, NULL, bytes, value},
                    sizeof(struct copy));
    return sticky;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    /* This is an old driver, for the oldest GPU that is supported. */
    DEMAND(current && strstr(image, ".version 6.0\n") && strstr(image, ".target sm_70\n"));
    *module = (CUmodule)image;
    return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
    DEMAND(module);
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    char entry[80];
    snprintf(entry, sizeof entry, ".entry %s(", name);
    *function = (CUfunction)strstr((const char *)module, entry);
    DEMAND(*function);
    return CUDA_SUCCESS;
}

struct launch {
    struct task task;
    unsigned blocks, threads;
    enum mischief mischief;
};

static bool lists_this_rank(const char *variable) {
    char rank[24];
    snprintf(rank, sizeof rank, " %s ", getenv("RANK") ? getenv("RANK") : "0");
    const char *list = getenv(variable);
    return list && strstr(list, rank);
}

/* Backwards, since no order is promised. */
static bool run_kernel(void *data) {
    const struct launch *launch = data;
    if (getenv("STANDIN_TIMED") && launch->task.count >= LARGE_KERNEL)
        usleep(lists_this_rank("STANDIN_SLOW") ? 40000 : 4000);
    sticky = launch->mischief == FAIL ? CUDA_ERROR_ECC_UNCORRECTABLE : sticky;
    gridDim.x = launch->blocks;
    blockDim.x = launch->threads;
    for (blockIdx.x = gridDim.x; !launch->mischief && blockIdx.x-- > 0;)
        for (threadIdx.x = blockDim.x; threadIdx.x-- > 0;)
            accel_kernel(launch->task);
    if (launch->task.operation == OP_ADD && lists_this_rank("STANDIN_WRONG"))
        ((float *)launch->task.out)[launch->task.count - 1] += 1;
    return launch->mischief != HANG;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared,
                        CUstream stream, void **arguments, void **extra) {
    struct launch launch = {*(struct task *)arguments[0], grid_x, block_x,
                            standin_mischief("cuLaunchKernel")};
    DEMAND(function && grid_x > 0 && block_x > 0 && block_x <= 1024 && !extra);
    DEMAND(grid_y * grid_z * block_y * block_z == 1);
    DEMAND(standin_is_on_gpu(launch.task.in, 1) && standin_is_on_gpu(launch.task.out, 1));
    standin_enqueue(stream, run_kernel, &launch, sizeof launch);
    return sticky;
}

/* NOLINTEND(performance-no-int-to-ptr, misc-unused-parameters) */
