#include "runtime/gradients/reducer.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/math/kernels.h"
#include "runtime/protocol/result.h"

static int allocate_shared(struct reducer *reducer, struct fault *fault) {
    const struct exchange_plan *plan = reducer->plan;
    struct machine *machine = &reducer->group->machine;
    reducer->barrier.link = machine->link;
    reducer->barrier.counts = machine_allocate(machine, sizeof(struct barrier_counts), fault);
    if (!reducer->barrier.counts || !plan->reads_in_place)
        return reducer->barrier.counts ? 0 : ACCEL_ERROR_MEMORY;
    uint64_t each = plan->most_slots * plan->slot_stride;
    float *all = reducer->shared_slots =
        machine_allocate(machine, (uint64_t)plan->workers_here * each * sizeof *all, fault);
    if (!all)
        return ACCEL_ERROR_MEMORY;
    reducer->slots = all + (uint64_t)plan->worker * each;
    reducer->squares =
        machine_allocate(machine, plan_footprint(plan).squares * sizeof(float), fault);
    return reducer->squares ? 0 : ACCEL_ERROR_MEMORY;
}

static float *take(float **next, uint64_t floats) {
    *next += floats;
    return *next - floats;
}

static int open_stages(struct reducer *reducer, float *within, float *across, struct fault *fault) {
    const struct exchange_plan *plan = reducer->plan;
    struct group *group = reducer->group;
    struct device *device = reducer->device;
    int result = group->within ? 0 : device->ops->open_stream(device, &reducer->own_stream, fault);
    reducer->within =
        (struct reduce_stage){.device = group->within ? group->within->device : reducer->own_stream,
                              .transport = group->within,
                              .plan = plan->within,
                              .members = plan->workers_here,
                              .own = plan->worker};
    reducer->across = (struct reduce_stage){.device = group->across ? group->across->device : NULL,
                                            .transport = group->across,
                                            .plan = plan->across,
                                            .members = group->topology.machines,
                                            .own = plan->machine};
    if (!stage_init(&reducer->within, plan->most_terms, within) ||
        !stage_init(&reducer->across, plan->most_terms, across))
        return fail_memory(fault);
    for (int worker = 0; worker < plan->workers_here; worker++)
        reducer->within.ranks[worker] = group->link->members.first_local + worker;
    return result;
}

int reducer_allocate(struct reducer *reducer, struct fault *fault) {
    const struct exchange_plan *plan = reducer->plan;
    int result = allocate_shared(reducer, fault);
    if (result < 0)
        return result;
    struct footprint own = plan_footprint(plan);
    if (plan->reads_in_place)
        own.slots = own.squares = 0;
    if (plan->of.lends_mean)
        own.mean = 0;
    uint64_t floats = own.slots + own.mean + own.levels + own.within + own.across + own.squares;
    float *next = reducer->memory =
        reducer->device->ops->allocate(reducer->device, floats * sizeof(float));
    if (plan->of.on_gpu)
        reducer->host_squares =
            calloc(divide_up(plan->of.floats, BLOCK_FLOATS) + 1, sizeof(double));
    if (!next || (plan->of.on_gpu && !reducer->host_squares))
        return fail_as(ACCEL_ERROR_MEMORY, fault, "the system refused them");
    if (!plan->reads_in_place)
        reducer->slots = take(&next, own.slots);
    if (!plan->of.lends_mean)
        reducer->mean = own.mean > 0 ? take(&next, own.mean) : reducer->slots;
    reducer->levels = take(&next, own.levels);
    float *within = take(&next, own.within), *across = take(&next, own.across);
    if (!plan->reads_in_place)
        reducer->squares = (double *)next;
    return open_stages(reducer, within, across, fault);
}

void reducer_free(struct reducer *reducer) {
    stage_free(&reducer->within);
    stage_free(&reducer->across);
    if (reducer->own_stream)
        reducer->own_stream->ops->close(reducer->own_stream);
    reducer->device->ops->release(reducer->device, reducer->memory);
    free(reducer->host_squares);
}

static struct range own_slice(const struct reducer *reducer, struct range bucket) {
    return slice_of(bucket, reducer->plan->worker, reducer->plan->workers_here);
}

static struct range from(uint64_t origin, struct range range) {
    return (struct range){range.first - origin, range.end - origin};
}

static int greet_members(struct reduce_stage *stage, float *scratch, struct fault *fault) {
    for (uint64_t member = 0; member < (uint64_t)stage->members; member++)
        stage->parts[member] = (struct range){member * LANES, (member + 1) * LANES};
    return stage_all_gather(stage, scratch, fault);
}

int reducer_connect(struct reducer *reducer, struct fault *fault) {
    const struct exchange_plan *plan = reducer->plan;
    struct device *device = reducer->device;
    if (!plan->of.on_gpu || !plan->of.exact || plan->buckets == 0)
        return device->ops->wait(device, fault);
    float *scratch = device->ops->allocate(device, (uint64_t)reducer->group->link->members.count *
                                                       TRANSPORT_UNIT_BYTES);
    int result = scratch ? device->ops->wait(device, fault) : fail_memory(fault);
    if (result == 0)
        result = greet_members(&reducer->within, scratch, fault);
    /* Only bucket 0 can be short, so it and one other have all the segments that there are. */
    for (uint64_t number = 0; reducer->across.transport && number < min_u64(plan->buckets, 2);
         number++) {
        struct range bucket = plan_bucket(plan, number), slice = own_slice(reducer, bucket);
        for (uint64_t at = slice.first; result == 0 && at < slice.end;) {
            at = segment_at(plan->of.topology, bucket, at, reducer->across.ranks).end;
            result = greet_members(&reducer->across, scratch, fault);
        }
    }
    if (result == 0)
        device->ops->release(device, scratch);
    return result;
}

/* In ranges one bucket is finished before the next is begun, so all use the same levels. */
static float *level(const struct reducer *reducer, struct range bucket, unsigned index) {
    const struct exchange_plan *plan = reducer->plan;
    struct range slice = own_slice(reducer, bucket);
    if (!plan_has_rounds(plan) || range_size(slice) == 0)
        return reducer->levels + index * range_size(slice);
    if (plan_has_partial_mean(plan)) {
        uint64_t place = bucket.first / plan->bucket_floats;
        return index == 0
                   ? reducer->levels + place * plan->slice_floats
                   : reducer->mean + ((index - 1) * plan->buckets + place) * plan->slice_floats;
    }
    unsigned in_mean = levels_in_mean(bucket, slice);
    if (index < in_mean)
        return reducer->mean + level_in_mean(bucket, slice, index);
    return reducer->levels + bucket.first / plan->bucket_floats * plan->spare_floats +
           (index - in_mean) * range_size(slice);
}

/* Where a bucket starts in a slot of one of the machine's workers. */
static float *in_slot(const struct reducer *reducer, int worker, uint64_t slot,
                      struct range bucket) {
    const struct exchange_plan *plan = reducer->plan;
    ptrdiff_t to_worker =
        (worker - plan->worker) * (ptrdiff_t)(plan->most_slots * plan->slot_stride);
    return reducer_slot(reducer, slot) + to_worker + (plan_has_rounds(plan) ? 0 : bucket.first);
}

static void cut_into_slices(struct reducer *reducer, struct range bucket) {
    struct reduce_stage *stage = &reducer->within;
    for (int worker = 0; worker < stage->members; worker++)
        stage->parts[worker] = from(bucket.first, slice_of(bucket, worker, stage->members));
}

static int fetch_terms(struct reducer *reducer, struct range bucket, uint64_t first_slot,
                       struct fault *fault) {
    struct reduce_stage *stage = &reducer->within;
    cut_into_slices(reducer, bucket);
    if (reducer->plan->reads_in_place) {
        for (size_t i = 0; i < stage->sums.term_count; i++) {
            struct sum_term term = stage->sums.terms[i];
            stage->operands[FIRST_TERM + i] =
                in_slot(reducer, term.holder, first_slot + term.slot, bucket) +
                stage->parts[stage->own].first;
        }
        return 0;
    }
    float *held[MOST_LEVELS] = {0};
    for (unsigned slot = 0; first_slot + slot < reducer->plan->own_slots; slot++)
        held[slot] = in_slot(reducer, stage->own, first_slot + slot, bucket);
    return stage_fetch(stage, held, fault);
}

void reducer_plan_round(struct reducer *reducer, uint64_t micro_batches, uint64_t round) {
    const struct exchange_plan *plan = reducer->plan;
    bool is_new = reducer->planned_for != micro_batches;
    if (is_new || plan_has_rounds(plan))
        plan_within(plan, micro_batches, round, &reducer->within.sums);
    if (is_new && reducer->across.transport)
        plan_across(plan, micro_batches, &reducer->across.sums);
    reducer->planned_for = micro_batches;
}

int reducer_scatter(struct reducer *reducer, uint64_t number, uint64_t slot, struct fault *fault) {
    struct reduce_stage *stage = &reducer->within;
    struct range bucket = plan_bucket(reducer->plan, number);
    int result = fetch_terms(reducer, bucket, slot, fault);
    if (result < 0)
        return result;
    for (unsigned index = 0; index < reducer->plan->levels; index++)
        stage->operands[FIRST_LEVEL + index] = level(reducer, bucket, index);
    stage_add(stage, NULL);
    return stage->device->ops->wait(stage->device, fault);
}

int reducer_cross(struct reducer *reducer, uint64_t number, struct fault *fault) {
    const struct exchange_plan *plan = reducer->plan;
    struct reduce_stage *stage = &reducer->across;
    struct range bucket = plan_bucket(plan, number), slice = own_slice(reducer, bucket);
    int result = 0;
    for (uint64_t at = slice.first; result == 0 && at < slice.end;) {
        struct range segment = segment_at(plan->of.topology, bucket, at, stage->ranks);
        for (int machine = 0; machine < stage->members; machine++)
            stage->parts[machine] = from(at, piece_of(segment, machine, stage->members));
        float *held[MOST_LEVELS] = {0}, *sum = level(reducer, bucket, 0) + (at - slice.first);
        for (unsigned index = 0; index < plan->levels; index++)
            held[index] = level(reducer, bucket, index) + (at - slice.first);
        result = stage_fetch(stage, held, fault);
        if (result < 0)
            break;
        stage->operands[FIRST_LEVEL] = sum + stage->parts[stage->own].first;
        stage_add(stage, NULL);
        result = stage_all_gather(stage, sum, fault);
        at = segment.end;
    }
    return result;
}

/* Leaves the whole bucket at `values`. */
static int gather_by_transport(struct reducer *reducer, struct range bucket, float *values,
                               struct fault *fault) {
    struct range slice = own_slice(reducer, bucket);
    cut_into_slices(reducer, bucket);
    device_copy(reducer->within.device, values + (slice.first - bucket.first),
                level(reducer, bucket, 0), range_size(slice));
    return stage_all_gather(&reducer->within, values, fault);
}

/* The last parameter that starts at or before `position` in the gradient. */
static size_t parameter_at(const struct registry *registry, uint64_t position) {
    size_t low = 0, high = registry->trainable_count;
    while (high - low > 1) {
        size_t middle = (low + high) / 2;
        *(registry->trainable[middle]->gradient.offset <= position ? &low : &high) = middle;
    }
    return low;
}

/* Copies into the mean as much as it is to hold of `values`, which are that part of the gradient.
 */
static void keep_in_mean(struct reducer *reducer, struct range part, const float *values) {
    const struct registry *registry = reducer->registry;
    struct device *device = reducer->within.device;
    if (!plan_has_partial_mean(reducer->plan)) {
        device_copy(device, reducer->mean + part.first, values, range_size(part));
        return;
    }
    for (size_t i = parameter_at(registry, part.first); i < registry->trainable_count; i++) {
        const accel_tensor *parameter = registry->trainable[i];
        const struct gradient *gradient = &parameter->gradient;
        uint64_t first = max_u64(part.first, gradient->offset),
                 end = min_u64(part.end, gradient->offset + parameter->elements);
        if (first >= part.end)
            break;
        if (first < end && !parameter->is_others)
            device_copy(device, reducer->mean + gradient->owned_offset + (first - gradient->offset),
                        values + (first - part.first), end - first);
    }
}

/* A bucket is whole blocks, so dividing each by itself gives the same norm. The ring is free. */
static int gather_owned(struct reducer *reducer, struct range bucket, float divisor,
                        struct fault *fault) {
    struct device *device = reducer->within.device;
    float *values = reducer_slot(reducer, 0);
    int result = gather_by_transport(reducer, bucket, values, fault);
    if (result < 0)
        return result;
    device->ops->divide(device, values, values, divisor, range_size(bucket),
                        reducer->squares + bucket.first / BLOCK_FLOATS);
    keep_in_mean(reducer, bucket, values);
    return device->ops->wait(device, fault);
}

/* On the host nothing would be gained, since the copying takes a processor in any case. Across
 * machines the stage would have to wait for the network, and later buckets with it. A partial mean
 * has no room until every bucket is summed. */
static bool gathers_early(const struct reducer *reducer) {
    const struct exchange_plan *plan = reducer->plan;
    return plan_has_rounds(plan) && plan->of.on_gpu && !reducer->across.transport &&
           !plan_has_partial_mean(plan);
}

int reducer_gather_early(struct reducer *reducer, uint64_t number, struct fault *fault) {
    struct range bucket = plan_bucket(reducer->plan, number);
    return gathers_early(reducer)
               ? gather_by_transport(reducer, bucket, reducer->mean + bucket.first, fault)
               : 0;
}

/* Each owner divides its slice into one of its own slots, and the others copy it from there:
 * reading a peer's cache lines is much cheaper than writing to them. If the terms have yet to be
 * added, that is done in the same pass. */
static int gather_in_place(struct reducer *reducer, uint64_t number, bool is_summed, float divisor,
                           struct fault *fault) {
    const struct exchange_plan *plan = reducer->plan;
    struct reduce_stage *stage = &reducer->within;
    struct range bucket = plan_bucket(plan, number), slice = own_slice(reducer, bucket);
    uint64_t slot = plan_has_rounds(plan) ? number % RING_SLOTS : 0;
    bool is_alone = stage->members == 1 && !plan_has_partial_mean(plan);
    float *out =
        (is_alone ? reducer->mean + bucket.first : in_slot(reducer, stage->own, slot, bucket)) +
        (slice.first - bucket.first);
    struct division division = {divisor, reducer->squares + slice.first / BLOCK_FLOATS};
    if (is_summed) {
        cut_into_slices(reducer, bucket);
        host_device.ops->divide(&host_device, out, level(reducer, bucket, 0), divisor,
                                range_size(slice), division.squares);
    } else {
        fetch_terms(reducer, bucket, 0, fault);
        stage->operands[FIRST_LEVEL] = out;
        stage_add(stage, &division);
    }
    int result = barrier_pass(&reducer->barrier, true, fault);
    for (int i = 0; result == 0 && !is_alone && i < stage->members; i++) {
        int owner = (stage->own + i) % stage->members;
        keep_in_mean(reducer, slice_of(bucket, owner, stage->members),
                     in_slot(reducer, owner, slot, bucket) + stage->parts[owner].first);
    }
    return result;
}

static int finish_bucket(struct reducer *reducer, uint64_t number, float divisor,
                         struct fault *fault) {
    const struct exchange_plan *plan = reducer->plan;
    bool is_summed = plan_has_rounds(plan);
    int result = 0;
    if (!is_summed && (reducer->across.transport || !plan->reads_in_place)) {
        result = reducer_scatter(reducer, number, 0, fault);
        if (result == 0 && reducer->across.transport)
            result = reducer_cross(reducer, number, fault);
        is_summed = true;
    }
    if (result < 0 || gathers_early(reducer))
        return result;
    struct range bucket = plan_bucket(plan, number);
    if (plan->reads_in_place)
        return gather_in_place(reducer, number, is_summed, divisor, fault);
    return plan_has_partial_mean(plan)
               ? gather_owned(reducer, bucket, divisor, fault)
               : gather_by_transport(reducer, bucket, reducer->mean + bucket.first, fault);
}

static int all_reduce(struct reducer *reducer, uint64_t micro_batches, struct fault *fault) {
    struct group *group = reducer->group;
    struct transport *transport = group->across ? group->across : group->within;
    struct device *device = reducer->device;
    uint64_t floats = reducer->plan->slot_floats;
    if ((uint64_t)group->link->members.index >= micro_batches) /* It had none. */
        device->ops->zero(device, reducer->slots, floats * sizeof(float));
    int result = device->ops->wait(device, fault);
    return result < 0 || !transport
               ? result
               : transport->ops->all_reduce(transport, reducer->slots, floats, fault);
}

/* Only each block's sum of squares comes to the host, since adding those in order is no work for a
 * GPU. */
static int find_norm(struct reducer *reducer, double *norm, struct fault *fault) {
    struct device *device = reducer->device;
    uint64_t blocks = divide_up(reducer->plan->of.floats, BLOCK_FLOATS);
    const double *squares = reducer->host_squares ? reducer->host_squares : reducer->squares;
    int result = reducer->host_squares
                     ? device->ops->read(device, reducer->host_squares, reducer->squares,
                                         blocks * sizeof *squares, fault)
                     : 0;
    double total = 0;
    for (uint64_t block = 0; block < blocks; block++)
        total += squares[block];
    *norm = sqrt(total);
    return result;
}

int reducer_finish(struct reducer *reducer, uint64_t micro_batches, float divisor, double clip_norm,
                   double *norm, struct fault *fault) {
    const struct exchange_plan *plan = reducer->plan;
    struct device *device = reducer->device;
    bool is_native = !plan->of.exact && !plan->reads_in_place;
    int result = is_native ? all_reduce(reducer, micro_batches, fault) : 0;
    if (!is_native && !plan_has_rounds(plan))
        reducer_plan_round(reducer, micro_batches, 0);
    for (uint64_t number = 0; !is_native && result == 0 && number < plan->buckets; number++) {
        result = finish_bucket(reducer, number, divisor, fault);
        link_progress(reducer->group->link);
    }
    if (result == 0 && !plan->reads_in_place && !plan_has_partial_mean(plan))
        device->ops->divide(device, reducer->mean, is_native ? reducer->slots : reducer->mean,
                            divisor, plan->of.floats, reducer->squares);
    if (result == 0)
        result = find_norm(reducer, norm, fault);
    /* Until everyone has copied our slices, they must not be clipped or given to the program. */
    if (result == 0 && plan->reads_in_place)
        result = barrier_pass(&reducer->barrier, true, fault);
    if (result == 0 && clip_factor(*norm, clip_norm) != 1)
        device->ops->scale(device, reducer->mean, clip_factor(*norm, clip_norm),
                           plan_has_partial_mean(plan) ? plan->of.owned_floats : plan->of.floats);
    return result;
}
