/* Data order and seeds as pure functions. They are part of the checkpoint format: a change here
 * would make every resumed run differ from its unbroken twin. */
#pragma once

#include "config/base/basics.h"

enum { SHUFFLE_ROUNDS = 8 };

/* A keyed permutation of [0, size): a Feistel network, applied until it lands inside the range. */
struct shuffle {
    uint64_t size;
    unsigned half_bits;
    uint64_t keys[SHUFFLE_ROUNDS];
};

struct shuffle shuffle_for_epoch(uint64_t seed, uint64_t epoch, uint64_t size);
uint64_t shuffle_at(const struct shuffle *shuffle, uint64_t position);

/* `step` is the step's number from 1, or 0 for an evaluation. */
uint64_t batch_seed(uint64_t seed, uint64_t step, uint64_t micro_batch);
