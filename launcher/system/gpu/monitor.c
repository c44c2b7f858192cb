#include "launcher/system/gpu/monitor.h"

#include <string.h>

#include "config/base/clock.h"
#include "config/base/thread.h"

static struct {
    const struct nvml *nvml;
    struct card cards[MOST_CARDS];
    int count;
    void *events; /* NULL if the driver gives none */
    pthread_mutex_t lock;
    pthread_cond_t changed;
    uint64_t asked, answered;
    struct card_reading readings[MOST_CARDS];
    unsigned long long ecc_errors[MOST_CARDS];
} monitor = {.lock = PTHREAD_MUTEX_INITIALIZER};

static void look_at(int index) {
    const struct nvml *nvml = monitor.nvml;
    const struct card *card = &monitor.cards[index];
    struct card_memory memory = {0};
    unsigned celsius = 0;
    unsigned long long reasons = 0, errors = monitor.ecc_errors[index];
    bool lost = nvml->memory(card->instance, &memory) == MANAGEMENT_GPU_IS_LOST;
    nvml->temperature(card->handle, DIE_SENSOR, &celsius);
    nvml->throttling(card->handle, &reasons);
    nvml->ecc_errors(card->handle, UNCORRECTED_ERRORS, SINCE_DRIVER_LOAD, &errors);

    pthread_mutex_lock(&monitor.lock);
    struct card_reading *reading = &monitor.readings[index];
    if (reading->known && errors > monitor.ecc_errors[index])
        reading->new_ecc_errors += (uint32_t)(errors - monitor.ecc_errors[index]);
    monitor.ecc_errors[index] = errors;
    reading->known = true;
    reading->lost = lost;
    reading->number = (uint16_t)card->number;
    reading->celsius = (uint16_t)celsius;
    reading->throttled = (uint16_t)(reasons & (THROTTLED_BY_HEAT | THROTTLED_OTHERWISE));
    reading->used_mib = (uint32_t)(memory.used >> 20);
    reading->total_mib = (uint32_t)(memory.total >> 20);
    pthread_mutex_unlock(&monitor.lock);
}

/* The driver queues them. A broken card may give them without end. */
static void take_events(void) {
    struct card_event event;
    for (int taken = 0; taken < 64 && monitor.events &&
                        monitor.nvml->await_event(monitor.events, &event, 0) == MANAGEMENT_OK;
         taken++) {
        pthread_mutex_lock(&monitor.lock);
        for (int i = 0; i < monitor.count; i++)
            if (monitor.cards[i].handle == event.card)
                reading_add_xid(&monitor.readings[i], (unsigned)event.xid);
        pthread_mutex_unlock(&monitor.lock);
    }
}

/* With the lock held. */
static void wait_for_a_second(const uint64_t *counter, uint64_t target) {
    struct timespec deadline = timespec_from_ns(clock_now_ns() + NS_PER_S);
    while (*counter < target &&
           pthread_cond_timedwait(&monitor.changed, &monitor.lock, &deadline) == 0) {
    }
}

static void *watch(void *unused) {
    if (monitor.nvml->make_event_set(&monitor.events) != MANAGEMENT_OK)
        monitor.events = NULL;
    for (int i = 0; monitor.events && i < monitor.count; i++)
        monitor.nvml->register_events(monitor.cards[i].handle, XID_EVENTS, monitor.events);
    for (uint64_t round = 0;;) {
        take_events();
        for (int i = 0; i < monitor.count; i++)
            look_at(i);
        pthread_mutex_lock(&monitor.lock);
        monitor.answered = round;
        pthread_cond_broadcast(&monitor.changed);
        wait_for_a_second(&monitor.asked, round + 1);
        round = monitor.asked;
        pthread_mutex_unlock(&monitor.lock);
    }
    return unused;
}

void monitor_start(const struct card *cards, int count) {
    pthread_t thread;
    if (count == 0 || !cards->handle)
        return;
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&monitor.changed, &monotonic);
    pthread_condattr_destroy(&monotonic);
    monitor.nvml = nvml_load();
    memcpy(monitor.cards, cards, (size_t)count * sizeof *cards);
    monitor.count = count;
    if (thread_start(&thread, watch, NULL) == 0)
        pthread_detach(thread);
    monitor_catch_up();
}

void monitor_catch_up(void) {
    if (monitor.count == 0)
        return;
    pthread_mutex_lock(&monitor.lock);
    uint64_t round = ++monitor.asked;
    pthread_cond_broadcast(&monitor.changed);
    wait_for_a_second(&monitor.answered, round);
    pthread_mutex_unlock(&monitor.lock);
}

struct card_reading monitor_reading(int index) {
    pthread_mutex_lock(&monitor.lock);
    struct card_reading reading =
        index < monitor.count ? monitor.readings[index] : (struct card_reading){0};
    pthread_mutex_unlock(&monitor.lock);
    return reading;
}

void monitor_begin_attempt(void) {
    pthread_mutex_lock(&monitor.lock);
    for (struct card_reading *reading = monitor.readings;
         reading < monitor.readings + monitor.count; reading++)
        reading->new_ecc_errors = reading->card_xid = reading->program_xid = 0;
    pthread_mutex_unlock(&monitor.lock);
}
