/* A leaf of the tree is one micro-batch's gradient. It has a part for each trainable parameter, and
 * the parts need not lie together, nor all exist at once. */
#pragma once

#include "runtime/state/registry.h"

struct leaf_part {
    const void *values; /* NULL for a parameter that has no gradient, which counts as zero */
    accel_type type;
    float factor; /* on the values, once they are f32 */
    bool is_final;
};

static inline void leaf_part_copy(struct device *device, float *out, const struct leaf_part *part,
                                  uint64_t first, uint64_t count) {
    device->ops->widen(device, out, (const char *)part->values + first * type_size(part->type),
                       part->type, count, false);
    if (part->factor != 1)
        device->ops->scale(device, out, part->factor, count);
}
