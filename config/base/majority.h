/* Votes among copies of something, for the runtime and the launcher alike. */
#pragma once

#include "config/base/basics.h"

/* Returns how many of the votes have the value that more than half have, and sets `*winner` to
 * that. Returns 0 if there is none. */
static inline size_t majority_of(const uint64_t *votes, size_t count, uint64_t *winner) {
    size_t lead = 0, agreeing = 0;
    for (size_t i = 0; i < count; i++) {
        *winner = lead == 0 ? votes[i] : *winner;
        lead = votes[i] == *winner ? lead + 1 : lead - 1;
    }
    for (size_t i = 0; i < count; i++)
        agreeing += votes[i] == *winner;
    return 2 * agreeing > count ? agreeing : 0;
}
