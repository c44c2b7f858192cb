/* What the NCCL transport needs of a GPU, beyond what any device does. */
#pragma once

#include "runtime/device/device.h"

/* 1 if all that was queued is done, 0 if not yet, or an error. */
int gpu_poll(struct device *device, struct fault *fault);
/* Also makes the GPU this thread's current one. */
void *gpu_stream(struct device *device);
/* For a thread that has no handle, and may outlive this one: gives what gpu_enter_context takes. */
void *gpu_context(struct device *device);
/* Between two polls: spins at first, and naps once the wait has been long. */
void gpu_relax(int64_t since_ns);
/* Nothing is freed from now on, since NCCL may still be using it. */
void gpu_keep_all(void);
