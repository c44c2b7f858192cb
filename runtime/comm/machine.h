/* What the workers of one machine share: an arena of memory, and a barrier.
 *
 * The arena is a memfd, so it is not bound by /dev/shm and leaves nothing behind. Every worker
 * makes the same allocations in the same order, and so gets the same places without a word. Each
 * group has an arena of its own. What was allocated in an earlier one stays until it is unmapped.
 */
#pragma once

#include "runtime/comm/barrier.h"

enum { MOST_MAPPINGS = 16 };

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

/* Begins to use the link's present arena. The machine is zeroed before the first call. */
int machine_enter_arena(struct machine *machine, struct link *link, struct fault *fault);
void machine_free(struct machine *machine);

/* Zeroed and page-aligned; pages take memory once touched. NULL on failure, with the reason. */
void *machine_allocate(struct machine *machine, uint64_t bytes, struct fault *fault);

/* For memory that other workers may still be using. These two accept NULL. */
void machine_unmap(struct machine *machine, void *memory);
/* Once no worker uses it any more. */
void machine_release(struct machine *machine, void *memory);
/* For the training thread, whose wait it shows to the supervisor. */
int machine_barrier(struct machine *machine, struct fault *fault);
