/* Tries one worker's device by itself: whether it adds rightly, and how fast. */
#pragma once

#include "runtime/device/device.h"

int probe_arithmetic(struct device *device, struct fault *fault);

struct pace {
    /* In bytes per second. For a CPU, `own` is that of the machine's fastest worker. */
    double own;
    double usual; /* the median of the other cards of its model, or the other machines; or 0 */
    bool is_slow;
};

/* Collective. It fails only if the device does; an error of the run's stays with the run. */
int probe_pace(accel_run *run, struct device *device, int node, struct pace *pace,
               struct fault *fault);
