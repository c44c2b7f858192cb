/* The worker of `accel-config test`. Each step's mean gradient is known, and is added to the
 * weights, so they show whether the sums are right and whether a resume gave them back. It has the
 * runtime linked in, which lets it use a GPU without a toolkit of its own. */
#include <accel.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "runtime/device/device.h"
#include "runtime/protocol/protocol.h"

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

int main(void) {
    const char *gpu = getenv(DEVICE_VARIABLE);
    check(!gpu || gpu_open(NULL, NULL, &device, &fault) == 0, fault.text);
    static float *weights;
    weights = device->ops->allocate(device, sizeof values);
    accel_run *run;
    accel_open(&ACCEL_OPTIONS(.samples = SAMPLES), &run);
    accel_tensor *tensor =
        accel_parameter(run, &ACCEL_TENSOR(.name = "w", .data = weights, .shape = {COUNT},
                                           .device = gpu ? ACCEL_CUDA : ACCEL_HOST));
    bool resumed = accel_start(run) == ACCEL_OK && accel_steps_done(run) > 0;
    expect(weights, (float)accel_steps_done(run), "the checkpoint gave other weights");
    train(run, tensor, weights);
    check(accel_status(run) != ACCEL_OK || resumed || accel_steps_done(run) <= 2,
          "the checkpoint was not found");

    char host[256] = "";
    gethostname(host, sizeof host - 1);
    if (resumed && accel_status(run) == ACCEL_OK)
        printf("sound, on %s's %s%s\n", host, gpu ? "GPU " : "CPU", gpu ? gpu : "");
    return accel_exit_status(accel_close(run));
}
