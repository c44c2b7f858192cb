/* The few calls that we make to NVIDIA's management library, which comes with the driver. They are
 * declared here so that every build has them; the tests hold them against NVIDIA's header. */
#pragma once

#include <stdbool.h>

enum {
    MANAGEMENT_OK = 0,
    MANAGEMENT_NO_PERMISSION = 4,

    MANAGEMENT_GPU_IS_LOST = 15
};
enum {
    DIE_SENSOR = 0,
    UNCORRECTED_ERRORS = 1,
    SINCE_DRIVER_LOAD = 0,
    XID_EVENTS = 8,
    ID_BYTES = 96
};
/* Reasons for a lowered clock that mean trouble: slow-down, heat (two kinds) and the power brake.
 */
enum { THROTTLED_BY_HEAT = 0x20 | 0x40, THROTTLED_OTHERWISE = 0x8 | 0x80 };

struct card_memory {
    unsigned long long total, free, used;
};

struct card_bus {
    char short_id[16];
    unsigned domain, bus, device, model, subsystem;
    char id[32];
};

struct card_event {
    void *card;
    unsigned long long type, xid;
    unsigned gpu_instance, compute_instance;
};

struct nvml {
    int (*init)(void);
    const char *(*error_text)(int result);
    int (*count)(unsigned *count);
    int (*by_index)(unsigned index, void **card);
    int (*by_uuid)(const char *uuid, void **card);
    int (*parent_of_instance)(void *instance, void **card);
    int (*uuid)(void *card, char *uuid, unsigned room);
    int (*name)(void *card, char *name, unsigned room);
    int (*bus)(void *card, struct card_bus *bus);
    int (*memory)(void *card, struct card_memory *memory);
    int (*temperature)(void *card, int sensor, unsigned *celsius);
    int (*throttling)(void *card, unsigned long long *reasons);
    int (*ecc_errors)(void *card, int kind, int since, unsigned long long *count);
    int (*make_event_set)(void **set);
    int (*register_events)(void *card, unsigned long long types, void *set);
    int (*await_event)(void *set, struct card_event *event, unsigned timeout_ms);
};

/* NULL where there is no driver. Unlike CUDA, it does no harm to a later fork. */
const struct nvml *nvml_load(void);
