/* All of the runtime's arithmetic on a GPU. No thread waits for another, and each operation is a
 * single IEEE one, so it gives the host's bits. It is also valid C, which is how tests run it. */
#include "runtime/device/cuda/task.h"
#include "runtime/math/blocks.h"
#include "runtime/math/digest.h"

EVERYWHERE double block_squares(const float *values, uint64_t first, uint64_t floats) {
    double lanes[LANES] = {0}, total = 0;
    for (uint64_t at = first; at < first + BLOCK_FLOATS && at < floats; at += LANES)
        for (unsigned lane = 0; lane < LANES; lane++)
            lanes[lane] += (double)values[at + lane] * (double)values[at + lane];
    for (unsigned lane = 0; lane < LANES; lane++)
        total += lanes[lane];
    return total;
}

EVERYWHERE void digest_lane(const struct task *task, uint64_t lane) {
    uint64_t sum = digest_of_lane(task->in, task->bytes, task->seed, lane, task->count);
#ifdef __CUDACC__
    atomicAdd((unsigned long long *)task->out, (unsigned long long)sum);
#else
    *(uint64_t *)task->out += sum;
#endif
}

EVERYWHERE void carry_out(const struct task *task, uint64_t i) {
    float *out = (float *)task->out;
    const float *in = (const float *)task->in;
    switch (task->operation) {
    case OP_WIDEN:
        out[i] = convert_element(task->in, task->type, i);
        break;
    case OP_ACCUMULATE:
        out[i] += convert_element(task->in, task->type, i);
        break;
    case OP_NARROW:
        ((uint16_t *)task->out)[i] = narrow(in[i], task->type);
        break;
    case OP_ADD:
        out[i] = in[i] + task->other[i];
        break;
    case OP_DIVIDE:
        out[i] = in[i] / task->number;
        break;
    case OP_SCALE:
        out[i] = in[i] * task->number;
        break;
    case OP_SQUARES:
        ((double *)task->out)[i] = block_squares(in, i * BLOCK_FLOATS, task->floats);
        break;
    case OP_DIGEST:
        digest_lane(task, i);
        break;
    }
}

#ifdef __CUDACC__
extern "C" __global__
#else
static
#endif
    void
    accel_kernel(struct task task) {
    uint64_t threads = (uint64_t)gridDim.x * blockDim.x;
    for (uint64_t i = (uint64_t)blockIdx.x * blockDim.x + threadIdx.x; i < task.count; i += threads)
        carry_out(&task, i);
}
