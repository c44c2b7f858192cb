/* What the workers of one machine share: an arena of memory, and a barrier.
 *
 * The arena is a memfd, so it is not bound by /dev/shm and leaves nothing behind. Every worker
 * makes the same allocations in the same order, and so gets the same places without a word. */
#pragma once

#include "runtime/protocol/link.h"

enum { MOST_MAPPINGS = 8 };

struct machine {
    struct link *link;
    uint64_t arena_size;
    struct {
        void *start;
        size_t size;
    } mappings[MOST_MAPPINGS];
    size_t mapping_count;
    uint64_t barriers;
    bool crowded; /* more workers than processors, so spinning only delays the awaited */
};

void machine_init(struct machine *machine, struct link *link);
void machine_free(struct machine *machine);

/* Zeroed and page-aligned; pages take memory once touched. NULL on failure, with the reason. */
void *machine_allocate(struct machine *machine, uint64_t bytes, struct fault *fault);

/* Once no worker uses it any more. Accepts NULL. */
void machine_release(struct machine *machine, void *memory);
/* Spins briefly, then sleeps. ACCEL_ERROR_PEER if the launcher aborts the attempt. */
int machine_barrier(struct machine *machine, struct fault *fault);

int fail_aborted(struct fault *fault);
