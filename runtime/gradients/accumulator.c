#include "runtime/gradients/accumulator.h"

void accumulator_begin_step(struct accumulator *accumulator) {
    accumulator->stack.depth = 0;
    accumulator->added = 0;
}

void accumulator_begin_batch(struct accumulator *accumulator) {
    const struct plan_request *request = &accumulator->reducer->plan->of;
    bool holds_sum = !request->exact && accumulator->added > 0;
    accumulator->in_place = holds_sum && !request->overwrites;
    accumulator->slot =
        reducer_slot(accumulator->reducer, request->exact ? accumulator->stack.depth
                                                          : holds_sum && !accumulator->in_place);
}

void accumulator_take(struct accumulator *accumulator, const accel_tensor *parameter,
                      const struct leaf_part *part) {
    struct device *device = accumulator->reducer->device;
    float *place = accumulator->slot + parameter->gradient.offset;
    if (!part->values && !accumulator->in_place)
        device->ops->zero(device, place, parameter->elements * sizeof *place);
    else if (part->values && accumulator->in_place && part->values != place)
        device->ops->widen(device, place, part->values, part->type, parameter->elements, true);
    else if (part->values && part->values != place)
        leaf_part_copy(device, place, part, 0, parameter->elements);
}

static void merge_down(struct accumulator *accumulator, unsigned top) {
    const struct reducer *reducer = accumulator->reducer;
    float *below = reducer_slot(reducer, top - 1);
    reducer->device->ops->add(reducer->device, below, below, reducer_slot(reducer, top),
                              reducer->plan->of.floats);
}

void accumulator_end_batch(struct accumulator *accumulator, uint64_t number) {
    if (accumulator->reducer->plan->of.exact) {
        unsigned top = accumulator->stack.depth;
        for (unsigned merges = tree_push(&accumulator->stack, (struct tree_node){number, 1});
             merges > 0; merges--)
            merge_down(accumulator, top--);
    } else if (accumulator->slot != reducer_slot(accumulator->reducer, 0)) {
        merge_down(accumulator, 1);
    }
    accumulator->added++;
}
