#include "runtime/gradients/packer.h"

void packer_begin_batch(struct packer *packer) {
    packer->bucket = 0;
    packer->room = NULL;
    packer->packed_from = packer->registry->gradient_floats;
    packer->unsent = packer->registry->trainable_count;
}

/* Packs what lies in the open bucket of the next part. The room has held other buckets, so the gap
 * after the parameter is zeroed too. */
static void pack(struct packer *packer, const struct leaf_part *part, struct range bucket) {
    struct device *device = packer->reducer->device;
    const accel_tensor *parameter = packer->registry->trainable[packer->unsent - 1];
    uint64_t offset = parameter->gradient.offset, end = packer->packed_from;
    uint64_t first = max_u64(offset, bucket.first);
    uint64_t filled = part->values ? min_u64(offset + parameter->elements, end) : first;
    if (filled > first)
        leaf_part_copy(device, packer->room + (first - bucket.first), part, first - offset,
                       filled - first);
    device->ops->zero(device, packer->room + (filled - bucket.first),
                      (end - filled) * sizeof(float));
    packer->unsent -= first == offset;
    packer->packed_from = first;
}

int packer_send(struct packer *packer, const struct leaf_part *parts, struct fault *fault) {
    while (packer->packed_from > 0 && parts[packer->unsent - 1].is_final) {
        struct range bucket = plan_bucket(packer->reducer->plan, packer->bucket);
        int result = packer->room ? 0 : rounds_claim(packer->rounds, &packer->room, fault);
        if (result < 0)
            return result;
        pack(packer, &parts[packer->unsent - 1], bucket);
        if (packer->packed_from == bucket.first) {
            rounds_offer(packer->rounds);
            packer->room = NULL;
            packer->bucket++;
        }
    }
    return 0;
}
