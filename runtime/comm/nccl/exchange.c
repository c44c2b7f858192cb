/* The transport for gradients on GPUs. NCCL's own sums change their order with the size, so in
 * exact mode it only moves bytes: each worker is sent its slice of every partial sum, adds them in
 * the tree's order, and the slices are gathered. Slots are padded with zeros to equal slices of
 * whole blocks, which changes no sum. Of all this, only each block's sum of squares comes to the
 * host, since adding those in order is no work for a GPU. */
#include <math.h>
#include <stdlib.h>

#include "config/base/clock.h"
#include "config/base/number.h"
#include "runtime/comm/nccl/communicator.h"
#include "runtime/device/cuda/gpu.h"
#include "runtime/math/tree.h"
#include "runtime/protocol/result.h"

struct exchange {
    struct transport base;
    struct device *device;
    struct communicator communicator;
    struct slots slots;
    size_t slice; /* in floats */
    float *received;
    double *lane_squares, *block_squares;
    double *squares; /* the blocks', on the host */
    float **terms;
    struct shipment *shipments;
};

static int reserve(struct transport *transport, struct slots *slots, struct fault *fault) {
    struct exchange *exchange = (struct exchange *)transport;
    size_t workers = (size_t)transport->link->workers;
    exchange->slice = divide_up(max_u64(slots->floats, 1), workers * BLOCK_FLOATS) * BLOCK_FLOATS;
    slots->stride = workers * exchange->slice;
    size_t blocks = slots->stride / BLOCK_FLOATS;
    size_t floats = slots->own * slots->stride + slots->foreign_terms * exchange->slice;
    size_t bytes = floats * sizeof(float) + blocks * (LANES + 1) * sizeof(double);
    slots->first = exchange->device->ops->allocate(exchange->device, bytes);
    exchange->slots = *slots;
    if (!slots->first)
        return fail_as(ACCEL_ERROR_MEMORY, fault,
                       "the GPU has no room for this worker's %zu bytes (%s)", bytes,
                       number_format_bytes(bytes).text);
    exchange->received = slots->first + slots->own * slots->stride;
    exchange->lane_squares = (double *)(slots->first + floats);
    exchange->block_squares = exchange->lane_squares + blocks * LANES;
    exchange->squares = calloc(blocks, sizeof(double));
    exchange->terms = (float **)calloc(slots->foreign_terms + slots->own, sizeof(float *));
    exchange->shipments =
        calloc(slots->foreign_terms + slots->own * workers, sizeof(struct shipment));
    return exchange->squares && exchange->terms && exchange->shipments ? 0 : fail_memory(fault);
}

/* Points `terms` at this worker's slice of each. */
static int fetch_slices(struct exchange *exchange, const struct sum_plan *plan,
                        struct fault *fault) {
    const struct link *link = exchange->base.link;
    float *room = exchange->received;
    size_t count = 0;
    for (size_t i = 0; i < plan->count; i++) {
        const struct sum_term *term = &plan->terms[i];
        if (term->rank != link->rank) {
            exchange->terms[i] = room;
            exchange->shipments[count++] = (struct shipment){room, term->rank, false};
            room += exchange->slice;
            continue;
        }
        float *part = exchange->slots.first + term->slot * exchange->slots.stride;
        for (int peer = 0; peer < link->workers; peer++, part += exchange->slice) {
            if (peer == link->rank)
                exchange->terms[i] = part;
            else
                exchange->shipments[count++] = (struct shipment){part, peer, true};
        }
    }
    return communicator_ship(&exchange->communicator, exchange->shipments, count, exchange->slice,
                             fault);
}

static int exact_mean(struct exchange *exchange, const struct reduction *reduction,
                      struct fault *fault) {
    const struct sum_plan *plan = reduction->plan;
    int result = fetch_slices(exchange, plan, fault);
    if (result < 0)
        return result;
    /* The stack of partial sums takes the place of the terms that it has used up. */
    float **stack = exchange->terms;
    for (size_t term = 0, depth = 0; term < plan->count; term++) {
        stack[depth++] = exchange->terms[term];
        for (unsigned merges = plan->terms[term].merges; merges > 0; merges--, depth--)
            exchange->device->ops->add(exchange->device, stack[depth - 2], stack[depth - 1],
                                       exchange->slice);
    }
    float *mean = exchange->slots.first,
          *own = mean + (size_t)exchange->base.link->rank * exchange->slice;
    gpu_launch(exchange->device, (struct task){OP_DIVIDE, own, stack[0], exchange->slice,
                                               .number = reduction->divisor});
    return communicator_gather(&exchange->communicator, mean, exchange->slice, fault);
}

static int fast_mean(struct exchange *exchange, const struct reduction *reduction,
                     struct fault *fault) {
    float *mean = exchange->slots.first;
    size_t floats = exchange->slots.stride;
    if ((size_t)exchange->base.link->rank >= reduction->plan->count) /* it had no micro-batch */
        exchange->device->ops->zero(exchange->device, mean, floats * sizeof(float));
    int result = communicator_add_up(&exchange->communicator, mean, floats, fault);
    if (result == 0)
        gpu_launch(exchange->device,
                   (struct task){OP_DIVIDE, mean, mean, floats, .number = reduction->divisor});
    return result;
}

static int reduce(struct transport *transport, const struct reduction *reduction, double *norm,
                  struct fault *fault) {
    struct exchange *exchange = (struct exchange *)transport;
    struct device *device = exchange->device;
    int result = (reduction->exact ? exact_mean : fast_mean)(exchange, reduction, fault);
    if (result < 0)
        return result;
    float *mean = exchange->slots.first;
    size_t floats = exchange->slots.stride, blocks = floats / BLOCK_FLOATS;
    gpu_launch(device, (struct task){OP_LANE_SQUARES, exchange->lane_squares, mean,
                                     .count = blocks * LANES});
    gpu_launch(device, (struct task){OP_BLOCK_SQUARES, exchange->block_squares,
                                     exchange->lane_squares, .count = blocks});

    double squares = 0;
    result = communicator_finish(&exchange->communicator, fault);
    if (result == 0)
        result = device->ops->read(device, exchange->squares, exchange->block_squares,
                                   blocks * sizeof squares, fault);
    for (size_t block = 0; block < blocks; block++)
        squares += exchange->squares[block];
    *norm = sqrt(squares);
    float factor = clip_factor(*norm, reduction->clip_norm);
    if (factor != 1)
        gpu_launch(device, (struct task){OP_SCALE, mean, mean, floats, .number = factor});
    return result;
}

static void abort_transport(struct transport *transport) {
    communicator_close(&((struct exchange *)transport)->communicator);
}

static void close_transport(struct transport *transport, bool together) {
    (void)together;
    struct exchange *exchange = (struct exchange *)transport;
    communicator_close(&exchange->communicator);
    exchange->device->ops->release(exchange->device, exchange->slots.first);
    free((void *)exchange->terms);
    free(exchange->shipments);
    free(exchange->squares);
    free(exchange);
}

int nccl_transport_open(struct device *device, struct collective *collective, double timeout_s,
                        struct transport **transport, struct fault *fault) {
    static const struct transport_ops ops = {
        .reserve = reserve, .reduce = reduce, .close = close_transport, .abort = abort_transport};
    struct link *link = collective->transport->link;
    struct exchange *exchange = calloc(1, sizeof *exchange);
    if (!exchange)
        return fail_memory(fault);
    *exchange = (struct exchange){.base = {&ops, link},
                                  .device = device,
                                  .communicator = {NULL, device, link, ns_from_seconds(timeout_s)}};
    *transport = &exchange->base;
    return communicator_open(&exchange->communicator, collective, fault);
}
