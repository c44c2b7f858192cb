/* Takes the place of the folder nccl in a build without the CUDA toolkit. */
#include "runtime/comm/transport.h"

int nccl_prepare(const struct link *link, struct device *gpu, struct nccl_id *id,
                 struct fault *fault) {
    (void)link, (void)gpu, (void)id;
    return gpu_choose(fault);
}

int nccl_transport_open(struct link *link, struct device *gpu, const struct nccl_id *id,
                        double timeout_s, struct transport **transport, struct fault *fault) {
    (void)link, (void)gpu, (void)id, (void)timeout_s, (void)transport;
    return gpu_choose(fault);
}
