#include "runtime/math/shuffle.h"

enum purpose { FOR_SHUFFLE = 1, FOR_BATCH = 2 };

/* SplitMix64's output function. */
static uint64_t mix(uint64_t value) {
    value += UINT64_C(0x9E3779B97F4A7C15);
    value = (value ^ (value >> 30)) * UINT64_C(0xBF58476D1CE4E5B9);
    value = (value ^ (value >> 27)) * UINT64_C(0x94D049BB133111EB);
    return value ^ (value >> 31);
}

static uint64_t derive(uint64_t seed, enum purpose purpose, uint64_t first, uint64_t second) {
    return mix(mix(mix(mix(seed) ^ purpose) ^ first) ^ second);
}

struct shuffle shuffle_for_epoch(uint64_t seed, uint64_t epoch, uint64_t size) {
    /* Halves of fewer than 3 bits mix too poorly to reach every order of a tiny data set evenly. */
    struct shuffle shuffle = {.size = size, .half_bits = 3};
    while (shuffle.half_bits < 32 && (size - 1) >> (2 * shuffle.half_bits))
        shuffle.half_bits++;
    for (unsigned round = 0; round < SHUFFLE_ROUNDS; round++)
        shuffle.keys[round] = derive(seed, FOR_SHUFFLE, epoch, round);
    return shuffle;
}

uint64_t shuffle_at(const struct shuffle *shuffle, uint64_t position) {
    uint64_t mask = (UINT64_C(1) << shuffle->half_bits) - 1;
    do {
        uint64_t left = position >> shuffle->half_bits, right = position & mask;
        for (unsigned round = 0; round < SHUFFLE_ROUNDS; round++) {
            uint64_t mixed = left ^ (mix(right ^ shuffle->keys[round]) & mask);
            left = right;
            right = mixed;
        }
        position = left << shuffle->half_bits | right;
    } while (position >= shuffle->size);
    return position;
}

uint64_t batch_seed(uint64_t seed, uint64_t step, uint64_t micro_batch) {
    return derive(seed, FOR_BATCH, step, micro_batch);
}
