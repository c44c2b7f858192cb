#include "runtime/gradients/packer.h"

void packer_begin_batch(struct packer *packer) {
    packer->next_bucket = 0;
    packer->unfinished = packer->unsent = packer->registry->trainable_count;
}

/* The room has held other buckets, so the gaps between parameters are zeroed too. */
static void pack(struct packer *packer, const struct leaf_part *parts, struct range bucket,
                 float *room) {
    struct device *device = packer->reducer->device;
    for (uint64_t end = bucket.end; end > bucket.first;) {
        const accel_tensor *parameter = packer->registry->trainable[packer->unsent - 1];
        const struct leaf_part *part = &parts[packer->unsent - 1];
        uint64_t offset = parameter->gradient.offset, first = max_u64(offset, bucket.first);
        uint64_t filled = part->values ? min_u64(offset + parameter->elements, end) : first;
        if (filled > first)
            leaf_part_copy(device, room + (first - bucket.first), part, first - offset,
                           filled - first);
        device->ops->zero(device, room + (filled - bucket.first), (end - filled) * sizeof *room);
        packer->unsent -= offset >= bucket.first;
        end = first;
    }
}

int packer_send(struct packer *packer, const struct leaf_part *parts, struct fault *fault) {
    const struct registry *registry = packer->registry;
    const struct exchange_plan *plan = packer->reducer->plan;
    while (packer->unfinished > 0 && parts[packer->unfinished - 1].is_final)
        packer->unfinished--;
    if (packer->unfinished == registry->trainable_count)
        return 0;
    for (; packer->next_bucket < plan->buckets; packer->next_bucket++) {
        struct range bucket = plan_bucket(plan, packer->next_bucket);
        if (bucket.first < registry->trainable[packer->unfinished]->gradient.offset)
            break;
        float *room = NULL;
        int result = rounds_claim(packer->rounds, &room, fault);
        if (result < 0)
            return result;
        pack(packer, parts, bucket, room);
        rounds_offer(packer->rounds);
    }
    return 0;
}
