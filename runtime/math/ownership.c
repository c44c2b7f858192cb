#include "runtime/math/ownership.h"

#include "config/base/basics.h"
#include "runtime/math/blocks.h"

static struct range part_of(struct range whole, uint64_t unit, int index, int parts) {
    struct range units = share_of(divide_up(range_size(whole), unit), index, parts);
    return (struct range){min_u64(whole.first + units.first * unit, whole.end),
                          min_u64(whole.first + units.end * unit, whole.end)};
}

struct range slice_of(struct range bucket, int worker, int workers) {
    return part_of(bucket, BLOCK_FLOATS, worker, workers);
}

struct range segment_at(const struct topology *topology, struct range bucket, uint64_t position,
                        int *owners) {
    struct range segment = {position, bucket.end};
    for (int machine = 0; machine < topology->machines; machine++) {
        int workers = topology_workers_on(topology, machine), owner = 0;
        while (slice_of(bucket, owner, workers).end <= position)
            owner++;
        owners[machine] = topology->firsts[machine] + owner;
        segment.end = min_u64(segment.end, slice_of(bucket, owner, workers).end);
    }
    return segment;
}

struct range piece_of(struct range segment, int machine, int machines) {
    return part_of(segment, LANES, machine, machines);
}

static uint64_t levels_from_slice_on(struct range bucket, struct range slice) {
    return (bucket.end - slice.first) / range_size(slice);
}

unsigned levels_in_mean(struct range bucket, struct range slice) {
    if (range_size(slice) == 0)
        return 0;
    return (unsigned)(levels_from_slice_on(bucket, slice) +
                      (slice.first - bucket.first) / range_size(slice));
}

uint64_t level_in_mean(struct range bucket, struct range slice, unsigned level) {
    uint64_t above = levels_from_slice_on(bucket, slice);
    return level < above ? slice.first + level * range_size(slice)
                         : bucket.first + (level - above) * range_size(slice);
}
