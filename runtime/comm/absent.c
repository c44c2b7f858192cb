/* Takes the place of the folder nccl in a build without the CUDA toolkit. */
#include "runtime/comm/collective.h"
#include "runtime/device/device.h"

int nccl_transport_open(struct device *device, struct collective *collective, double timeout_s,
                        struct transport **transport, struct fault *fault) {
    (void)device, (void)collective, (void)timeout_s, (void)transport;
    return gpu_choose(fault);
}
