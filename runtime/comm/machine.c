#include "runtime/comm/machine.h"

#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "config/base/clock.h"
#include "runtime/protocol/result.h"

/* A few times the cost of sleeping and being woken. */
enum { SPIN_NS = 200000, SPINS_PER_LOOK = 64 };

#ifdef __x86_64__
#define relax() __builtin_ia32_pause()
#else
#define relax() atomic_signal_fence(memory_order_seq_cst)
#endif

void machine_init(struct machine *machine, struct link *link) {
    *machine = (struct machine){.link = link, .crowded = link->local_workers > link->cores};
}

void machine_free(struct machine *machine) {
    for (size_t i = 0; i < machine->mapping_count; i++)
        munmap(machine->mappings[i].start, machine->mappings[i].size);
    machine->mapping_count = 0;
}

void *machine_allocate(struct machine *machine, uint64_t bytes, struct fault *fault) {
    assert(machine->mapping_count < MOST_MAPPINGS);
    uint64_t offset = machine->arena_size;
    bytes = round_up(max_u64(bytes, 1), (uint64_t)sysconf(_SC_PAGESIZE));
    machine->arena_size += bytes;

    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && machine->arena_size > limit.rlim_cur) {
        fault_set(fault, "the limit on file size (ulimit -f) is lower, and binds shared memory");
        return NULL;
    }
    /* Not ftruncate, with which a slower worker would shrink the arena under a faster one. */
    int fd = machine->link->arena_fd, grown = 0;
    do
        grown = fallocate(fd, 0, (off_t)machine->arena_size - 1, 1);
    while (grown < 0 && errno == EINTR);
    void *start = grown < 0
                      ? MAP_FAILED
                      : mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, (off_t)offset);
    if (start == MAP_FAILED) {
        fault_set(fault, "the system refused them: %s", strerror(errno));
        return NULL;
    }
    machine->mappings[machine->mapping_count].start = start;
    machine->mappings[machine->mapping_count++].size = bytes;
    return start;
}

void machine_release(struct machine *machine, void *memory) {
    for (size_t i = 0; i < machine->mapping_count; i++) {
        if (machine->mappings[i].start != memory)
            continue;
        madvise(memory, machine->mappings[i].size, MADV_REMOVE);
        munmap(memory, machine->mappings[i].size);
        machine->mappings[i] = machine->mappings[--machine->mapping_count];
    }
}

int fail_aborted(struct fault *fault) {
    return fail_as(ACCEL_ERROR_PEER, fault, "another worker failed");
}

static bool spin_until(const struct board *board, uint64_t target) {
    for (int spin = 0; spin < SPINS_PER_LOOK; spin++) {
        if (atomic_load_explicit(&board->arrivals, memory_order_acquire) >= target)
            return true;
        relax();
    }
    return false;
}

static bool sleep_until(struct board *board, uint64_t target) {
    /* Announced before the last look, so that the last to arrive either sees a sleeper or is seen.
     */
    atomic_fetch_add(&board->sleepers, 1);
    for (;;) {
        uint32_t heard = atomic_load(&board->bell);
        if (atomic_load(&board->arrivals) >= target || atomic_load(&board->aborted))
            break;
        board_sleep(board, heard);
    }
    atomic_fetch_sub(&board->sleepers, 1);
    return atomic_load(&board->arrivals) >= target;
}

int machine_barrier(struct machine *machine, struct fault *fault) {
    struct link *link = machine->link;
    struct board *board = link->board;
    uint64_t target = ++machine->barriers * (uint64_t)link->local_workers;
    page_add(link->page->collectives, 1);
    link_progress(link);
    if (atomic_fetch_add(&board->arrivals, 1) + 1 == target) {
        if (atomic_load(&board->sleepers) > 0)
            board_ring(board);
        return 0;
    }

    enum phase previous = link_enter(link, PHASE_WAITING);
    bool passed = false;
    while (!machine->crowded && !passed && clock_now_ns() - link->phase_since_ns < SPIN_NS)
        passed = spin_until(board, target);
    passed = passed || sleep_until(board, target);
    link_enter(link, previous);
    return passed ? 0 : fail_aborted(fault);
}
