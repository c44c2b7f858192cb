#include "runtime/recovery/save_plan.h"

#include <stdlib.h>

#include "runtime/recovery/capture.h"

#define MIB (UINT64_C(1) << 20)
#define LARGEST_PART_BYTES (4096 * MIB)
/* Below this, one file and one writer are worth more than the time or the room to be saved. */
#define LEAST_BYTES_TO_SPLIT (8 * MIB)
/* With so many, no machine gets much more than its share. */
enum { PARTS_PER_MACHINE = 4, FROZEN_PARTS = 16 };

struct cutting {
    struct save_plan *plan;
    const struct registry *registry;
    bool sets_constants_apart;
};

static bool is_planned(const accel_tensor *tensor) {
    return !tensor->per_worker && !tensor->is_sharded;
}

static void add_tensor(struct save_plan *plan, size_t index, const accel_tensor *tensor) {
    struct planned_part *part = &plan->parts[plan->count - 1];
    part->bytes += tensor->bytes;
    part->needs_rank_0 |= !tensor_is_alike_everywhere(tensor);
    plan->part_of[index] = (int)plan->count - 1;
}

/* Those that need rank 0 come first, so that they share one part, and opaque state is always in the
 * part without a number. */
static void cut(const struct cutting *cutting, enum part_kind kind, bool is_frozen,
                uint64_t limit) {
    struct save_plan *plan = cutting->plan;
    size_t first = plan->count;
    for (int pass = 0; pass < 2; pass++) {
        for (size_t i = 0; i < cutting->registry->count; i++) {
            const accel_tensor *tensor = cutting->registry->tensors[i];
            if (!is_planned(tensor) || kind_of(tensor) != kind ||
                is_frozen != (cutting->sets_constants_apart && tensor->is_constant) ||
                tensor_is_alike_everywhere(tensor) != (pass == 1))
                continue;
            uint64_t bytes = plan->count > first ? plan->parts[plan->count - 1].bytes : 0;
            if (plan->count == first || (pass == 1 && bytes > 0 && bytes + tensor->bytes > limit))
                plan->parts[plan->count++] =
                    (struct planned_part){.kind = kind, .is_frozen = is_frozen};
            add_tensor(plan, i, tensor);
        }
    }
}

static void name_parts(struct save_plan *plan) {
    for (size_t i = 0; i < plan->count; i++) {
        size_t number = i < plan->model_parts ? i + 1 : i + 1 - plan->model_parts;
        plan->parts[i].name =
            part_name(plan->parts[i].kind, (unsigned)number, (unsigned)plan->model_parts);
    }
}

/* One worker writes for its machine, unless all of them write their shards in any case. */
static int idlest_writer(const uint64_t *loads, const struct topology *topology, int machines,
                         bool all_write) {
    int idlest = 0;
    uint64_t least = UINT64_MAX;
    for (int machine = 0; machine < machines; machine++) {
        int first = topology->firsts[machine], best = first;
        uint64_t load = 0;
        for (int rank = first; rank < topology->firsts[machine + 1]; rank++) {
            load += loads[rank];
            best = all_write && loads[rank] < loads[best] ? rank : best;
        }
        idlest = load < least ? best : idlest;
        least = min_u64(least, load);
    }
    return idlest;
}

static struct planned_part *largest_unassigned(struct save_plan *plan) {
    struct planned_part *largest = NULL;
    for (struct planned_part *part = plan->parts; part < plan->parts + plan->count; part++)
        if (part->writer < 0 && (!largest || part->bytes > largest->bytes))
            largest = part;
    return largest;
}

static bool assign_writers(struct save_plan *plan, const struct topology *topology, int machines,
                           bool all_write) {
    uint64_t *loads = calloc((size_t)topology_workers(topology), sizeof *loads);
    if (!loads)
        return false;
    for (struct planned_part *part = plan->parts; part < plan->parts + plan->count; part++) {
        part->writer = part->needs_rank_0 ? 0 : -1;
        loads[0] += part->needs_rank_0 ? part->bytes : 0;
    }
    for (struct planned_part *part; (part = largest_unassigned(plan));) {
        part->writer = idlest_writer(loads, topology, machines, all_write);
        loads[part->writer] += part->bytes;
    }
    free(loads);
    return true;
}

bool save_plan_make(struct save_plan *plan, const struct registry *registry,
                    const struct topology *topology, int machines) {
    *plan = (struct save_plan){.parts = calloc(registry->count + 1, sizeof *plan->parts),
                               .part_of = calloc(registry->count + 1, sizeof *plan->part_of)};
    if (!plan->parts || !plan->part_of)
        return false;
    uint64_t bytes = 0, constant = 0;
    for (size_t i = 0; i < registry->count; i++) {
        const accel_tensor *tensor = registry->tensors[i];
        plan->part_of[i] = -1;
        bytes += is_planned(tensor) ? tensor->bytes : 0;
        constant += tensor->is_constant ? tensor->bytes : 0;
    }
    machines = bytes < LEAST_BYTES_TO_SPLIT ? 0 : machines;
    uint64_t limit =
        machines > 1 ? min_u64(bytes / PARTS_PER_MACHINE / (uint64_t)machines, LARGEST_PART_BYTES)
                     : LARGEST_PART_BYTES;
    struct cutting cutting = {plan, registry, constant >= LEAST_BYTES_TO_SPLIT};
    /* Frozen parts do not depend on the machines, so that they outlast a resize. */
    cut(&cutting, PART_MODEL, true,
        min_u64(max_u64(constant / FROZEN_PARTS, LEAST_BYTES_TO_SPLIT), LARGEST_PART_BYTES));
    cut(&cutting, PART_MODEL, false, limit);
    plan->model_parts = plan->count;
    cut(&cutting, PART_STATE, false, limit);
    name_parts(plan);
    return machines == 0 || assign_writers(plan, topology, machines, registry_is_sharded(registry));
}

void save_plan_free(struct save_plan *plan) {
    free(plan->parts);
    free(plan->part_of);
    *plan = (struct save_plan){0};
}

void save_plan_index(const struct save_plan *plan, const struct registry *registry,
                     struct buffer *text) {
    json_t *files = json_object();
    uint64_t bytes = 0;
    for (size_t i = 0; i < registry->count; i++) {
        const accel_tensor *tensor = registry->tensors[i];
        if (kind_of(tensor) != PART_MODEL)
            continue;
        bytes += tensor->bytes;
        text->failed |=
            json_object_set_new(files, tensor->name,
                                json_string(plan->parts[plan->part_of[i]].name.text)) < 0;
    }
    json_t *index =
        json_pack("{s{sI} so}", "metadata", "total_size", (json_int_t)bytes, "weight_map", files);
    char *dumped = json_dumps(index, JSON_INDENT(2));
    buffer_printf(text, "%s\n", dumped ? dumped : "");
    text->failed |= !dumped;
    free(dumped);
    json_decref(index);
}
