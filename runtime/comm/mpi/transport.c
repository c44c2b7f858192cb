/* The transport between machines. MPI's own sums change their order with the size and the ranks, so
 * in exact mode it only moves bytes: each worker is sent its slice of every partial sum, adds them
 * in the tree's order, and the slices are gathered. */

#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/comm/mpi/proxy.h"
#include "runtime/comm/transport.h"
#include "runtime/protocol/result.h"

enum { UNIT = NETWORK_UNIT_BYTES };
_Static_assert(UNIT == LANES * sizeof(float), "slices must be whole units");

/* Most messages fit in here, and then need only one round. */
struct envelope {
    uint64_t size;
    char bytes[4 * UNIT - sizeof(uint64_t)];
};

struct network {
    struct transport base;
    struct proxy *proxy;
    int *counts, *offsets;
    struct envelope *envelopes;
    struct buffer large, transfers, received, terms;
    struct slots slots;
};

static int gather_units(struct network *network, void *data, struct fault *fault) {
    struct mpi_request request = {.operation = NETWORK_GATHER,
                                  .data = data,
                                  .counts = network->counts,
                                  .offsets = network->offsets};
    return proxy_send(network->proxy, &request, fault);
}

static void *resize(struct buffer *buffer, size_t size) {
    buffer_truncate(buffer, 0);
    return buffer_extend(buffer, size);
}

/* The messages that did not fit in their envelopes. */
static int gather_large(struct network *network, const void *data, struct fault *fault) {
    const struct link *link = network->base.link;
    uint64_t units = 0;
    for (int rank = 0; rank < link->workers; rank++) {
        uint64_t size = network->envelopes[rank].size;
        uint64_t count = size > sizeof network->envelopes->bytes ? divide_up(size, UNIT) : 0;
        if (units + count > INT_MAX)
            return fail_as(ACCEL_ERROR_MEMORY, fault,
                           "a gather between machines holds at most 128 GiB");
        network->offsets[rank] = (int)units;
        network->counts[rank] = (int)count;
        units += count;
    }
    if (units == 0)
        return 0;
    char *all = resize(&network->large, units * UNIT);
    if (!all)
        return fail_memory(fault);
    if (network->counts[link->rank] > 0)
        memcpy(all + (size_t)network->offsets[link->rank] * UNIT, data,
               network->envelopes[link->rank].size);
    return gather_units(network, all, fault);
}

static int gather(struct transport *transport, const void *data, uint64_t size,
                  struct gathered *all, struct fault *fault) {
    struct network *network = (struct network *)transport;
    int workers = transport->link->workers;
    struct envelope *own = &network->envelopes[transport->link->rank];
    own->size = size;
    if (size > 0 && size <= sizeof own->bytes)
        memcpy(own->bytes, data, size);
    for (int rank = 0; rank < workers; rank++) {
        network->counts[rank] = sizeof *own / UNIT;
        network->offsets[rank] = rank * network->counts[rank];
    }
    int result = gather_units(network, network->envelopes, fault);
    if (result == 0)
        result = gather_large(network, data, fault);
    if (result < 0 || !all)
        return result;
    for (int rank = 0; rank < workers; rank++)
        all->sizes[rank] = network->envelopes[rank].size;
    if (!gathered_arrange(all, workers))
        return fail_memory(fault);
    for (int rank = 0; rank < workers; rank++)
        memcpy(all->bytes.data + all->offsets[rank],
               network->counts[rank] > 0
                   ? network->large.data + (size_t)network->offsets[rank] * UNIT
                   : network->envelopes[rank].bytes,
               all->sizes[rank]);
    return 0;
}

static int broadcast(struct transport *transport, void *data, uint64_t size, int root,
                     struct fault *fault) {
    struct mpi_request request = {
        .operation = NETWORK_BROADCAST, .data = data, .bytes = size, .rank = root};
    return proxy_send(((struct network *)transport)->proxy, &request, fault);
}

static int reserve(struct transport *transport, struct slots *slots, struct fault *fault) {
    struct network *network = (struct network *)transport;
    if (slots->floats / LANES > INT_MAX)
        return fail_as(ACCEL_ERROR_MEMORY, fault, "MPI carries at most 128 GiB of gradients");
    slots->stride = slots->floats + STAGGER_FLOATS;
    slots->first = calloc(slots->own * slots->stride, sizeof(float));
    network->slots = *slots;
    return slots->first ? 0 : fail_as(ACCEL_ERROR_MEMORY, fault, "the system refused them");
}

static struct range slice(const struct network *network, int rank) {
    return gradient_slice(network->slots.floats, rank, network->base.link->workers);
}

static void plan_transfer(struct network *network, const float *data, struct range part, int peer,
                          bool sending) {
    struct transfer transfer = {(void *)data, (part.end - part.first) * sizeof *data, peer,
                                sending};
    if (transfer.bytes > 0)
        buffer_append(&network->transfers, &transfer, sizeof transfer);
}

/* Fills `terms` with this worker's slice of each. */
static int fetch_slices(struct network *network, const struct sum_plan *plan, const float **terms,
                        struct fault *fault) {
    const struct link *link = network->base.link;
    struct range own = slice(network, link->rank);
    size_t size = own.end - own.first;
    float *room = resize(&network->received, plan->count * size * sizeof(float));
    if (!room)
        return fail_memory(fault);
    buffer_truncate(&network->transfers, 0);
    for (size_t i = 0; i < plan->count; i++) {
        const struct sum_term *term = &plan->terms[i];
        if (term->rank != link->rank) {
            terms[i] = room + i * size;
            plan_transfer(network, terms[i], own, term->rank, false);
            continue;
        }
        const float *slot = network->slots.first + term->slot * network->slots.stride;
        terms[i] = slot + own.first;
        for (int peer = 0; peer < link->workers; peer++)
            if (peer != link->rank)
                plan_transfer(network, slot + slice(network, peer).first, slice(network, peer),
                              peer, true);
    }
    struct mpi_request request = {.operation = NETWORK_TRANSFER,
                                  .transfers = (const struct transfer *)network->transfers.data,
                                  .transfer_count =
                                      network->transfers.size / sizeof(struct transfer)};
    return network->transfers.failed ? fail_memory(fault)
                                     : proxy_send(network->proxy, &request, fault);
}

static int exact_mean(struct network *network, const struct reduction *reduction,
                      struct fault *fault) {
    const float **terms = resize(&network->terms, reduction->plan->count * sizeof *terms);
    int result = terms ? fetch_slices(network, reduction->plan, terms, fault) : fail_memory(fault);
    if (result < 0)
        return result;
    struct range own = slice(network, network->base.link->rank);
    for (size_t at = 0, size = own.end - own.first; at < size; at += BLOCK_FLOATS)
        sum_plan_block(reduction->plan, reduction->kernels, terms, at,
                       min_u64(BLOCK_FLOATS, size - at), reduction->divisor,
                       network->slots.first + own.first);
    for (int rank = 0; rank < network->base.link->workers; rank++) {
        struct range part = slice(network, rank);
        network->offsets[rank] = (int)(part.first / LANES);
        network->counts[rank] = (int)((part.end - part.first) / LANES);
    }
    return gather_units(network, network->slots.first, fault);
}

static int fast_sum(struct network *network, const struct sum_plan *plan, struct fault *fault) {
    struct mpi_request request = {.operation = NETWORK_ADD_UP,
                                  .data = network->slots.first,
                                  .bytes = network->slots.floats * sizeof(float)};
    if ((size_t)network->base.link->rank >= plan->count) /* it had no micro-batch */
        memset(request.data, 0, request.bytes);
    return proxy_send(network->proxy, &request, fault);
}

static int reduce(struct transport *transport, const struct reduction *reduction, double *norm,
                  struct fault *fault) {
    struct network *network = (struct network *)transport;
    int result = reduction->exact ? exact_mean(network, reduction, fault)
                                  : fast_sum(network, reduction->plan, fault);
    if (result < 0)
        return result;
    /* One pass here is cheaper than another round for the blocks' norms. */
    float *mean = network->slots.first, divisor = reduction->exact ? 1 : reduction->divisor;
    size_t floats = network->slots.floats;
    double squares = 0;
    for (size_t at = 0; at < floats; at += BLOCK_FLOATS)
        squares += reduction->kernels->mean(mean + at, mean + at, NULL, divisor,
                                            min_u64(BLOCK_FLOATS, floats - at));
    *norm = sqrt(squares);
    float factor = clip_factor(*norm, reduction->clip_norm);
    if (factor != 1)
        reduction->kernels->scale(mean, mean, factor, floats);
    return 0;
}

static void close_transport(struct transport *transport, bool together) {
    struct network *network = (struct network *)transport;
    struct fault ignored;
    if (together)
        proxy_send(network->proxy, &(struct mpi_request){.operation = NETWORK_CLOSE}, &ignored);
    if (!proxy_stop(network->proxy))
        return;
    struct buffer *buffers[] = {&network->large, &network->transfers, &network->received,
                                &network->terms};
    for (size_t i = 0; i < COUNT_OF(buffers); i++)
        buffer_free(buffers[i]);
    free(network->slots.first);
    free(network->counts);
    free(network->offsets);
    free(network->envelopes);
    free(network);
}

int mpi_transport_open(struct link *link, struct transport **transport, struct fault *fault) {
    static const struct transport_ops ops = {gather, broadcast,       reserve,
                                             reduce, close_transport, NULL};
    size_t workers = (size_t)link->workers;
    struct network *network = calloc(1, sizeof *network);
    if (!network)
        return fail_memory(fault);
    *network = (struct network){.base = {&ops, link},
                                .counts = calloc(workers, sizeof(int)),
                                .offsets = calloc(workers, sizeof(int)),
                                .envelopes = calloc(workers, sizeof(struct envelope))};
    *transport = &network->base;
    if (!network->counts || !network->offsets || !network->envelopes)
        return fail_memory(fault);
    struct mpi_request request = {.operation = NETWORK_OPEN};
    int result = proxy_start(link, &network->proxy, fault);
    if (result == 0)
        result = proxy_send(network->proxy, &request, fault);
    if (result == 0 && (request.rank != link->rank || request.size != link->workers))
        return fail_as(ACCEL_ERROR_SYSTEM, fault,
                       "MPI takes this worker for rank %d of %d, but it is rank %d of %d",
                       request.rank, request.size, link->rank, link->workers);
    return result;
}
