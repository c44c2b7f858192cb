/* A trainer that checks every mean and norm against the oracle, bit for bit. Its gradients are a
 * pure function of the step, the micro-batch and the place. It has the runtime linked in, which
 * lets it use a GPU without a toolkit of its own.
 *
 *   seed, tensors, size   the parameters' sizes are drawn, up to `size`       samples   in an epoch
 *   gpu=1        ready=1   gradients are declared final, in roughly the reverse order
 *   call=WHERE   each rank evaluates once in every step: `first` or `last` is before or after its
 *                micro-batches, and `skewed` is first on even ranks and last on odd ones
 *   give_up=STEP each rank leaves that step after as many micro-batches as its number
 *   quit=STEP    rank 1 exits 0 there      stall=STEP   rank 1 never goes on from there
 *   only_open=1  it does not start
 *   kill=STEP    the last rank dies there, once, between two gradients */
#include <dlfcn.h>
#include <fcntl.h>
#include <math.h>
#include <signal.h>
#include <unistd.h>

#include "runtime/device/device.h"
#include "tests/unit/oracle.h"
#include "tests/workers/toy.h"

enum { MOST_TENSORS = 32 };

struct parameter {
    size_t count, offset; /* in the runtime's gradient, which decides the norm's blocks */
    float *values;
    accel_tensor *tensor;
};

static char **arguments;
static struct device *device = &host_device;
static struct fault fault;
static accel_run *run;
static struct parameter parameters[MOST_TENSORS];
static size_t tensors, floats;
static float *due, *found;

static void check(bool sound, const char *otherwise) {
    if (!sound)
        exit(fprintf(stderr, "wrong: %s\n", otherwise) > 0 ? 3 : 4);
}

static bool is_at(const char *name, const accel_step *step) {
    return argument(arguments, name, 0) == (int64_t)step->number;
}

static uint64_t hash(uint64_t step, uint64_t number, uint64_t place) {
    return random_next(&(uint64_t){(step << 48) + (number << 32) + place});
}

static bool is_used(uint64_t step, uint64_t number, size_t tensor) {
    return hash(step + 1000, number, tensor) % 4 > 0;
}

/* Magnitudes so mixed that any change in the order of a sum shows. */
static float gradient_at(uint64_t step, uint64_t number, size_t place) {
    uint64_t bits = hash(step, number, place);
    return ldexpf((float)(bits >> 40) - 0x1p23F, -20 - (int)(bits % 12));
}

static void backward(const accel_step *step, const accel_batch *batch) {
    for (size_t turn = 0; turn < tensors; turn++) {
        size_t swapped = (turn ^ (batch->seed & 1)) < tensors ? turn ^ (batch->seed & 1) : turn;
        size_t index = tensors - 1 - swapped;
        const struct parameter *parameter = &parameters[index];
        for (size_t i = 0; i < parameter->count; i++)
            found[i] = gradient_at(step->number, batch->number, parameter->offset + i);
        if (is_used(step->number, batch->number, index))
            device->ops->write(device, accel_gradient(parameter->tensor), found,
                               parameter->count * sizeof *found, &fault);
        if (argument(arguments, "ready", 0))
            accel_gradient_ready(parameter->tensor);
        if (is_at("kill", step) && turn == tensors / 2 &&
            accel_rank(run) == accel_workers(run) - 1 &&
            open("killed", O_CREAT | O_EXCL, 0666) >= 0)
            raise(SIGKILL);
    }
}

static void check_parameter(const accel_step *step, size_t index, float *leaves) {
    const struct parameter *parameter = &parameters[index];
    bool has_gradient = false;
    for (uint64_t number = 0; number < step->micro_batches; number++)
        has_gradient |= is_used(step->number, number, index);
    for (size_t place = parameter->offset; place < parameter->offset + parameter->count; place++) {
        for (uint64_t number = 0; number < step->micro_batches; number++)
            leaves[number] =
                is_used(step->number, number, index) ? gradient_at(step->number, number, place) : 0;
        due[place] = oracle_sum(leaves, step->micro_batches, 1) / (float)step->weight;
    }
    size_t bytes = parameter->count * sizeof *found;
    device->ops->read(device, found, accel_mean_gradient(parameter->tensor), bytes, &fault);
    check(memcmp((void *)found, (void *)(due + parameter->offset), bytes) == 0, "the mean");
    check(accel_has_gradient(parameter->tensor) == has_gradient, "who has a gradient");
}

static void check_step(const accel_step *step) {
    float *leaves = calloc(step->micro_batches, sizeof *leaves);
    check(leaves && step->weight == 3.0 * (double)step->micro_batches, "the weight");
    for (size_t index = 0; index < tensors; index++)
        check_parameter(step, index, leaves);
    free(leaves);
    double squares = 0;
    for (size_t first = 0; first < floats; first += 1024)
        squares += oracle_squares(due + first, min_u64(1024, floats - first));
    check(step->gradient_norm == sqrt(squares), "the norm");
}

static void evaluate_if(const char *where, bool is_skewed_here) {
    const char *wanted = text_argument(arguments, "call", "");
    if (strcmp(wanted, where) != 0 && !(is_skewed_here && strcmp(wanted, "skewed") == 0))
        return;
    double total = 0;
    accel_eval_begin(run, 10, 1, 1);
    for (const accel_batch *batch; (batch = accel_eval_next(run));)
        accel_eval_add(run, &(double){(double)batch->number});
    check(accel_eval_end(run, &total) < 0 || total == 45, "the evaluation");
}

static bool take_step(const accel_step *step) {
    int rank = accel_rank(run), taken = 0;
    if (rank == 1 && is_at("quit", step))
        _exit(0);
    while (rank == 1 && is_at("stall", step))
        pause();
    evaluate_if("first", rank % 2 == 0);
    for (const accel_batch *batch;
         !(is_at("give_up", step) && taken++ == rank) && (batch = accel_next_batch(run));) {
        backward(step, batch);
        accel_add(run, 1, 3);
    }
    evaluate_if("last", rank % 2 == 1);
    if (is_at("give_up", step))
        accel_request(run, ACCEL_REQUEST_FINISH);
    else if (accel_sync(run))
        check_step(step);
    return !is_at("give_up", step) && accel_status(run) == ACCEL_OK;
}

static void register_parameters(void) {
    uint64_t random = (uint64_t)argument(arguments, "seed", 0);
    uint64_t largest = (uint64_t)argument(arguments, "size", 5000);
    tensors = (size_t)argument(arguments, "tensors", 6);
    for (size_t i = 0; i < tensors; i++) {
        size_t count = i == 0 ? largest : random_next(&random) % (i % 2 ? largest : 40);
        struct parameter *parameter = &parameters[i];
        *parameter =
            (struct parameter){count, floats, .values = device->ops->allocate(device, 4 * count)};
        parameter->tensor = accel_parameter(
            run, &ACCEL_TENSOR(.name = (char[]){(char)('A' + i), 0}, .data = parameter->values,
                               .shape = {count}, .dimensions = 1,
                               .device = device == &host_device ? ACCEL_HOST : ACCEL_CUDA));
        floats += round_up(count, 16);
    }
    due = calloc(floats + 1, sizeof *due);
    found = calloc(floats + 1, sizeof *found);
    check(due && found, "out of memory");
}

int main(int argc, char **argv) {
    (void)argc;
    arguments = argv;
    check(!argument(argv, "gpu", 0) || gpu_open(NULL, NULL, &device, &fault) == 0, fault.text);
    void *context = gpu_current_context();
    accel_open(&ACCEL_OPTIONS(.samples = (uint64_t)argument(argv, "samples", 20),
                              .flags = ACCEL_ALLOWS_ROUNDS),
               &run);
    check(gpu_current_context() == context, "the thread's GPU has changed");
    accel_default(run, "training.micro_batch", "1");
    register_parameters();
    bool trains = !argument(argv, "only_open", 0) && accel_start(run) == ACCEL_OK;
    int checked = 0;
    for (const accel_step *step; trains && (step = accel_next_step(run));)
        checked += take_step(step);
    printf("checked=%d mpi=%d\n", checked, dlsym(RTLD_DEFAULT, "MPI_Init") != NULL);
    return accel_exit_status(accel_close(run));
}
