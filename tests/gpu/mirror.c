/* A trainer that does its arithmetic on the host, and with gpu=1 keeps its tensors on a GPU, on a
 * stream of its own, so that both must give the same bits. It never waits for what it writes.
 *
 *   kill=STEP   the last rank dies in that step, once      inf=STEP   a gradient overflows
 *   kill_in_batch=STEP   likewise, in a micro-batch
 *   flip=STEP   after it, once, the last rank's weight flip_at=N has another last bit
 *   wrong=RANK  its gradients are a little wrong
 *   misplace=1  registers host memory as the GPU's         overwrites=1   recovers=1 */
#include <cuda.h>
#include <fcntl.h>
#include <math.h>
#include <signal.h>

#include "runtime/math/convert.h"
#include "runtime/protocol/element.h"
#include "tests/workers/toy.h"

/* With the runtime's f32 buffer, its bf16 buffer, the program's f16 and f32 buffers, and seldom
 * used. */
enum { PLAIN, BRAIN, OWN_HALF, OWN, RARE, PARAMETERS };

struct parameter {
    size_t count;
    accel_type type;
    float *values;
    void *own;
    accel_tensor *tensor;
    float *outbox[2]; /* for its gradient and its values, until the stream has taken them */
};

static bool on_gpu;
static CUstream stream;
static float *inbox[2];

static void check(CUresult result) {
    if (result != CUDA_SUCCESS)
        exit(3);
}

static void *allocate(size_t count, bool for_host) {
    void *memory = on_gpu ? NULL : calloc(count, sizeof(float));
    if (on_gpu)
        check(for_host ? cuMemHostAlloc(&memory, 4 * count, 0)
                       : cuMemAlloc((CUdeviceptr *)&memory, 4 * count));
    return memory;
}

static void copy(void *to, const void *from, size_t bytes) {
    if (on_gpu)
        cuMemcpyAsync((CUdeviceptr)to, (CUdeviceptr)from, bytes, stream);
    else
        memcpy(to, from, bytes);
}

/* A failure is left for the runtime to find. */
static const float *fetch(int box, const void *from, size_t bytes) {
    copy(inbox[box], from, bytes);
    if (on_gpu)
        cuStreamSynchronize(stream);
    return inbox[box];
}

static void open_gpu(void) {
    int index = accel_gpu();
    CUdevice device = 0;
    CUcontext context = NULL;
    if (index < 0)
        exit(fprintf(stderr, "%s\n", accel_error()) > 0 ? 2 : 1);
    check(cuDeviceGet(&device, index));
    check(cuDevicePrimaryCtxRetain(&context, device));
    check(cuCtxSetCurrent(context));
    check(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    printf("on GPU %d\n", index);
}

static void set_up(accel_run *run, struct parameter *parameter, int which, size_t count,
                   char **argv) {
    static const accel_type types[PARAMETERS] = {[BRAIN] = ACCEL_BF16, [OWN_HALF] = ACCEL_F16};
    *parameter =
        (struct parameter){count, types[which], allocate(count, false),
                           which == OWN || which == OWN_HALF ? allocate(count, false) : NULL,
                           .outbox = {allocate(count, true), allocate(count, true)}};
    uint64_t random = (uint64_t)which + (uint64_t)accel_rank(run); /* rank 0's must win */
    random_fill(parameter->outbox[1], count, 1, &random);
    copy(parameter->values, parameter->outbox[1], 4 * count);
    parameter->tensor = accel_parameter(
        run, &ACCEL_TENSOR(.name = (char[]){(char)('a' + which), 0},
                           .data = argument(argv, "misplace", 0) ? inbox[0] : parameter->values,
                           .shape = {count}, .device = on_gpu ? ACCEL_CUDA : ACCEL_HOST,
                           .gradient_type = parameter->type, .gradient = parameter->own));
}

static double backward(struct parameter *parameter, const accel_batch *batch, float scale,
                       bool overwrites) {
    void *gradient = accel_gradient(parameter->tensor);
    size_t count = parameter->count, bytes = count * (parameter->type == ACCEL_F32 ? 4 : 2);
    const float *values = fetch(0, parameter->values, 4 * count);
    float *sum = parameter->outbox[1];
    memset(sum, 0, 4 * count);
    if (!overwrites)
        convert_to_f32(sum, fetch(1, gradient, bytes), parameter->type, count);
    uint64_t random = batch->seed ^ batch->indices[0];
    for (size_t i = 0; i < count; i++) {
        uint64_t bits = random_next(&random);
        sum[i] += scale * (values[i] - ldexpf((float)(bits >> 40), -20 - (int)(bits % 12)));
    }
    convert_from_f32(parameter->outbox[0], sum, parameter->type, count);
    copy(gradient, parameter->outbox[0], bytes);
    return values[0];
}

static void update(struct parameter *parameter, const accel_step *step) {
    size_t count = parameter->count;
    const float *values = fetch(0, parameter->values, 4 * count);
    float *change = parameter->outbox[1];
    if (parameter->own)
        convert_to_f32(change, fetch(1, parameter->own, 4 * count), parameter->type, count);
    else
        memcpy(change, fetch(1, accel_mean_gradient(parameter->tensor), 4 * count), 4 * count);
    for (size_t i = 0; i < count; i++)
        change[i] = values[i] - (float)step->learning_rate * change[i];
    copy(parameter->values, change, 4 * count);
}

static void die_if_asked(accel_run *run, const accel_step *step, char **argv, const char *name) {
    if ((int64_t)step->number == argument(argv, name, 0) &&
        accel_rank(run) == accel_workers(run) - 1 && open("killed", O_CREAT | O_EXCL, 0666) >= 0)
        raise(SIGKILL);
}

static void flip_if_asked(accel_run *run, const accel_step *step, char **argv,
                          const struct parameter *parameter) {
    if ((int64_t)step->number != argument(argv, "flip", 0) ||
        accel_rank(run) != accel_workers(run) - 1 || open("flipped", O_CREAT | O_EXCL, 0666) < 0)
        return;
    float *weight = parameter->values + argument(argv, "flip_at", 0);
    inbox[1][0] = from_bits(to_bits(*fetch(0, weight, 4)) ^ 1);
    copy(weight, inbox[1], 4);
}

static void train(accel_run *run, struct parameter *parameters, char **argv) {
    const accel_step *step;
    while ((step = accel_next_step(run))) {
        die_if_asked(run, step, argv, "kill");
        for (const accel_batch *batch; (batch = accel_next_batch(run));) {
            die_if_asked(run, step, argv, "kill_in_batch");
            bool overflows =
                (int64_t)step->number == argument(argv, "inf", 0) && batch->number == 1;
            double loss = 0;
            float scale = (float)step->loss_scale *
                          (argument(argv, "wrong", -1) == accel_rank(run) ? 1.00001F : 1);
            for (int i = 0; i < (batch->seed % 4 ? RARE : PARAMETERS); i++)
                loss += backward(&parameters[i], batch, overflows && i == OWN ? INFINITY : scale,
                                 argument(argv, "overwrites", 0));
            accel_add(run, loss, (double)batch->count);
        }
        for (int i = accel_sync(run) ? 0 : PARAMETERS; i < PARAMETERS; i++)
            if (accel_owns(parameters[i].tensor))
                update(&parameters[i], step);
        accel_share_update(run);
        flip_if_asked(run, step, argv, &parameters[PLAIN]);
    }
}

int main(int argc, char **argv) {
    (void)argc;
    static struct parameter parameters[PARAMETERS];
    size_t size = (size_t)argument(argv, "size", 5000);
    on_gpu = argument(argv, "gpu", 0);
    if (on_gpu)
        open_gpu();
    inbox[0] = allocate(size + 100, true);
    inbox[1] = allocate(size + 100, true);
    accel_run *run;
    accel_open(
        &ACCEL_OPTIONS(.samples = 45, .stream = stream,
                       .flags = ACCEL_ALLOWS_ROUNDS | ACCEL_ALLOWS_SHARDING |
                                (argument(argv, "recovers", 0) ? ACCEL_ALLOWS_RECOVERY : 0) |
                                (argument(argv, "overwrites", 0) ? ACCEL_OVERWRITES_GRADIENTS : 0)),
        &run);
    accel_default(run, "training.micro_batch", "1");
    accel_default(run, "training.global_batch", "7");
    accel_default(run, "scheduler.learning_rate", "0.1");
    for (int i = 0; i < PARAMETERS; i++)
        set_up(run, &parameters[i], i, i == PLAIN ? size : 17 * (size_t)i, argv);
    accel_start(run);
    train(run, parameters, argv);

    uint64_t digest = 0;
    for (int i = 0; accel_status(run) == ACCEL_OK && i < PARAMETERS; i++)
        digest = XXH3_64bits_withSeed(fetch(0, parameters[i].values, 4 * parameters[i].count),
                                      4 * parameters[i].count, digest);
    if (accel_status(run) == ACCEL_OK && accel_rank(run) == 0)
        printf("done steps=%" PRIu64 " digest=%016" PRIx64 "\n", accel_steps_done(run), digest);
    return accel_exit_status(accel_close(run));
}
