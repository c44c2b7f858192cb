#include "runtime/gradients/accumulator.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/memory.h"
#include "config/base/number.h"
#include "runtime/protocol/result.h"

static uint64_t count_window_sizes(const struct accumulator *accumulator,
                                   const struct order *order) {
    return accumulator->any_window ? divide_up(order->global_batch, order->micro_batch) : 2;
}

/* The sizes are numbered from 0: every one up to a whole window's, or else that and the last's. */
static uint64_t micro_batches_in(const struct accumulator *accumulator, const struct order *order,
                                 uint64_t size) {
    if (accumulator->any_window)
        return size + 1;
    bool is_short = size == 1 && !order->drop_last && order->samples != ACCEL_STREAM &&
                    order->samples % order->global_batch > 0;
    return divide_up(is_short ? order->samples % order->global_batch
                              : min_u64(order->global_batch, order->samples),
                     order->micro_batch);
}

static unsigned slots_for(const struct accumulator *accumulator, const struct order *order,
                          int rank) {
    uint64_t most = 1; /* even a worker with no micro-batches receives the mean */
    for (uint64_t size = 0; size < count_window_sizes(accumulator, order); size++) {
        struct range share = share_of(micro_batches_in(accumulator, order, size), rank,
                                      accumulator->transport->link->workers);
        if (accumulator->exact)
            most = max_u64(most, tree_peak_depth(share));
        else if (accumulator->overwrites && share.end - share.first > 1)
            most = 2;
    }
    return (unsigned)most;
}

static size_t foreign_terms(const struct link *link, uint64_t micro_batches) {
    size_t terms = 0;
    for (int rank = 0; rank < link->workers; rank++)
        for (struct range leaves = share_of(micro_batches, rank, link->workers);
             rank != link->rank && leaves.first < leaves.end; terms++)
            tree_take_node(&leaves);
    return terms;
}

static int allocate_slots(struct accumulator *accumulator, const struct order *order,
                          struct fault *fault) {
    const struct link *link = accumulator->transport->link;
    struct slots *slots = &accumulator->slots;
    slots->floats = accumulator->registry->gradient_floats;
    slots->own = slots_for(accumulator, order, link->rank);
    for (uint64_t size = 0; accumulator->exact && size < count_window_sizes(accumulator, order);
         size++)
        slots->foreign_terms = max_u64(
            slots->foreign_terms, foreign_terms(link, micro_batches_in(accumulator, order, size)));
    uint64_t count = 0, bytes = 0;
    for (int rank = link->first_local; rank < link->first_local + link->local_workers; rank++) {
        unsigned needed = slots_for(accumulator, order, rank);
        slots->most = (unsigned)max_u64(slots->most, needed);
        count += needed;
    }
    if (__builtin_mul_overflow(count, slots->floats * sizeof(float), &bytes))
        bytes = UINT64_MAX;

    uint64_t available = memory_available();
    if (accumulator->device == &host_device && bytes > available)
        fault_set(fault, "%s is available", number_format_bytes(available).text);
    else if (accumulator->transport->ops->reserve(accumulator->transport, slots, fault) == 0)
        return 0;
    return fail_as(
        ACCEL_ERROR_MEMORY, fault,
        "the %" PRIu64 " gradient buffers on this machine need %" PRIu64 " bytes (%s), but %s; %s",
        count, bytes, number_format_bytes(bytes).text, fault->text,
        accumulator->exact ? "training.reduction = fast needs the fewest" : "use fewer workers");
}

int accumulator_start(struct accumulator *accumulator, const struct order *order,
                      struct fault *fault) {
    accumulator->kernels = kernels_available(0);
    accumulator->given = calloc(accumulator->registry->trainable_count + 1, 1);
    if (!accumulator->given)
        return fail_memory(fault);
    return allocate_slots(accumulator, order, fault);
}

void accumulator_free(struct accumulator *accumulator) {
    free(accumulator->given);
    sum_plan_free(&accumulator->plan);
}

static float *slot(const struct accumulator *accumulator, unsigned index) {
    return accumulator->slots.first + index * accumulator->slots.stride;
}

void accumulator_begin_step(struct accumulator *accumulator) {
    accumulator->stack.depth = 0;
    accumulator->added = 0;
    memset(accumulator->given, 0, accumulator->registry->trainable_count);
}

void accumulator_begin_batch(struct accumulator *accumulator) {
    bool holds_sum = !accumulator->exact && accumulator->added > 0;
    accumulator->in_place = holds_sum && !accumulator->overwrites;
    accumulator->leaf = slot(accumulator, accumulator->exact ? accumulator->stack.depth
                                                             : holds_sum && !accumulator->in_place);
    for (size_t i = 0; i < accumulator->registry->trainable_count; i++) {
        accel_tensor *parameter = accumulator->registry->trainable[i];
        parameter->gradient.handed_out = false;
        if (parameter->gradient.programs_own)
            accumulator_buffer(accumulator, parameter);
    }
}

void *accumulator_buffer(struct accumulator *accumulator, accel_tensor *parameter) {
    struct gradient *gradient = &parameter->gradient;
    void *buffer = gradient->apart ? gradient->apart : accumulator->leaf + gradient->offset;
    bool holds_sum = accumulator->in_place && !gradient->apart;
    if (!gradient->handed_out && !accumulator->overwrites && !holds_sum)
        accumulator->device->ops->zero(accumulator->device, buffer,
                                       parameter->elements * type_size(gradient->type));
    gradient->handed_out = true;
    return buffer;
}

static void complete_leaf(struct accumulator *accumulator, bool empty) {
    struct device *device = accumulator->device;
    for (size_t i = 0; i < accumulator->registry->trainable_count; i++) {
        const accel_tensor *parameter = accumulator->registry->trainable[i];
        const struct gradient *gradient = &parameter->gradient;
        float *place = accumulator->leaf + gradient->offset;
        /* With no samples there was no backward pass, so a buffer may hold an earlier gradient. */
        bool given = gradient->handed_out && !empty;
        accumulator->given[i] |= given;
        if (given && gradient->apart)
            device->ops->widen(device, place, gradient->apart, gradient->type, parameter->elements,
                               accumulator->in_place);
        else if (!given && !accumulator->in_place)
            device->ops->zero(device, place, parameter->elements * sizeof *place);
    }
}

static void merge_down(struct accumulator *accumulator, unsigned top) {
    accumulator->device->ops->add(accumulator->device, slot(accumulator, top - 1),
                                  slot(accumulator, top), accumulator->slots.floats);
}

void accumulator_end_batch(struct accumulator *accumulator, uint64_t number, bool empty) {
    complete_leaf(accumulator, empty);
    if (accumulator->exact) {
        unsigned top = accumulator->stack.depth;
        for (unsigned merges = tree_push(&accumulator->stack, (struct tree_node){number, 1});
             merges > 0; merges--)
            merge_down(accumulator, top--);
    } else if (accumulator->leaf != slot(accumulator, 0)) {
        merge_down(accumulator, 1);
    }
    accumulator->added++;
}

static void fill_programs_buffers(const struct accumulator *accumulator) {
    for (size_t i = 0; i < accumulator->registry->trainable_count; i++) {
        const accel_tensor *parameter = accumulator->registry->trainable[i];
        if (parameter->gradient.programs_own)
            accumulator->device->ops->narrow(accumulator->device, parameter->gradient.apart,
                                             accumulator_mean(accumulator, parameter),
                                             parameter->gradient.type, parameter->elements);
    }
}

int accumulator_reduce(struct accumulator *accumulator, uint64_t micro_batches, float divisor,
                       double clip_norm, double *norm, struct fault *fault) {
    struct transport *transport = accumulator->transport;
    if (accumulator->plan.micro_batches != micro_batches &&
        !sum_plan_make(&accumulator->plan, micro_batches, transport->link->workers,
                       accumulator->exact))
        return fail_memory(fault);
    struct reduction reduction = {.plan = &accumulator->plan,
                                  .kernels = accumulator->kernels,
                                  .exact = accumulator->exact,
                                  .divisor = divisor,
                                  .clip_norm = clip_norm};
    int result = transport->ops->reduce(transport, &reduction, norm, fault);
    if (result == 0)
        fill_programs_buffers(accumulator);
    return result;
}

void accumulator_discard(struct accumulator *accumulator) {
    accumulator->device->ops->zero(accumulator->device, slot(accumulator, 0),
                                   accumulator->slots.floats * sizeof(float));
    memset(accumulator->given, 0, accumulator->registry->trainable_count);
    fill_programs_buffers(accumulator);
}

const float *accumulator_mean(const struct accumulator *accumulator,
                              const accel_tensor *parameter) {
    return slot(accumulator, 0) + parameter->gradient.offset;
}
