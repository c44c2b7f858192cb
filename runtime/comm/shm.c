/* The channel between the workers of one machine.
 *
 * Bytes go through mailboxes. Each worker has two and alternates with the barrier's count, so
 * by the time that it writes one again, everybody has passed a barrier since reading it. */
#include <stdlib.h>
#include <string.h>

#include "runtime/comm/channel.h"
#include "runtime/protocol/result.h"

enum { MAILBOX_BYTES = 256 * 1024, NOTE_BYTES = 256 - 8 };

/* Short messages lie close together, since every worker reads them all. */
struct note {
    uint64_t total; /* the size of the whole message, which may take several rounds */
    char bytes[NOTE_BYTES];
};

struct shm {
    struct channel base;
    struct machine *machine;
    struct note *notes;
    char *mailboxes;
};

/* `round` is the count of barriers once the one for this round has been passed. */
static size_t place_of(const struct shm *shm, int rank, uint64_t round) {
    return round % 2 * (size_t)shm->base.link->members.count + (size_t)rank;
}

static char *mailbox(const struct shm *shm, int rank, uint64_t round, uint64_t total) {
    size_t place = place_of(shm, rank, round);
    return total <= NOTE_BYTES ? shm->notes[place].bytes : shm->mailboxes + place * MAILBOX_BYTES;
}

static uint64_t piece_size(uint64_t total, uint64_t offset) {
    return offset < total ? min_u64(total - offset, MAILBOX_BYTES) : 0;
}

static int post_and_wait(struct shm *shm, const char *data, uint64_t size, uint64_t offset,
                         struct fault *fault) {
    int rank = shm->base.link->members.index;
    uint64_t round = shm->machine->barrier.entered + 1;
    shm->notes[place_of(shm, rank, round)].total = size;
    if (offset < size)
        memcpy(mailbox(shm, rank, round, size), data + offset, piece_size(size, offset));
    return machine_barrier(shm->machine, fault);
}

static int gather(struct channel *channel, const void *data, uint64_t size, struct gathered *all,
                  struct fault *fault) {
    struct shm *shm = (struct shm *)channel;
    int workers = channel->link->members.count;
    for (uint64_t offset = 0, largest = 0; offset == 0 || offset < largest;
         offset += MAILBOX_BYTES) {
        int result = post_and_wait(shm, data, size, offset, fault);
        if (result < 0)
            return result;
        for (int rank = 0; offset == 0 && rank < workers; rank++) {
            uint64_t total = shm->notes[place_of(shm, rank, shm->machine->barrier.entered)].total;
            largest = max_u64(largest, total);
            if (all)
                all->sizes[rank] = total;
        }
        if (all && offset == 0 && !gathered_arrange(all, workers))
            return fail_memory(fault);
        for (int rank = 0; all && rank < workers; rank++)
            if (offset < all->sizes[rank])
                memcpy(all->bytes.data + all->offsets[rank] + offset,
                       mailbox(shm, rank, shm->machine->barrier.entered, all->sizes[rank]),
                       piece_size(all->sizes[rank], offset));
    }
    return 0;
}

static int broadcast(struct channel *channel, void *data, uint64_t size, int root,
                     struct fault *fault) {
    struct shm *shm = (struct shm *)channel;
    bool sending = channel->link->members.index == root;
    for (uint64_t offset = 0; channel->link->members.count > 1 && offset < size;
         offset += MAILBOX_BYTES) {
        int result = post_and_wait(shm, data, sending ? size : 0, offset, fault);
        if (result < 0)
            return result;
        if (!sending)
            memcpy((char *)data + offset, mailbox(shm, root, shm->machine->barrier.entered, size),
                   piece_size(size, offset));
    }
    return 0;
}

static void close_channel(struct channel *channel) {
    struct shm *shm = (struct shm *)channel;
    machine_unmap(shm->machine, shm->notes);
    free(shm);
}

int shm_channel_open(struct machine *machine, struct channel **channel, struct fault *fault) {
    static const struct channel_ops ops = {gather, broadcast, close_channel};
    uint64_t places = 2 * (uint64_t)machine->link->members.count;
    uint64_t bytes = places * (sizeof(struct note) + MAILBOX_BYTES);
    struct note *notes = machine_allocate(machine, bytes, fault);
    if (!notes)
        return fail_as(ACCEL_ERROR_MEMORY, fault, "the workers' mailboxes need %llu bytes, but %s",
                       (unsigned long long)bytes, fault->text);
    struct shm *shm = calloc(1, sizeof *shm);
    if (!shm)
        return fail_memory(fault);
    *shm = (struct shm){.base = {&ops, machine->link},
                        .machine = machine,
                        .notes = notes,
                        .mailboxes = (char *)(notes + places)};
    *channel = &shm->base;
    return 0;
}
