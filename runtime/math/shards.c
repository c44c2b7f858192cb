#include "runtime/math/shards.h"

#include <stdlib.h>

struct item {
    uint64_t size;
    size_t index;
};

static int largest_first(const void *left, const void *right) {
    const struct item *a = left, *b = right;
    if (a->size != b->size)
        return a->size < b->size ? 1 : -1;
    return a->index < b->index ? -1 : 1;
}

bool shards_divide(const uint64_t *sizes, size_t count, int shards, int *shard_of) {
    struct item *items = calloc(count + 1, sizeof *items);
    uint64_t *loads = calloc((size_t)shards, sizeof *loads);
    bool has_room = items && loads;
    for (size_t i = 0; has_room && i < count; i++)
        items[i] = (struct item){sizes[i], i};
    if (has_room)
        qsort(items, count, sizeof *items, largest_first);
    for (size_t i = 0; has_room && i < count; i++) {
        int lightest = 0;
        for (int shard = 1; shard < shards; shard++)
            lightest = loads[shard] < loads[lightest] ? shard : lightest;
        loads[lightest] += items[i].size;
        shard_of[items[i].index] = lightest;
    }
    free(items);
    free(loads);
    return has_room;
}

static bool is_among(const int *owners, int count, struct range ranks) {
    for (int i = 0; i < count; i++)
        if ((uint64_t)owners[i] >= ranks.first && (uint64_t)owners[i] < ranks.end)
            return true;
    return false;
}

static struct range ranks_on(const struct topology *topology, int machine) {
    return (struct range){(uint64_t)topology->firsts[machine],
                          (uint64_t)topology->firsts[machine + 1]};
}

/* Owners that lie evenly around the ring of ranks give every worker the same load, and on equal
 * machines they are apart already. */
void shard_owners(const struct topology *topology, int copies, int shard, int *owners) {
    int workers = topology_workers(topology);
    for (int copy = 0; copy < copies; copy++) {
        int rank = (shard + copy * (workers / copies)) % workers;
        int machine = topology_machine_of(topology, rank);
        while (copy < topology->machines && is_among(owners, copy, ranks_on(topology, machine))) {
            machine = (machine + 1) % topology->machines;
            rank = topology->firsts[machine] + shard % topology_workers_on(topology, machine);
        }
        while (is_among(owners, copy, (struct range){(uint64_t)rank, (uint64_t)rank + 1}))
            rank = (rank + 1) % workers;
        owners[copy] = rank;
    }
}

bool shard_is_owned_by(const struct topology *topology, int copies, int shard, int rank) {
    int owners[MOST_SHARD_COPIES];
    shard_owners(topology, copies, shard, owners);
    return is_among(owners, copies, (struct range){(uint64_t)rank, (uint64_t)rank + 1});
}
