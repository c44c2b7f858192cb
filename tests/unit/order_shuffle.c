/* The shuffle and the seeds. The golden values are part of the checkpoint format: if they change,
 * so must FORMAT_VERSION. */
#include <criterion/criterion.h>
#include <stdlib.h>

#include "runtime/math/shuffle.h"
#include "tests/unit/seeded.h"

Test(shuffle, the_order_is_pinned) {
    static const struct {
        uint64_t seed, epoch, size, first[6];
    } golden[] = {
        {0, 0, 10, {3, 9, 7, 0, 5, 6}},
        {0, 1, 10, {2, 4, 7, 8, 3, 1}},
        {1, 0, 10, {6, 1, 9, 7, 5, 0}},
        {42, 3, 64, {24, 35, 31, 45, 46, 43}},
        {42, 3, 65, {26, 29, 53, 7, 43, 56}},
        {0, 0, 60000, {49396, 46238, 10085, 8442, 1833, 1366}},
        {INT64_MAX,
         7,
         1000000000000,
         {357426379111, 989692808517, 638243843205, 572625248717, 459844820381, 467393991920}},
    };
    for (size_t i = 0; i < COUNT_OF(golden); i++) {
        struct shuffle shuffle = shuffle_for_epoch(golden[i].seed, golden[i].epoch, golden[i].size);
        for (size_t at = 0; at < COUNT_OF(golden[i].first); at++)
            cr_expect_eq(shuffle_at(&shuffle, at), golden[i].first[at], "row %zu at %zu", i, at);
    }
}

Test(shuffle, batch_seeds_are_pinned) {
    cr_expect_eq(batch_seed(0, 0, 0), 0xce17814d13c799a3);
    cr_expect_eq(batch_seed(0, 1, 0), 0xbf0b34c6dfcea380);
    cr_expect_eq(batch_seed(0, 1, 1), 0x7be1cf5338a705ba);
    cr_expect_eq(batch_seed(0, 2, 0), 0x3f34b0b9486e89ee);
    cr_expect_eq(batch_seed(42, 1000, 7), 0x51f9c56d6d2e73f9);
}

static void expect_permutation(uint64_t size, uint64_t *state) {
    uint64_t seed = random_next(state);
    struct shuffle shuffle = shuffle_for_epoch(seed, draw(state, 0, 1000), size);
    bool *seen = calloc(size, sizeof *seen);
    uint64_t distinct = 0;
    for (uint64_t at = 0; at < size; at++) {
        uint64_t index = shuffle_at(&shuffle, at);
        if (index < size && !seen[index]) {
            seen[index] = true;
            distinct++;
        }
    }
    free(seen);
    cr_assert_eq(distinct, size, "size %zu", (size_t)size);
}

Test(shuffle, every_size_gives_a_permutation) {
    uint64_t state = 1;
    for (uint64_t size = 1; size <= 300; size++)
        expect_permutation(size, &state);
    for (uint64_t power = 512; power <= 65536; power *= 2)
        for (uint64_t size = power - 1; size <= power + 1; size++)
            expect_permutation(size, &state);
}

Test(shuffle, the_largest_sizes_stay_in_range) {
    for (unsigned bits = 31; bits < 64; bits++) {
        uint64_t size = (UINT64_C(1) << bits) + 1;
        struct shuffle shuffle = shuffle_for_epoch(1, 2, size);
        cr_expect_lt(shuffle_at(&shuffle, size - 1), size);
        cr_expect_neq(shuffle_at(&shuffle, size - 1), shuffle_at(&shuffle, 0));
    }
}

Test(shuffle, each_sample_is_as_likely_in_each_place) {
    enum { SIZE = 5, EACH = 2000 };
    int counts[SIZE][SIZE] = {{0}};
    for (uint64_t epoch = 0; epoch < (uint64_t)SIZE * EACH; epoch++) {
        struct shuffle shuffle = shuffle_for_epoch(0, epoch, SIZE);
        for (uint64_t at = 0; at < SIZE; at++)
            counts[at][shuffle_at(&shuffle, at)]++;
    }
    for (size_t at = 0; at < SIZE; at++)
        for (size_t index = 0; index < SIZE; index++) /* four standard deviations */
            cr_expect_lt(abs(counts[at][index] - EACH), 160, "%d", counts[at][index]);
}
