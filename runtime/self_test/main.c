/* The worker of `accel-config test`. Each step's mean gradient is known, and is added to the
 * weights, so they show whether the sums are right and whether a resume gave them back. It has the
 * runtime linked in, which lets it use a GPU without a toolkit of its own.
 *
 * Before that each worker tries its device alone, since a wrong sum over all workers does not show
 * whose fault it is. It prints the lines of protocol/self_test.h for accel-config to judge. */
#include <accel.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "runtime/device/device.h"
#include "runtime/protocol/protocol.h"
#include "runtime/protocol/self_test.h"
#include "runtime/self_test/probe.h"

enum { COUNT = 4096, SAMPLES = 1024 };

static struct device *device = &host_device;
static struct fault fault;
static float values[COUNT];

static void check(bool sound, const char *otherwise) {
    if (!sound)
        exit(fprintf(stderr, "%s\n", otherwise) > 0 ? EXIT_FAILURE : 2);
}

static void expect(const float *found, float times, const char *otherwise) {
    check(device->ops->read(device, values, found, sizeof values, &fault) == 0, fault.text);
    for (int i = 0; i < COUNT; i++)
        check(values[i] == times * ((float)(i % 64) + 0.5F), otherwise);
}

static void train(accel_run *run, accel_tensor *tensor, float *weights) {
    while (accel_next_step(run)) {
        for (const accel_batch *batch; (batch = accel_next_batch(run)); accel_add(run, 0, 1)) {
            for (int i = 0; i < COUNT; i++)
                values[i] = (float)(i % 64) + (float)(batch->indices[0] % 2);
            device->ops->write(device, accel_gradient(tensor), values, sizeof values, &fault);
        }
        if (!accel_sync(run))
            continue;
        expect(accel_mean_gradient(tensor), 1, "the mean gradient is wrong");
        device->ops->add(device, weights, weights, accel_mean_gradient(tensor), COUNT);
    }
}

/* As the user would name it in --gpus, rather than by its place among the visible ones. */
static void name_device(const char *gpu, char *name, size_t room) {
    const char *entry = getenv("CUDA_VISIBLE_DEVICES");
    for (long index = gpu ? strtol(gpu, NULL, 10) : 0; entry && index > 0; index--)
        entry = strchr(entry, ',') ? strchr(entry, ',') + 1 : NULL;
    int size = entry ? (int)strcspn(entry, ",") : 0;
    if (!gpu)
        snprintf(name, room, "CPU");
    else if (size == 0)
        snprintf(name, room, "GPU %s", gpu);
    else if ((int)strspn(entry, "0123456789") == size)
        snprintf(name, room, "GPU %.*s", size, entry);
    else
        snprintf(name, room, "GPU %s (%.*s)", gpu, size, entry);
}

static long number_in(const char *variable, long otherwise) {
    const char *text = getenv(variable);
    return text ? strtol(text, NULL, 10) : otherwise;
}

static void report(const char *verdict, struct pace pace, const char *detail) {
    char host[256] = "", name[96];
    gethostname(host, sizeof host - 1);
    name_device(getenv(DEVICE_VARIABLE), name, sizeof name);
    printf(SELF_TEST_MARK "%s\t%ld\t%ld\t%.0f\t%.0f\t%s\t%s\t%s\n", verdict,
           number_in("GROUP_RANK", 0), number_in("GROUP_WORLD_SIZE", 1), pace.own, pace.usual, host,
           name, detail);
    fflush(stdout);
}

/* The first failure ends all workers, so a wrong one waits until the others have had their say. */
static void try_device(accel_run *run, const char *gpu) {
    double any_gpu = gpu != NULL;
    accel_max(run, &any_gpu, 1);
    int result = gpu           ? gpu_open(NULL, NULL, &device, &fault)
                 : any_gpu > 0 ? fail(&fault, "this worker has no GPU, although others have")
                               : 0;
    bool sound = result == 0 && probe_arithmetic(device, &fault) == 0;
    if (!sound)
        report(SELF_TEST_WRONG, (struct pace){0}, fault.text);
    accel_barrier(run);
    check(sound, fault.text);
}

int main(void) {
    const char *gpu = getenv(DEVICE_VARIABLE);
    accel_run *run;
    accel_open(&ACCEL_OPTIONS(.samples = SAMPLES), &run);
    try_device(run, gpu);
    static float *weights;
    weights = device->ops->allocate(device, sizeof values);
    accel_tensor *tensor =
        accel_parameter(run, &ACCEL_TENSOR(.name = "w", .data = weights, .shape = {COUNT},
                                           .device = gpu ? ACCEL_CUDA : ACCEL_HOST));
    bool resumed = accel_start(run) == ACCEL_OK && accel_steps_done(run) > 0;
    expect(weights, (float)accel_steps_done(run), "the checkpoint gave other weights");
    struct pace pace = {0};
    if (resumed && probe_pace(run, device, (int)number_in("GROUP_RANK", 0), &pace, &fault) < 0) {
        report(SELF_TEST_WRONG, pace, fault.text);
        check(false, fault.text);
    }
    train(run, tensor, weights);
    check(accel_status(run) != ACCEL_OK || resumed || accel_steps_done(run) <= 2,
          "the checkpoint was not found");
    if (accel_status(run) == ACCEL_OK)
        report(!resumed       ? SELF_TEST_SAVED
               : pace.is_slow ? SELF_TEST_SLOW
                              : SELF_TEST_SOUND,
               pace, gpu ? device->model : "");
    return accel_exit_status(accel_close(run));
}
