/* Takes the place of the folder cuda in a build without the CUDA toolkit. */
#include "runtime/device/device.h"
#include "runtime/protocol/result.h"

void *gpu_current_context(void) {
    return NULL;
}

void gpu_enter_context(void *context) {
    (void)context;
}

int gpu_choose(struct fault *fault) {
    return fail_as(ACCEL_ERROR_SETTINGS, fault,
                   "the program needs a GPU, but this libaccel was built without CUDA; build it "
                   "with nvcc in PATH");
}

int gpu_open(const void *memory, void *stream, struct device **device, struct fault *fault) {
    (void)memory, (void)stream, (void)device;
    return gpu_choose(fault);
}
