#include "runtime/comm/machine.h"

#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "runtime/protocol/result.h"

int machine_enter_arena(struct machine *machine, struct link *link, struct fault *fault) {
    machine_unmap(machine, machine->barrier.counts);
    machine->link = link;
    machine->arena_size = 0;
    machine->barrier = (struct barrier){
        .link = link, .counts = machine_allocate(machine, sizeof(struct barrier_counts), fault)};
    return machine->barrier.counts
               ? 0
               : fail_as(ACCEL_ERROR_MEMORY, fault,
                         "the workers need a few bytes in common, but %s", fault->text);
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

void machine_unmap(struct machine *machine, void *memory) {
    for (size_t i = 0; i < machine->mapping_count; i++) {
        if (machine->mappings[i].start != memory)
            continue;
        munmap(memory, machine->mappings[i].size);
        machine->mappings[i] = machine->mappings[--machine->mapping_count];
    }
}

void machine_release(struct machine *machine, void *memory) {
    for (size_t i = 0; i < machine->mapping_count; i++)
        if (machine->mappings[i].start == memory)
            madvise(memory, machine->mappings[i].size, MADV_REMOVE);
    machine_unmap(machine, memory);
}

int machine_barrier(struct machine *machine, struct fault *fault) {
    struct link *link = machine->link;
    page_add(link->page->collectives, 1);
    link_progress(link);
    if (barrier_arrive(&machine->barrier))
        return 0;
    enum phase previous = link_enter(link, PHASE_WAITING);
    int result = barrier_await(&machine->barrier, true, fault);
    link_enter(link, previous);
    return result;
}
