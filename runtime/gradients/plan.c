#include "runtime/gradients/plan.h"

#include "runtime/math/blocks.h"

#define MIB_OF_FLOATS (UINT64_C(1) << 18)

static uint64_t clamp(uint64_t value, uint64_t least, uint64_t most) {
    return min_u64(max_u64(value, least), most);
}

/* It must be the same on all machines. */
static uint64_t choose_bucket(const struct plan_request *request) {
    const struct topology *topology = request->topology;
    uint64_t most_workers = 1, floats = request->bucket_floats;
    for (int machine = 0; machine < topology->machines; machine++)
        most_workers = max_u64(most_workers, (uint64_t)topology_workers_on(topology, machine));
    if (floats > 0)
        return round_up(floats, BLOCK_FLOATS);
    /* NCCL needs large messages, and a bucket is cut into one for each rank. In rounds each bucket
     * wakes threads. In ranges a slice should still be in a cache when the others fetch it. */
    if (request->on_gpu)
        floats = clamp((uint64_t)topology_workers(topology) * MIB_OF_FLOATS / 2, 32 * MIB_OF_FLOATS,
                       128 * MIB_OF_FLOATS);
    else if (request->dealing == DEALT_IN_ROUNDS)
        floats = clamp(most_workers * MIB_OF_FLOATS, 4 * MIB_OF_FLOATS, 16 * MIB_OF_FLOATS);
    else
        floats = most_workers * MIB_OF_FLOATS;
    /* With equal slices, the most levels fit in the mean. */
    return round_up(floats, most_workers * BLOCK_FLOATS);
}

struct range plan_bucket(const struct exchange_plan *plan, uint64_t number) {
    uint64_t first = (plan->buckets - 1 - number) * plan->bucket_floats;
    return (struct range){first, min_u64(first + plan->bucket_floats, plan->of.floats)};
}

uint64_t plan_rounds(const struct exchange_plan *plan, uint64_t micro_batches) {
    uint64_t count = range_size(dealt_to_machine(plan->of.topology, micro_batches, plan->machine));
    return plan_has_rounds(plan) ? divide_up(count, (uint64_t)plan->workers_here) : 1;
}

static struct range range_of(const struct exchange_plan *plan, uint64_t micro_batches, int worker) {
    const struct topology *topology = plan->of.topology;
    return share_of(micro_batches, topology->firsts[plan->machine] + worker,
                    topology_workers(topology));
}

void plan_within(const struct exchange_plan *plan, uint64_t micro_batches, uint64_t round,
                 struct sum_plan *sums) {
    struct range leaves = dealt_to_machine(plan->of.topology, micro_batches, plan->machine);
    sum_plan_begin(sums, round > 0);
    for (int worker = 0; worker < plan->workers_here; worker++) {
        struct range own = range_of(plan, micro_batches, worker);
        uint64_t leaf = leaves.first + round * (uint64_t)plan->workers_here + (uint64_t)worker;
        if (plan_has_rounds(plan))
            own = (struct range){leaf, min_u64(leaf + 1, leaves.end)};
        else if (!plan->of.exact && own.first < own.end) /* Its one sum counts as a leaf. */
            own = (struct range){(uint64_t)worker, (uint64_t)worker + 1};
        sum_plan_push_range(sums, own, worker);
    }
    sum_plan_end(sums,
                 plan->of.topology->machines == 1 && round + 1 == plan_rounds(plan, micro_batches));
}

void plan_across(const struct exchange_plan *plan, uint64_t micro_batches, struct sum_plan *sums) {
    sum_plan_begin(sums, false);
    for (int machine = 0; machine < plan->of.topology->machines; machine++)
        sum_plan_push_range(sums, dealt_to_machine(plan->of.topology, micro_batches, machine),
                            machine);
    sum_plan_end(sums, true);
}

static unsigned slots_for(const struct exchange_plan *plan, uint64_t micro_batches, int worker) {
    struct range own = range_of(plan, micro_batches, worker);
    if (plan_has_rounds(plan))
        return RING_SLOTS;
    if (!plan->of.exact)
        return plan->of.overwrites && range_size(own) > 1 ? 2 : 1;
    return (unsigned)max_u64(tree_peak_depth(own), 1); /* The mean passes through slot 0. */
}

static void make_room_for(struct stage_plan *stage, const struct sum_plan *sums, int own,
                          bool receives) {
    size_t received = 0;
    for (size_t i = 0; receives && i < sums->term_count; i++)
        received += sums->terms[i].holder != own;
    stage->received = max_u64(stage->received, received);
    stage->temporaries = (unsigned)max_u64(stage->temporaries, sums->temporaries);
}

static void allow_for_window(struct exchange_plan *plan, uint64_t micro_batches,
                             struct sum_plan *sums) {
    plan->own_slots =
        (unsigned)max_u64(plan->own_slots, slots_for(plan, micro_batches, plan->worker));
    for (int worker = 0; worker < plan->workers_here; worker++)
        plan->most_slots =
            (unsigned)max_u64(plan->most_slots, slots_for(plan, micro_batches, worker));
    if (!plan->of.exact && !plan->reads_in_place)
        return;
    for (uint64_t round = 0; round < plan_rounds(plan, micro_batches); round++) {
        plan_within(plan, micro_batches, round, sums);
        make_room_for(&plan->within, sums, plan->worker, !plan->reads_in_place);
        plan->levels = (unsigned)max_u64(max_u64(plan->levels, sums->stack.depth), 1);
    }
    if (plan->of.topology->machines > 1) {
        plan_across(plan, micro_batches, sums);
        make_room_for(&plan->across, sums, plan->machine, true);
        plan->levels = (unsigned)max_u64(plan->levels, 1);
    }
}

static uint64_t spare_floats_in(const struct exchange_plan *plan, uint64_t number) {
    struct range bucket = plan_bucket(plan, number);
    struct range slice = slice_of(bucket, plan->worker, plan->workers_here);
    return (plan->levels - min_u64(plan->levels, levels_in_mean(bucket, slice))) *
           range_size(slice);
}

static void size_buffers(struct exchange_plan *plan) {
    const struct plan_request *request = &plan->of;
    struct range bucket = {0, min_u64(plan->bucket_floats, request->floats)};
    plan->slot_floats = plan_has_rounds(plan) ? bucket.end : request->floats;
    /* NCCL's order of additions depends on the size, and fast runs must keep their bits. */
    if (request->on_gpu && !request->exact)
        plan->slot_floats = round_up(max_u64(request->floats, 1),
                                     (uint64_t)topology_workers(request->topology) * BLOCK_FLOATS);
    plan->slot_stride = round_up(plan->slot_floats, BLOCK_FLOATS) + STAGGER_FLOATS;
    struct range slice = slice_of(bucket, 0, plan->workers_here);
    plan->within.part = range_size(slice);
    plan->across.part = range_size(piece_of(slice, 0, request->topology->machines));
    /* On the host the temporaries then stay in the nearest cache. A GPU wants few,
     * large kernels. */
    plan->within.tile = request->on_gpu ? plan->within.part : BLOCK_FLOATS;
    plan->across.tile = request->on_gpu ? plan->across.part : BLOCK_FLOATS;
    plan->slice_floats = range_size(slice_of(bucket, plan->worker, plan->workers_here));
    plan->mean_floats = request->floats;
    if (plan_has_partial_mean(plan))
        plan->mean_floats =
            max_u64(request->owned_floats, (plan->levels - 1) * plan->buckets * plan->slice_floats);
    else if (plan_has_rounds(plan))
        plan->spare_floats = spare_floats_in(plan, plan->buckets - 1);
    /* The chunks of all shards together are about one bucket. */
    if (request->copies > 0)
        plan->chunk_bytes =
            sizeof(float) *
            round_up(divide_up(bucket.end, (uint64_t)topology_workers(request->topology)),
                     BLOCK_FLOATS);
}

bool plan_exchange(struct exchange_plan *plan, const struct plan_request *request) {
    const struct topology *topology = request->topology;
    int machine = topology_machine_of(topology, request->rank);
    *plan = (struct exchange_plan){
        .of = *request,
        .machine = machine,
        .worker = request->rank - topology->firsts[machine],
        .workers_here = topology_workers_on(topology, machine),
        .bucket_floats = choose_bucket(request),
        .most_terms = min_u64(request->window, (uint64_t)topology_workers(topology) * MOST_LEVELS),
        .reads_in_place = !request->on_gpu && (request->exact || topology->machines == 1)};
    plan->buckets = divide_up(request->floats, plan->bucket_floats);
    struct sum_plan sums;
    bool has_room = sum_plan_init(&sums, plan->most_terms);
    for (uint64_t size = request->any_window ? 1 : request->window;
         has_room && size <= request->window; size++)
        allow_for_window(plan, size, &sums);
    if (has_room)
        allow_for_window(plan, request->last_window, &sums);
    sum_plan_free(&sums);
    size_buffers(plan);
    return has_room;
}

static uint64_t stage_floats(const struct stage_plan *stage) {
    return stage->received * stage->part + stage->temporaries * stage->tile;
}

struct footprint plan_footprint(const struct exchange_plan *plan) {
    const struct plan_request *request = &plan->of;
    bool has_rounds = plan_has_rounds(plan);
    struct footprint floats = {.slots = plan->own_slots * plan->slot_stride,
                               .mean = has_rounds || request->lends_mean ? plan->mean_floats : 0,
                               .leaf = has_rounds && request->needs_leaf ? request->floats : 0,
                               .within = stage_floats(&plan->within),
                               .across = stage_floats(&plan->across),
                               .squares = divide_up(request->floats, BLOCK_FLOATS) *
                                          (sizeof(double) / sizeof(float))};
    /* On the host a machine's workers share two sets of chunks, which they use in turn. */
    uint64_t chunks =
        plan->chunk_bytes / sizeof(float) * (uint64_t)topology_workers(request->topology);
    floats.sharing = request->on_gpu ? chunks : divide_up(2 * chunks, (uint64_t)plan->workers_here);
    if (plan_has_partial_mean(plan))
        floats.levels = plan->buckets * plan->slice_floats;
    else if (has_rounds)
        floats.levels = (plan->buckets - 1) * plan->spare_floats + spare_floats_in(plan, 0);
    else if (!plan->reads_in_place || request->topology->machines > 1)
        floats.levels = plan->levels * plan->within.part;
    return floats;
}

uint64_t plan_bytes(const struct exchange_plan *plan) {
    struct footprint floats = plan_footprint(plan);
    return sizeof(float) * (floats.slots + floats.mean + floats.leaf + floats.levels +
                            floats.within + floats.across + floats.squares + floats.sharing);
}

static double count_nodes(struct range leaves) {
    unsigned nodes = 0;
    for (; leaves.first < leaves.end; nodes++)
        tree_take_node(&leaves);
    return nodes;
}

/* In each stage a member sends the others their parts of its terms, and then its part of
 * the sum. */
static double sent_in_stage(double terms, double bytes, int members) {
    return (terms + 1) * bytes * (members - 1) / members;
}

struct traffic plan_traffic(const struct exchange_plan *plan) {
    const struct plan_request *request = &plan->of;
    struct range own = range_of(plan, request->window, plan->worker);
    double bytes = (double)request->floats * sizeof(float);
    struct traffic traffic = {
        sent_in_stage(plan_has_rounds(plan) ? (double)range_size(own) : count_nodes(own), bytes,
                      plan->workers_here),
        sent_in_stage(
            count_nodes(dealt_to_machine(request->topology, request->window, plan->machine)),
            bytes / plan->workers_here, request->topology->machines)};
    /* The new values are taken to be f32. They go to each machine that has no owner. */
    if (request->copies > 0)
        traffic.within += sent_in_stage(0, bytes, plan->workers_here);
    if (request->copies > 0 && request->topology->machines > request->copies)
        traffic.across += bytes / topology_workers(request->topology) *
                          (request->topology->machines - request->copies);
    return traffic;
}
