#include "runtime/gradients/gradients.h"

#include <stdlib.h>
#include <string.h>

#include "runtime/gradients/budget.h"
#include "runtime/protocol/result.h"

static int allocate(struct gradients *gradients, struct fault *fault) {
    struct device *device = gradients->reducer.device;
    size_t count = gradients->registry->trainable_count;
    uint64_t leaf_floats = plan_footprint(&gradients->plan).leaf;
    int result = reducer_allocate(&gradients->reducer, fault);
    /* Its routes need every owner. */
    if (result == 0 && registry_is_sharded(gradients->registry) &&
        gradients->reducer.group->link->members.absent_count == 0)
        result = sharing_open(&gradients->sharing, &gradients->reducer, fault);
    if (result < 0)
        return result;
    gradients->given = calloc(count + 1, 1);
    gradients->parts = calloc(count + 1, sizeof *gradients->parts);
    if (leaf_floats > 0)
        gradients->leaf = device->ops->allocate(device, leaf_floats * sizeof(float));
    return gradients->given && gradients->parts && (gradients->leaf || leaf_floats == 0)
               ? 0
               : fail_as(ACCEL_ERROR_MEMORY, fault, "the system refused them");
}

int gradients_open(struct group *group, const struct registry *registry, struct device *device,
                   const struct plan_request *request, struct fault *fault) {
    struct gradients *gradients = group->gradients = calloc(1, sizeof *gradients);
    if (!gradients)
        return fail_memory(fault);
    struct reducer *reducer = &gradients->reducer;
    gradients->registry = registry;
    gradients->accumulator.reducer = reducer;
    reducer->plan = &gradients->plan;
    reducer->registry = registry;
    reducer->group = group;
    reducer->device = device;
    if (!plan_exchange(&gradients->plan, request))
        return fail_memory(fault);

    struct budget budget;
    int result = budget_count(&budget, &gradients->plan, group, fault);
    if (result < 0)
        return result;
    result = budget_check(&budget, device, fault);
    if (result == 0)
        result = allocate(gradients, fault);
    if (result == ACCEL_ERROR_MEMORY)
        budget_explain(&budget, fault);
    result = collective_agree(&group->collective, CALL_START, result, fault);
    if (result == 0)
        result = reducer_connect(reducer, fault);
    if (result == 0 && plan_has_rounds(&gradients->plan))
        result = rounds_open(reducer, &gradients->rounds, fault);
    gradients->packer = (struct packer){reducer, gradients->rounds, .registry = registry};
    return result;
}

void gradients_stop(struct gradients *gradients) {
    if (gradients)
        rounds_stop(gradients->rounds);
}

void gradients_free(struct gradients *gradients) {
    if (!gradients)
        return;
    rounds_free(gradients->rounds);
    gradients->reducer.device->ops->release(gradients->reducer.device, gradients->leaf);
    sharing_free(&gradients->sharing);
    reducer_free(&gradients->reducer);
    free(gradients->given);
    free(gradients->parts);
    free(gradients);
}

void gradients_retire(struct gradients *gradients) {
    if (!gradients)
        return;
    struct reducer *reducer = &gradients->reducer;
    struct machine *machine = &reducer->group->machine;
    machine_release(machine, reducer->barrier.counts);
    machine_release(machine, reducer->shared_slots);
    machine_release(machine, reducer->squares);
    machine_release(machine, gradients->sharing.chunks);
    gradients_free(gradients);
}

void gradients_begin_step(struct gradients *gradients, uint64_t micro_batches) {
    gradients->micro_batches = micro_batches;
    memset(gradients->given, 0, gradients->registry->trainable_count);
    accumulator_begin_step(&gradients->accumulator);
}

void gradients_engage(struct gradients *gradients) {
    if (gradients->rounds)
        rounds_begin(gradients->rounds, gradients->micro_batches);
}

void gradients_begin_batch(struct gradients *gradients, struct batch_use use) {
    const struct registry *registry = gradients->registry;
    gradients->use = use;
    if (gradients->rounds)
        packer_begin_batch(&gradients->packer);
    else
        accumulator_begin_batch(&gradients->accumulator);
    gradients->has_taken_values = false;
    memset(gradients->parts, 0, registry->trainable_count * sizeof *gradients->parts);
    for (size_t i = 0; i < registry->trainable_count; i++)
        if (registry->trainable[i]->gradient.programs_own)
            gradients_buffer(gradients, registry->trainable[i]);
}

void *gradients_buffer(struct gradients *gradients, const accel_tensor *parameter) {
    const struct gradient *gradient = &parameter->gradient;
    struct device *device = gradients->reducer.device;
    struct leaf_part *part = &gradients->parts[gradient->index];
    float *whole = gradients->rounds ? gradients->leaf : gradients->accumulator.slot;
    void *buffer = gradient->apart ? gradient->apart : whole + gradient->offset;
    if (part->values || part->is_final)
        return buffer;
    bool holds_sum = gradients->accumulator.in_place && !gradient->apart;
    if (!gradients->plan.of.overwrites && !holds_sum)
        device->ops->zero(device, buffer, parameter->elements * type_size(gradient->type));
    *part = (struct leaf_part){buffer, gradient->type, .factor = 1};
    return buffer;
}

void gradients_finish_part(struct gradients *gradients, const accel_tensor *parameter,
                           bool is_void) {
    size_t index = parameter->gradient.index;
    struct leaf_part *part = &gradients->parts[index];
    if (part->is_final)
        return;
    part->is_final = true;
    if (is_void)
        part->values = NULL;
    gradients->has_taken_values |= part->values != NULL;
    if (part->values && gradients->use.digester)
        digester_add(gradients->use.digester, 0, gradients->reducer.device, part->values,
                     parameter->elements * type_size(part->type), parameter->name_hash);
    if (gradients->use.is_dropped)
        return;
    if (part->values)
        gradients->given[index] = true;
    if (!gradients->rounds)
        accumulator_take(&gradients->accumulator, parameter, part);
}

void gradients_take_part(struct gradients *gradients, const accel_tensor *parameter,
                         struct leaf_part part) {
    gradients->parts[parameter->gradient.index] = part;
    gradients_finish_part(gradients, parameter, false);
}

static bool sends_parts(const struct gradients *gradients) {
    return gradients->rounds && !gradients->use.is_dropped;
}

int gradients_send(struct gradients *gradients, struct fault *fault) {
    return sends_parts(gradients) ? packer_send(&gradients->packer, gradients->parts, fault) : 0;
}

size_t gradients_first_sent(const struct gradients *gradients) {
    return sends_parts(gradients) ? gradients->packer.unsent : 0;
}

int gradients_end_batch(struct gradients *gradients, uint64_t number, bool is_void,
                        struct fault *fault) {
    for (size_t i = 0; i < gradients->registry->trainable_count; i++)
        gradients_finish_part(gradients, gradients->registry->trainable[i], is_void);
    if (!gradients->rounds && !gradients->use.is_dropped)
        accumulator_end_batch(&gradients->accumulator, number);
    return gradients_send(gradients, fault);
}

int gradients_await_machine(struct gradients *gradients, struct fault *fault) {
    gradients_engage(gradients);
    return gradients->rounds ? rounds_await_machine(gradients->rounds, fault) : 0;
}

static int end_rounds(struct gradients *gradients, struct fault *fault) {
    return gradients->rounds ? rounds_end(gradients->rounds, fault) : 0;
}

static void fill_programs_buffers(const struct gradients *gradients) {
    struct device *device = gradients->reducer.device;
    for (size_t i = 0; i < gradients->registry->trainable_count; i++) {
        const accel_tensor *parameter = gradients->registry->trainable[i];
        if (parameter->gradient.programs_own && !parameter->is_others)
            device->ops->narrow(device, parameter->gradient.apart,
                                gradients_mean(gradients, parameter), parameter->gradient.type,
                                parameter->elements);
    }
}

int gradients_reduce(struct gradients *gradients, float divisor, double clip_norm, double *norm,
                     struct fault *fault) {
    int result = end_rounds(gradients, fault);
    if (result == 0)
        result = reducer_finish(&gradients->reducer, gradients->micro_batches, divisor, clip_norm,
                                norm, fault);
    if (result == 0)
        fill_programs_buffers(gradients);
    return result;
}

int gradients_discard(struct gradients *gradients, struct fault *fault) {
    struct reducer *reducer = &gradients->reducer;
    int result = end_rounds(gradients, fault);
    if (result < 0)
        return result;
    reducer->device->ops->zero(reducer->device, reducer->mean,
                               gradients->plan.mean_floats * sizeof(float));
    memset(gradients->given, 0, gradients->registry->trainable_count);
    fill_programs_buffers(gradients);
    return 0;
}

/* The exchange runs to its end, so that no message is left in MPI and no kernel on the GPU. */
int gradients_give_up(struct gradients *gradients, struct fault *fault) {
    gradients_engage(gradients);
    return end_rounds(gradients, fault);
}
