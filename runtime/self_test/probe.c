/* The pace is that of adding two arrays, which the memory's bandwidth limits. The best of many
 * short trials counts, so that a busy machine is not taken for a slow one. */
#include "runtime/self_test/probe.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/clock.h"

enum { CHECKED_FLOATS = 1 << 18, FEWEST_FLOATS = 1 << 14, MOST_HOST_FLOATS = 1 << 18 };
/* Two such arrays are larger than a card's cache. */
enum { MOST_GPU_FLOATS = 1 << 26 };
enum { ROUNDS = 5 };
#define TRIAL_NS (NS_PER_MS / 2)
#define ROUND_NS (50 * NS_PER_MS)

/* Sound processors differ far more among themselves than sound cards of one model do. */
#define SLOW_GPU_SHARE (1.0 / 2)
#define SLOW_CPU_SHARE (1.0 / 3)

struct entry {
    double pace;
    int64_t node;
    char model[64]; /* empty for a CPU */
};

static int refuse_memory(struct fault *fault, uint64_t floats) {
    return fail(fault, "it has no room for %d KiB; another program may hold its memory",
                (int)(floats * sizeof(float) / 1024));
}

int probe_arithmetic(struct device *device, struct fault *fault) {
    static float values[CHECKED_FLOATS];
    float *memory = device->ops->allocate(device, sizeof values);
    if (!memory)
        return refuse_memory(fault, CHECKED_FLOATS);
    for (int i = 0; i < CHECKED_FLOATS; i++)
        values[i] = (float)i + 0.25F;
    int result = device->ops->write(device, memory, values, sizeof values, fault);
    device->ops->add(device, memory, memory, memory, CHECKED_FLOATS);
    if (result == 0)
        result = device->ops->read(device, values, memory, sizeof values, fault);
    for (int i = 0; result == 0 && i < CHECKED_FLOATS; i++)
        if (values[i] != (float)(2 * i) + 0.5F)
            result =
                fail(fault, "it adds %.2f and %.2f to %.2f", i + 0.25, i + 0.25, (double)values[i]);
    device->ops->release(device, memory);
    return result;
}

/* Makes three trials, and more until `for_ns` have passed. */
static int time_adding(struct device *device, uint64_t floats, int64_t for_ns, int64_t *best_ns,
                       struct fault *fault) {
    float *memory = device->ops->allocate(device, 2 * floats * sizeof *memory);
    if (!memory)
        return refuse_memory(fault, 2 * floats);
    int result = device->ops->wait(device, fault);
    int64_t end = clock_now_ns() + for_ns;
    for (int trial = 0; result == 0 && (trial < 3 || clock_now_ns() < end); trial++) {
        int64_t began = clock_now_ns();
        device->ops->add(device, memory, memory, memory + floats, floats);
        result = device->ops->wait(device, fault);
        *best_ns = (int64_t)min_u64((uint64_t)*best_ns, (uint64_t)(clock_now_ns() - began + 1));
    }
    device->ops->release(device, memory);
    return result;
}

/* Long enough to time, and the same for all workers, since the pace depends on the length. */
static int agree_on_length(accel_run *run, struct device *device, uint64_t *floats,
                           struct fault *fault) {
    uint64_t most = device == &host_device ? MOST_HOST_FLOATS : MOST_GPU_FLOATS;
    /* A card that is nearly full can still be tested. */
    double room = -(double)device->ops->available(device) / (4 * sizeof(float));
    accel_max(run, &room, 1);
    for (*floats = FEWEST_FLOATS; *floats < most && (double)(2 * *floats) <= -room; *floats *= 2) {
        int64_t best_ns = NEVER;
        if (time_adding(device, *floats, 0, &best_ns, fault) < 0)
            return -1;
        if (best_ns >= TRIAL_NS)
            break;
    }
    double longest = (double)*floats;
    accel_max(run, &longest, 1);
    *floats = min_u64((uint64_t)longest, most);
    return 0;
}

static int by_value(const void *one, const void *other) {
    double left = *(const double *)one, right = *(const double *)other;
    return (left > right) - (left < right);
}

/* A card stands for itself. The workers on a machine's CPU, which are neighbours in rank, stand
 * for that machine together. `others` has room for `count`. */
static struct pace compare(const struct entry *all, int count, int rank, double *others) {
    bool is_cpu = !all[rank].model[0];
    struct pace pace = {0};
    size_t found = 0;
    for (int first = 0, end = 0; first < count; first = end) {
        double best = all[first].pace;
        for (end = first + 1; is_cpu && end < count && all[end].node == all[first].node; end++)
            best = all[end].pace > best ? all[end].pace : best;
        if (first <= rank && rank < end)
            pace.own = best;
        else if (strcmp(all[first].model, all[rank].model) == 0)
            others[found++] = best;
    }
    qsort(others, found, sizeof *others, by_value);
    pace.usual = found > 0 ? others[found / 2] : 0;
    pace.is_slow = pace.own < pace.usual * (is_cpu ? SLOW_CPU_SHARE : SLOW_GPU_SHARE);
    return pace;
}

int probe_pace(accel_run *run, struct device *device, int node, struct pace *pace,
               struct fault *fault) {
    struct entry own = {.node = node};
    snprintf(own.model, sizeof own.model, "%s", device == &host_device ? "" : device->model);
    double *others = calloc((size_t)accel_workers(run), sizeof *others), any_slow = 1;
    uint64_t floats = 0;
    int64_t best_ns = NEVER;
    int result =
        others ? agree_on_length(run, device, &floats, fault) : fail(fault, "out of memory");
    /* A device that seems slow gets further, longer chances before it is named. */
    for (int round = 1; result == 0 && any_slow > 0 && round <= ROUNDS; round++) {
        result = time_adding(device, floats, round * ROUND_NS, &best_ns, fault);
        /* Each element is read twice and written once. */
        own.pace = (double)(3 * floats * sizeof(float)) / seconds_from_ns(best_ns);
        const void *all = NULL;
        const uint64_t *sizes = NULL;
        if (result < 0 || accel_gather(run, &own, sizeof own, &all, &sizes) != ACCEL_OK)
            break;
        *pace = compare(all, accel_workers(run), accel_rank(run), others);
        any_slow = pace->is_slow;
        accel_max(run, &any_slow, 1);
    }
    free(others);
    return result;
}
