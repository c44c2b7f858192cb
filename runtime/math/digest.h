/* A digest that is a sum over words, so that a GPU's threads can take them in any order. */
#pragma once

#include "runtime/protocol/element.h"

/* The same wherever the bytes lie, since the ranks' copies of a tensor need not be aligned alike.
 */
EVERYWHERE uint64_t word_at(const uint8_t *bytes, uint64_t left) {
    uint64_t word = 0;
    if (left >= sizeof word && (uintptr_t)bytes % sizeof word == 0)
        return *(const uint64_t *)bytes;
    for (unsigned i = 0; i < sizeof word && i < left; i++)
        word |= (uint64_t)bytes[i] << 8 * i;
    return word;
}

/* Of the words `lane`, `lane + lanes` and so on. Each step of the mixing can be undone, so a change
 * in one word always changes the sum. */
EVERYWHERE uint64_t digest_of_lane(const void *memory, uint64_t bytes, uint64_t seed, uint64_t lane,
                                   uint64_t lanes) {
    uint64_t sum = 0;
    for (uint64_t at = 8 * lane; at < bytes; at += 8 * lanes) {
        uint64_t mixed =
            word_at((const uint8_t *)memory + at, bytes - at) ^ (seed + at) * 0x9E3779B97F4A7C15U;
        mixed = (mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93U;
        mixed = (mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93U;
        sum += mixed ^ mixed >> 32;
    }
    return sum;
}
