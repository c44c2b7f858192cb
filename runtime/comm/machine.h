/* What the workers of one machine share: an arena of memory, and a barrier.
 *
 * The arena is a memfd, so it is not bound by /dev/shm and leaves nothing behind. Every worker
 * makes the same allocations in the same order, and so gets the same places without a word. */
#pragma once

#include "runtime/comm/barrier.h"

enum { MOST_MAPPINGS = 8 };

struct machine {
    struct link *link;
    uint64_t arena_size;
    struct {
        void *start;
        size_t size;
    } mappings[MOST_MAPPINGS];
    size_t mapping_count;
    struct barrier barrier;
};

void machine_init(struct machine *machine, struct link *link);
void machine_free(struct machine *machine);

/* Zeroed and page-aligned; pages take memory once touched. NULL on failure, with the reason. */
void *machine_allocate(struct machine *machine, uint64_t bytes, struct fault *fault);

/* Once no worker uses it any more. Accepts NULL. */
void machine_release(struct machine *machine, void *memory);
/* For the training thread, whose wait it shows to the supervisor. */
int machine_barrier(struct machine *machine, struct fault *fault);
