/* The ranks that train together. While none is absent, a member's index is its rank. */
#pragma once

#include "runtime/protocol/protocol.h"

/* The number of the group that a replacement forms with itself, until it meets the others. */
#define GROUP_OF_ONE UINT32_MAX

struct members {
    uint32_t group;
    bool follows_loss_in_batch; /* so the loss may have been that micro-batch's doing */
    int count, index;
    int first_local, local_count; /* by index: those that share this worker's memory */
    int absent_count;
    int32_t absent[MOST_ABSENT]; /* ranks, in ascending order */
};

/* How many members have a lower rank. For a member that is its index. */
static inline int members_below(const struct members *members, int rank) {
    int absent = 0;
    while (absent < members->absent_count && members->absent[absent] < rank)
        absent++;
    return rank - absent;
}

static inline int members_rank_at(const struct members *members, int index) {
    for (int i = 0; i < members->absent_count && members->absent[i] <= index; i++)
        index++;
    return index;
}

static inline bool members_include(const struct members *members, int rank) {
    return members_below(members, rank + 1) > members_below(members, rank);
}
