#include "runtime/gradients/rounds.h"

#include <stdlib.h>
#include <string.h>

#include "config/base/clock.h"
#include "config/base/thread.h"
#include "runtime/protocol/result.h"

#define LOOK_EVERY_NS (10 * NS_PER_MS)
enum { HELD_UP = 1 };

struct offer {
    struct offer *next;
    void *mark;     /* after which the bucket is there */
    float *spilled; /* NULL if it lies in its slot */
};

/* A step's turns count its buckets through all its rounds. Turn t uses the slot t % RING_SLOTS. */
struct rounds {
    struct reducer *reducer;
    struct link *link;
    pthread_t threads[2];
    size_t thread_count;

    /* The program's thread alone uses these: */
    bool has_begun, told_of_spill;
    uint64_t offered;
    struct offer *claimed;

    struct offer *spent;      /* that were spilled; the scattering thread's until the step's end */
    atomic_bool awaits_peers; /* the scattering thread does, and not for its own GPU */

    pthread_mutex_t lock; /* for all that follows */
    pthread_cond_t to_program, to_threads;
    uint64_t steps; /* that have begun */
    uint64_t micro_batches, own_turns;
    void *start_mark;
    struct offer *first, *last;
    uint64_t turns_reached; /* by all the machine's workers */
    uint64_t summed;        /* buckets that are past their last round */
    bool scattered, crossed;
    bool no_more_offers, stopping;
    int result; /* the first error of either thread */
    struct fault fault;
};

static void lock(struct rounds *rounds) {
    pthread_mutex_lock(&rounds->lock);
}

static void unlock(struct rounds *rounds) {
    pthread_mutex_unlock(&rounds->lock);
}

static bool is_over(const struct rounds *rounds) {
    return rounds->stopping || rounds->result < 0;
}

/* For a thread: waits until `*count` exceeds `seen`. False if the threads are to end. */
static bool await_more(struct rounds *rounds, const uint64_t *count, uint64_t seen) {
    lock(rounds);
    while (*count <= seen && !is_over(rounds))
        pthread_cond_wait(&rounds->to_threads, &rounds->lock);
    bool goes_on = !is_over(rounds);
    unlock(rounds);
    return goes_on;
}

static void advance(struct rounds *rounds, uint64_t *count, uint64_t value, pthread_cond_t *told) {
    lock(rounds);
    *count = value;
    unlock(rounds);
    pthread_cond_broadcast(told);
}

static void finish_part(struct rounds *rounds, bool *part, int result, const struct fault *fault) {
    lock(rounds);
    *part = result == 0;
    if (result < 0 && rounds->result == 0) {
        rounds->result = result;
        rounds->fault = *fault;
        pthread_cond_broadcast(&rounds->to_threads);
    }
    unlock(rounds);
    pthread_cond_broadcast(&rounds->to_program);
}

/* Returns once the worker's own bucket is in its slot. So the GPU's work that this waits for is
 * known as this rank's, and NCCL's kernels for the machine start only when all its GPUs
 * are ready. */
static int take_offer(struct rounds *rounds, uint64_t turn, struct fault *fault) {
    struct reducer *reducer = rounds->reducer;
    struct device *device = reducer->within.device;
    lock(rounds);
    while (!rounds->first && !rounds->no_more_offers && !is_over(rounds))
        pthread_cond_wait(&rounds->to_threads, &rounds->lock);
    int result = is_over(rounds) ? fail_aborted(fault) : 0;
    struct offer *offer = result == 0 ? rounds->first : NULL;
    if (offer)
        rounds->first = offer->next;
    unlock(rounds);
    if (!offer)
        return result;
    device->ops->follow(device, offer->mark);
    if (offer->spilled)
        device_copy(device, reducer_slot(reducer, turn % RING_SLOTS), offer->spilled,
                    reducer->plan->slot_floats);
    result = device->ops->wait(device, fault);
    /* Freeing a GPU's memory may wait for all its kernels, and NCCL's may be waiting for this. */
    offer->next = rounds->spent;
    if (offer->spilled)
        rounds->spent = offer;
    else
        free(offer);
    return result;
}

static int take_turn(struct rounds *rounds, uint64_t turn, bool is_last_round,
                     struct fault *fault) {
    struct reducer *reducer = rounds->reducer;
    uint64_t bucket = turn % reducer->plan->buckets;
    int result = turn < rounds->own_turns ? take_offer(rounds, turn, fault) : 0;
    if (result < 0)
        return result;
    rounds->awaits_peers = true;
    result = barrier_pass(&reducer->barrier, false, fault);
    rounds->awaits_peers = false;
    if (result < 0)
        return result;
    advance(rounds, &rounds->turns_reached, turn + 1, &rounds->to_program);
    result = reducer_scatter(reducer, bucket, turn % RING_SLOTS, fault);
    link_progress(rounds->link);
    if (result == 0 && is_last_round)
        result = reducer_gather_early(reducer, bucket, fault);
    if (result == 0 && is_last_round)
        advance(rounds, &rounds->summed, bucket + 1, &rounds->to_threads);
    return result;
}

static int scatter_step(struct rounds *rounds, struct fault *fault) {
    struct reducer *reducer = rounds->reducer;
    struct device *device = reducer->within.device;
    uint64_t buckets = reducer->plan->buckets;
    uint64_t count = plan_rounds(reducer->plan, rounds->micro_batches);
    /* The stack lies in the mean, which the last update may still be reading. */
    device->ops->follow(device, rounds->start_mark);
    rounds->start_mark = NULL;
    int result = device->ops->wait(device, fault);
    /* A machine with no micro-batch has no round, but still sums its pieces for the others. */
    for (uint64_t round = 0; result == 0 && round < max_u64(count, 1); round++) {
        reducer_plan_round(reducer, rounds->micro_batches, round);
        for (uint64_t bucket = 0; result == 0 && round < count && bucket < buckets; bucket++)
            result = take_turn(rounds, round * buckets + bucket, round + 1 == count, fault);
    }
    if (result == 0)
        advance(rounds, &rounds->summed, buckets, &rounds->to_threads);
    return result;
}

static void *scatter_steps(void *argument) {
    struct rounds *rounds = argument;
    struct fault fault;
    for (uint64_t step = 0; await_more(rounds, &rounds->steps, step); step++)
        finish_part(rounds, &rounds->scattered, scatter_step(rounds, &fault), &fault);
    return NULL;
}

static void *cross_steps(void *argument) {
    struct rounds *rounds = argument;
    struct fault fault;
    for (uint64_t step = 0; await_more(rounds, &rounds->steps, step); step++) {
        int result = 0;
        for (uint64_t bucket = 0; result == 0 && bucket < rounds->reducer->plan->buckets;
             bucket++) {
            result = await_more(rounds, &rounds->summed, bucket)
                         ? reducer_cross(rounds->reducer, bucket, &fault)
                         : fail_aborted(&fault);
            link_progress(rounds->link);
        }
        finish_part(rounds, &rounds->crossed, result, &fault);
    }
    return NULL;
}

int rounds_open(struct reducer *reducer, struct rounds **opened, struct fault *fault) {
    struct rounds *rounds = *opened = calloc(1, sizeof *rounds);
    if (!rounds)
        return fail_memory(fault);
    rounds->reducer = reducer;
    rounds->link = reducer->group->link;
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&rounds->to_program, &monotonic);
    pthread_cond_init(&rounds->to_threads, NULL);
    pthread_mutex_init(&rounds->lock, NULL);
    void *(*const work[])(void *) = {scatter_steps, cross_steps};
    for (size_t i = 0; i < (reducer->across.transport ? 2U : 1U); i++, rounds->thread_count++) {
        int error = thread_start(&rounds->threads[i], work[i], rounds);
        if (error)
            return fail_as(ACCEL_ERROR_SYSTEM, fault, "cannot start a thread: %s", strerror(error));
    }
    return 0;
}

void rounds_stop(struct rounds *rounds) {
    if (!rounds || rounds->thread_count == 0)
        return;
    lock(rounds);
    rounds->stopping = true;
    unlock(rounds);
    pthread_cond_broadcast(&rounds->to_threads);
    barrier_cancel(&rounds->reducer->barrier);
    group_cancel(rounds->reducer->group);
    while (rounds->thread_count > 0)
        pthread_join(rounds->threads[--rounds->thread_count], NULL);
}

static void free_offers(struct device *device, struct offer *offer) {
    for (struct offer *next; offer; offer = next) {
        next = offer->next;
        device->ops->release(device, offer->spilled);
        free(offer);
    }
}

void rounds_free(struct rounds *rounds) {
    if (!rounds)
        return;
    struct device *device = rounds->reducer->device;
    device->ops->forget(device, rounds->start_mark);
    for (const struct offer *offer = rounds->first; offer; offer = offer->next)
        device->ops->forget(device, offer->mark);
    free_offers(device, rounds->first);
    free_offers(device, rounds->claimed);
    free_offers(device, rounds->spent);
    free(rounds);
}

static void publish_offers(struct rounds *rounds) {
    atomic_store(&rounds->link->page->buckets_offered,
                 rounds->offered < rounds->own_turns ? rounds->offered : UINT64_MAX);
}

void rounds_begin(struct rounds *rounds, uint64_t micro_batches) {
    if (rounds->has_begun)
        return;
    struct reducer *reducer = rounds->reducer;
    const struct plan_request *request = &reducer->plan->of;
    struct share share =
        dealt_to_rank(request->topology, request->dealing, micro_batches, request->rank);
    if (reducer->across.transport)
        reducer->across.transport->patient = true;
    lock(rounds);
    rounds->micro_batches = micro_batches;
    rounds->own_turns = share.count * reducer->plan->buckets;
    rounds->start_mark = reducer->device->ops->mark(reducer->device);
    rounds->offered = rounds->turns_reached = rounds->summed = 0;
    rounds->scattered = rounds->no_more_offers = false;
    rounds->crossed = !reducer->across.transport;
    rounds->steps++;
    unlock(rounds);
    pthread_cond_broadcast(&rounds->to_threads);
    rounds->has_begun = true;
    publish_offers(rounds);
}

bool rounds_have_begun(const struct rounds *rounds) {
    return rounds->has_begun;
}

/* The rank that owes the present turn's bucket, but waits in a collective call that this worker has
 * yet to make; or -1. */
static int find_holder(const struct rounds *rounds) {
    const struct link *link = rounds->link;
    for (int worker = 0; worker < link->local_workers; worker++) {
        struct status_page *page = &link->board->pages[worker];
        if (atomic_load(&page->calls) > page_get(link->page->calls) &&
            atomic_load(&page->buckets_offered) <= rounds->turns_reached)
            return link->first_local + worker;
    }
    return -1;
}

/* The supervisor blames whoever has arrived at the fewest waits. This one is no collective, since
 * another worker need not have it, so it counts only while it lasts. */
static void show_waiting(struct link *link, bool *shown, bool waits, enum phase otherwise) {
    if (waits != *shown)
        page_set(link->page->collectives, page_get(link->page->collectives) + waits - *shown);
    *shown = waits;
    link_enter(link, waits ? PHASE_WAITING : otherwise);
}

/* For the program's thread. With a `holder` it may also give HELD_UP, and that rank. */
static int await(struct rounds *rounds, bool (*has_come)(const struct rounds *), int *holder,
                 struct fault *fault) {
    struct link *link = rounds->link;
    enum phase interrupted = page_get(link->page->phase);
    bool shown = false;
    int result = 0;
    lock(rounds);
    while (result == 0 && (rounds->result < 0 || !has_come(rounds))) {
        if (rounds->result < 0) {
            result = fail_as(rounds->result, fault, "%s", rounds->fault.text);
        } else if (link_interrupted(link)) {
            result = fail_aborted(fault);
        } else if (holder && (*holder = find_holder(rounds)) >= 0) {
            result = HELD_UP;
        } else {
            show_waiting(link, &shown, rounds->awaits_peers, PHASE_EXCHANGE);
            struct timespec deadline = timespec_from_ns(clock_now_ns() + LOOK_EVERY_NS);
            pthread_cond_timedwait(&rounds->to_program, &rounds->lock, &deadline);
        }
    }
    unlock(rounds);
    show_waiting(link, &shown, false, interrupted);
    return result;
}

/* A worker that has reached a turn has finished reading the slots of the one before. */
static bool next_slot_is_free(const struct rounds *rounds) {
    return rounds->offered < RING_SLOTS || rounds->turns_reached > rounds->offered - RING_SLOTS + 1;
}

static int spill(struct rounds *rounds, int holder, float **room, struct fault *fault) {
    struct device *device = rounds->reducer->device;
    *room = device->ops->allocate(device, rounds->reducer->plan->slot_floats * sizeof(float));
    if (*room && rounds->told_of_spill)
        return 0;
    fault_set(
        fault,
        "rank %d's gradient %s, because rank %d has made a collective call earlier in the step "
        "than it will; make the call before the micro-batches on all ranks, or after them on all, "
        "or set training.dealing = ranges",
        rounds->link->rank, *room ? "waits in extra memory" : "finds no memory to wait in", holder);
    if (!*room)
        return ACCEL_ERROR_MEMORY;
    link_say(rounds->link, "%s", fault->text);
    rounds->told_of_spill = true;
    return 0;
}

int rounds_claim(struct rounds *rounds, float **room, struct fault *fault) {
    int holder = -1, result = await(rounds, next_slot_is_free, &holder, fault);
    float *spilled = NULL;
    if (result == HELD_UP)
        result = spill(rounds, holder, &spilled, fault);
    if (result < 0)
        return result;
    rounds->claimed = calloc(1, sizeof *rounds->claimed);
    if (!rounds->claimed) {
        rounds->reducer->device->ops->release(rounds->reducer->device, spilled);
        return fail_memory(fault);
    }
    rounds->claimed->spilled = spilled;
    *room = spilled ? spilled : reducer_slot(rounds->reducer, rounds->offered % RING_SLOTS);
    return 0;
}

void rounds_offer(struct rounds *rounds) {
    struct offer *offer = rounds->claimed;
    offer->mark = rounds->reducer->device->ops->mark(rounds->reducer->device);
    lock(rounds);
    *(rounds->first ? &rounds->last->next : &rounds->first) = offer;
    rounds->last = offer;
    rounds->claimed = NULL;
    unlock(rounds);
    pthread_cond_broadcast(&rounds->to_threads);
    rounds->offered++;
    publish_offers(rounds);
}

static bool is_scattered(const struct rounds *rounds) {
    return rounds->scattered;
}

static bool is_done(const struct rounds *rounds) {
    return rounds->scattered && rounds->crossed;
}

int rounds_await_machine(struct rounds *rounds, struct fault *fault) {
    int result = await(rounds, is_scattered, &(int){0}, fault);
    return result == HELD_UP ? 0 : result;
}

int rounds_end(struct rounds *rounds, struct fault *fault) {
    if (rounds->reducer->across.transport)
        rounds->reducer->across.transport->patient = false;
    lock(rounds);
    rounds->no_more_offers = true;
    unlock(rounds);
    pthread_cond_broadcast(&rounds->to_threads);
    int result = await(rounds, is_done, NULL, fault);
    if (result == 0) {
        free_offers(rounds->reducer->device, rounds->spent);
        rounds->spent = NULL;
    }
    rounds->has_begun = false;
    atomic_store(&rounds->link->page->buckets_offered, 0);
    return result;
}
