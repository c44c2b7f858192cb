/* Shards are even, and their owners are apart. */
#include <criterion/criterion.h>

#include "config/base/basics.h"
#include "examples/common/random.h"
#include "runtime/math/shards.h"

enum { MOST_MACHINES = 5, MOST_WORKERS = 4 * MOST_MACHINES };

Test(shards, none_is_larger_than_another_by_more_than_the_largest_tensor) {
    for (uint64_t seed = 0; seed < 200; seed++) {
        uint64_t random = seed, sizes[60], loads[MOST_WORKERS] = {0}, largest = 0;
        int shard_of[COUNT_OF(sizes)], shards = 1 + (int)(random_next(&random) % MOST_WORKERS);
        size_t count = random_next(&random) % COUNT_OF(sizes);
        for (size_t i = 0; i < count; i++) {
            sizes[i] = random_next(&random) % 1000 << random_next(&random) % 12;
            largest = max_u64(largest, sizes[i]);
        }
        cr_assert(shards_divide(sizes, count, shards, shard_of));
        for (size_t i = 0; i < count; i++)
            loads[shard_of[i]] += sizes[i];
        for (int shard = 0; shard < shards; shard++)
            cr_assert_leq(loads[shard], loads[(shard + 1) % shards] + largest);
    }
}

Test(shards, the_largest_tensor_gets_a_shard_to_itself_if_it_is_large_enough) {
    int shard_of[5];
    cr_assert(shards_divide((uint64_t[]){2, 3, 10, 4, 1}, 5, 2, shard_of));
    cr_assert_arr_eq(shard_of, ((int[]){1, 1, 0, 1, 1}), sizeof shard_of);
}

static void check_owners(const struct topology *topology, int copies, bool is_even) {
    int loads[MOST_WORKERS] = {0}, workers = topology_workers(topology);
    for (int shard = 0; shard < workers; shard++) {
        int owners[MOST_SHARD_COPIES];
        unsigned ranks = 0, machines = 0;
        shard_owners(topology, copies, shard, owners);
        cr_assert_eq(owners[0], shard);
        for (int copy = 0; copy < copies; copy++) {
            ranks |= 1U << owners[copy];
            machines |= 1U << topology_machine_of(topology, owners[copy]);
            loads[owners[copy]]++;
        }
        cr_assert_eq(__builtin_popcount(ranks), copies);
        cr_assert_eq(__builtin_popcount(machines),
                     copies < topology->machines ? copies : topology->machines);
    }
    for (int rank = 0; is_even && copies <= 2 && rank < workers; rank++)
        cr_assert_eq(loads[rank], copies);
}

Test(shards, owners_differ_and_are_on_as_many_machines_as_can_be) {
    for (uint64_t seed = 0; seed < 400; seed++) {
        uint64_t random = seed;
        int firsts[MOST_MACHINES + 1] = {0}, each = 1 + (int)(random_next(&random) % 4);
        struct topology topology = {1 + (int)(random_next(&random) % MOST_MACHINES), firsts};
        for (int machine = 0; machine < topology.machines; machine++)
            firsts[machine + 1] =
                firsts[machine] + (seed % 2 ? each : 1 + (int)(random_next(&random) % 4));
        for (int copies = 1; copies <= MOST_SHARD_COPIES && copies <= firsts[topology.machines];
             copies++)
            check_owners(&topology, copies, seed % 2);
    }
}
