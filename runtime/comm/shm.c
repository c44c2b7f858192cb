/* The shared-memory transport.
 *
 * Programs write their gradients straight into the arena. At a sync each worker sums its own slice
 * of everyone's buffers into its slot 0, and after a barrier pulls the other slices from their
 * owners: reading a peer's cache lines is much cheaper than writing to them. A large gradient
 * goes stripe by stripe, so that what is pulled is still in a cache.
 *
 * Other bytes go through mailboxes. Each worker has two and alternates with the barrier's count, so
 * by the time that it writes one again, everybody has passed a barrier since reading it. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/comm/transport.h"
#include "runtime/protocol/result.h"

enum { MAILBOX_BYTES = 256 * 1024, NOTE_BYTES = 256 - 8 };
enum { PAGE_FLOATS = 1024 };
enum { SLICE_FLOATS = 256 * BLOCK_FLOATS };

/* Short messages lie close together, since every worker reads them all. */
struct note {
    uint64_t total; /* the size of the whole message, which may take several rounds */
    char bytes[NOTE_BYTES];
};

struct shm {
    struct transport base;
    struct machine *machine;
    struct note *notes;
    char *mailboxes;
    struct slots slots;
    float *all_slots;
    double *block_squares;
    const float **term_buffers;
};

/* `round` is the count of barriers once the one for this round has been passed. */
static size_t place_of(const struct shm *shm, int rank, uint64_t round) {
    return round % 2 * (size_t)shm->base.link->workers + (size_t)rank;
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
    int rank = shm->base.link->rank;
    uint64_t round = shm->machine->barriers + 1;
    shm->notes[place_of(shm, rank, round)].total = size;
    if (offset < size)
        memcpy(mailbox(shm, rank, round, size), data + offset, piece_size(size, offset));
    return machine_barrier(shm->machine, fault);
}

static int gather(struct transport *transport, const void *data, uint64_t size,
                  struct gathered *all, struct fault *fault) {
    struct shm *shm = (struct shm *)transport;
    int workers = transport->link->workers;
    for (uint64_t offset = 0, largest = 0; offset == 0 || offset < largest;
         offset += MAILBOX_BYTES) {
        int result = post_and_wait(shm, data, size, offset, fault);
        if (result < 0)
            return result;
        for (int rank = 0; offset == 0 && rank < workers; rank++) {
            uint64_t total = shm->notes[place_of(shm, rank, shm->machine->barriers)].total;
            largest = max_u64(largest, total);
            if (all)
                all->sizes[rank] = total;
        }
        if (all && offset == 0 && !gathered_arrange(all, workers))
            return fail_memory(fault);
        for (int rank = 0; all && rank < workers; rank++)
            if (offset < all->sizes[rank])
                memcpy(all->bytes.data + all->offsets[rank] + offset,
                       mailbox(shm, rank, shm->machine->barriers, all->sizes[rank]),
                       piece_size(all->sizes[rank], offset));
    }
    return 0;
}

static int broadcast(struct transport *transport, void *data, uint64_t size, int root,
                     struct fault *fault) {
    struct shm *shm = (struct shm *)transport;
    bool sending = transport->link->rank == root;
    for (uint64_t offset = 0; transport->link->workers > 1 && offset < size;
         offset += MAILBOX_BYTES) {
        int result = post_and_wait(shm, data, sending ? size : 0, offset, fault);
        if (result < 0)
            return result;
        if (!sending)
            memcpy((char *)data + offset, mailbox(shm, root, shm->machine->barriers, size),
                   piece_size(size, offset));
    }
    return 0;
}

static float *slot(const struct shm *shm, int rank, unsigned index) {
    return shm->all_slots + ((size_t)rank * shm->slots.most + index) * shm->slots.stride;
}

static int reserve(struct transport *transport, struct slots *slots, struct fault *fault) {
    struct shm *shm = (struct shm *)transport;
    size_t count = (size_t)transport->link->workers * slots->most;
    slots->stride = round_up(slots->floats, PAGE_FLOATS) + STAGGER_FLOATS;
    shm->slots = *slots;
    shm->all_slots = machine_allocate(shm->machine, count * slots->stride * sizeof(float), fault);
    if (!shm->all_slots)
        return ACCEL_ERROR_MEMORY;
    shm->block_squares = machine_allocate(
        shm->machine, divide_up(slots->floats, BLOCK_FLOATS) * sizeof(double), fault);
    if (!shm->block_squares)
        return ACCEL_ERROR_MEMORY;
    shm->term_buffers = calloc(count, sizeof *shm->term_buffers);
    if (!shm->term_buffers)
        return fail_memory(fault);
    slots->first = slot(shm, transport->link->rank, 0);
    return 0;
}

static struct range slice(const struct shm *shm, struct range stripe, int rank) {
    struct range part = gradient_slice(stripe.end - stripe.first, rank, shm->base.link->workers);
    return (struct range){stripe.first + part.first, stripe.first + part.end};
}

static int reduce_stripe(struct shm *shm, const struct reduction *reduction, struct range stripe,
                         struct fault *fault) {
    int rank = shm->base.link->rank, workers = shm->base.link->workers;
    float *mean = slot(shm, rank, 0);
    struct range own = slice(shm, stripe, rank);
    for (size_t first = own.first; first < own.end; first += BLOCK_FLOATS)
        shm->block_squares[first / BLOCK_FLOATS] =
            sum_plan_block(reduction->plan, reduction->kernels, shm->term_buffers, first,
                           min_u64(BLOCK_FLOATS, own.end - first), reduction->divisor, mean);
    int result = machine_barrier(shm->machine, fault);
    for (int i = 1; result == 0 && i < workers; i++) {
        int owner = (rank + i) % workers;
        struct range part = slice(shm, stripe, owner);
        memcpy(mean + part.first, slot(shm, owner, 0) + part.first,
               (part.end - part.first) * sizeof *mean);
    }
    return result;
}

static int reduce(struct transport *transport, const struct reduction *reduction, double *norm,
                  struct fault *fault) {
    struct shm *shm = (struct shm *)transport;
    const struct sum_plan *plan = reduction->plan;
    for (size_t i = 0; i < plan->count; i++)
        shm->term_buffers[i] = slot(shm, plan->terms[i].rank, plan->terms[i].slot);
    size_t floats = shm->slots.floats, stride = (size_t)transport->link->workers * SLICE_FLOATS;
    for (size_t first = 0; first < floats; first += stride) {
        int result = reduce_stripe(shm, reduction,
                                   (struct range){first, min_u64(first + stride, floats)}, fault);
        if (result < 0)
            return result;
    }
    double squares = 0;
    for (size_t block = 0; block < divide_up(floats, BLOCK_FLOATS); block++)
        squares += shm->block_squares[block];
    *norm = sqrt(squares);

    /* Until everyone has pulled our slices, they must not be clipped or given to the program. */
    int result = machine_barrier(shm->machine, fault);
    float factor = clip_factor(*norm, reduction->clip_norm),
          *mean = slot(shm, transport->link->rank, 0);
    if (result == 0 && factor != 1)
        reduction->kernels->scale(mean, mean, factor, floats);
    return result;
}

static void close_transport(struct transport *transport, bool together) {
    (void)together;
    struct shm *shm = (struct shm *)transport;
    free((void *)shm->term_buffers);
    free(shm);
}

int shm_transport_open(struct machine *machine, struct transport **transport, struct fault *fault) {
    static const struct transport_ops ops = {gather, broadcast,       reserve,
                                             reduce, close_transport, NULL};
    uint64_t places = 2 * (uint64_t)machine->link->workers;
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
    *transport = &shm->base;
    return 0;
}
