/* Which machines keep causing failures. Pure.
 *
 * A failure counts against a launcher for as long as the next follows within an hour, so that a
 * month's scattered crashes add up to nothing. */
#pragma once

#include "config/base/basics.h"

/* With more suspects than this at once, the fault is not a machine's. */
enum { MOST_SUSPECTS = 64 };

struct blame {
    struct suspect {
        uint64_t id;
        int failures;
        int64_t last_ns;
    } suspects[MOST_SUSPECTS];
};

void blame_add(struct blame *blame, uint64_t id, int64_t now);
int blame_count(const struct blame *blame, uint64_t id, int64_t now);
