#include "runtime/math/dealing.h"

#include "config/base/basics.h"

int topology_machine_of(const struct topology *topology, int rank) {
    int low = 0, high = topology->machines;
    while (high - low > 1) {
        int middle = (low + high) / 2;
        *(topology->firsts[middle] <= rank ? &low : &high) = middle;
    }
    return low;
}

struct range dealt_to_machine(const struct topology *topology, uint64_t micro_batches,
                              int machine) {
    int workers = topology_workers(topology);
    return (struct range){share_of(micro_batches, topology->firsts[machine], workers).first,
                          share_of(micro_batches, topology->firsts[machine + 1] - 1, workers).end};
}

struct share dealt_to_rank(const struct topology *topology, enum dealing dealing,
                           uint64_t micro_batches, int rank) {
    struct range own = share_of(micro_batches, rank, topology_workers(topology));
    if (dealing == DEALT_IN_RANGES)
        return (struct share){own.first, 1, range_size(own)};
    int machine = topology_machine_of(topology, rank);
    return (struct share){dealt_to_machine(topology, micro_batches, machine).first +
                              (uint64_t)(rank - topology->firsts[machine]),
                          (uint64_t)topology_workers_on(topology, machine), range_size(own)};
}

double idle_fraction(uint64_t micro_batches, int workers) {
    return 1 - (double)micro_batches / (double)round_up(micro_batches, (uint64_t)workers);
}
