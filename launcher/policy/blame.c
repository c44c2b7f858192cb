#include "launcher/policy/blame.h"

#include "config/base/clock.h"

#define MEMORY_NS (3600 * NS_PER_S)

int blame_count(const struct blame *blame, uint64_t id, int64_t now) {
    for (int i = 0; i < MOST_SUSPECTS; i++) {
        const struct suspect *suspect = &blame->suspects[i];
        if (suspect->failures > 0 && suspect->id == id)
            return now - suspect->last_ns < MEMORY_NS ? suspect->failures : 0;
    }
    return 0;
}

void blame_add(struct blame *blame, uint64_t id, int64_t now) {
    struct suspect *entry = blame->suspects;
    for (int i = 1; i < MOST_SUSPECTS && entry->id != id && entry->failures > 0; i++) {
        struct suspect *other = &blame->suspects[i];
        if (other->id == id || other->failures == 0 || other->last_ns < entry->last_ns)
            entry = other;
    }
    *entry = (struct suspect){id, blame_count(blame, id, now) + 1, now};
}
