/* libnvidia-ml.so.1, built against NVIDIA's header. It has STANDIN_GPUS cards, numbered against the
 * order of their buses, each with the instance MIG-N. The file gpu-N.WHAT overrides a figure. */
#include <nvml.h>
#include <pthread.h>
#include <stddef.h>
#include <string.h>
#include <unistd.h>

#include "config/base/files.h"
#include "launcher/system/gpu/nvml.h"
#include "tests/gpu/standins/standin.h"

#define SAME_PLACE(ours, field, theirs, their_field) \
    (sizeof(struct ours) == sizeof(theirs) &&        \
     offsetof(struct ours, field) == offsetof(theirs, their_field))
_Static_assert(SAME_PLACE(card_memory, used, nvmlMemory_t, used), "memory");
_Static_assert(SAME_PLACE(card_bus, id, nvmlPciInfo_t, busId), "bus id");
_Static_assert(SAME_PLACE(card_bus, bus, nvmlPciInfo_t, bus), "bus");
_Static_assert(SAME_PLACE(card_event, xid, nvmlEventData_t, eventData), "event");
_Static_assert(MANAGEMENT_NO_PERMISSION == (int)NVML_ERROR_NO_PERMISSION &&
                   MANAGEMENT_GPU_IS_LOST == (int)NVML_ERROR_GPU_IS_LOST &&
                   ID_BYTES >= NVML_DEVICE_UUID_V2_BUFFER_SIZE,
               "results");
_Static_assert(THROTTLED_BY_HEAT == (nvmlClocksEventReasonSwThermalSlowdown |
                                     nvmlClocksThrottleReasonHwThermalSlowdown) &&
                   THROTTLED_OTHERWISE == (nvmlClocksThrottleReasonHwSlowdown |
                                           nvmlClocksThrottleReasonHwPowerBrakeSlowdown),
               "reasons");

enum { MOST = 16 };

struct nvmlDevice_st {
    bool registered;
};

/* The instances follow the cards. */
static struct nvmlDevice_st cards[2 * MOST];
static unsigned count;

static unsigned number(nvmlDevice_t card) {
    DEMAND(card >= cards && card < cards + 2 * MOST);
    return (unsigned)(card - cards) % MOST;
}

static struct path file(nvmlDevice_t card, const char *what) {
    struct path path;
    snprintf(path.text, sizeof path.text, "gpu-%u.%s", number(card), what);
    return path;
}

static uint64_t figure(nvmlDevice_t card, const char *what, uint64_t otherwise) {
    return file_figure(file(card, what).text, "=", otherwise);
}

static nvmlReturn_t status(nvmlDevice_t card) {
    return (nvmlReturn_t)figure(card, "status", NVML_SUCCESS);
}

static void *linger(void *unused) {
    for (;;)
        pause();
    return unused;
}

/* The real one also starts a thread, which has its caller's signal mask. */
nvmlReturn_t nvmlInit_v2(void) {
    pthread_t thread;
    if (pthread_create(&thread, NULL, linger, NULL) == 0)
        pthread_detach(thread);
    const char *text = getenv("STANDIN_GPUS");
    count = text ? (unsigned)strtoul(text, NULL, 10) : 0;
    return text ? NVML_SUCCESS : NVML_ERROR_DRIVER_NOT_LOADED;
}

const char *nvmlErrorString(nvmlReturn_t result) {
    return result == NVML_ERROR_GPU_IS_LOST ? "GPU is lost" : "Unknown Error";
}

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *found) {
    *found = count;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *card) {
    DEMAND(index < count);
    *card = &cards[index];
    return status(*card);
}

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char *uuid, nvmlDevice_t *card) {
    unsigned long index = strtoul(uuid + 4, NULL, 10);
    *card = &cards[MOST + index % MOST];
    return strncmp(uuid, "MIG-", 4) == 0 && index < count ? NVML_SUCCESS : NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetDeviceHandleFromMigDeviceHandle(nvmlDevice_t instance,
                                                          nvmlDevice_t *card) {
    *card = &cards[number(instance)];
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t card, char *uuid, unsigned room) {
    snprintf(uuid, room, "GPU-%u1f0c5d2-77aa", number(card));
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t card, char *name, unsigned room) {
    snprintf(name, room, "Stand-in %d", (int)figure(card, "model", 0));
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t card, nvmlPciInfo_t *bus) {
    *bus = (nvmlPciInfo_t){.bus = count - number(card)};
    snprintf(bus->busId, sizeof bus->busId, NVML_DEVICE_PCI_BUS_ID_FMT,
             NVML_DEVICE_PCI_BUS_ID_FMT_ARGS(bus));
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t card, nvmlMemory_t *memory) {
    while (figure(card, "stuck", 0))
        usleep(10000);
    *memory = (nvmlMemory_t){.total = 80ULL << 30, .used = figure(card, "gib", 0) << 30};
    return status(card);
}

nvmlReturn_t nvmlDeviceGetTemperature(nvmlDevice_t card, nvmlTemperatureSensors_t sensor,
                                      unsigned *celsius) {
    DEMAND(sensor == NVML_TEMPERATURE_GPU && card < cards + MOST);
    *celsius = (unsigned)figure(card, "celsius", 40);
    return status(card);
}

nvmlReturn_t nvmlDeviceGetCurrentClocksThrottleReasons(nvmlDevice_t card,
                                                       unsigned long long *reasons) {
    *reasons = figure(card, "throttled", nvmlClocksEventReasonSwPowerCap);
    return status(card);
}

nvmlReturn_t nvmlDeviceGetTotalEccErrors(nvmlDevice_t card, nvmlMemoryErrorType_t kind,
                                         nvmlEccCounterType_t since, unsigned long long *errors) {
    DEMAND(kind == NVML_MEMORY_ERROR_TYPE_UNCORRECTED && since == NVML_VOLATILE_ECC);
    *errors = figure(card, "ecc", 5);
    return status(card);
}

nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t *set) {
    *set = (nvmlEventSet_t)cards;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t card, unsigned long long types,
                                      nvmlEventSet_t set) {
    DEMAND(set && types == nvmlEventTypeXidCriticalError);
    unlink(file(card, "xid").text); /* what came before is not reported */
    card->registered = true;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t *event, unsigned timeout_ms) {
    DEMAND(set && timeout_ms == 0);
    for (nvmlDevice_t card = cards; card < cards + count; card++) {
        *event =
            (nvmlEventData_t){card, nvmlEventTypeXidCriticalError, figure(card, "xid", 0), 0, 0};
        if (card->registered && event->eventData && unlink(file(card, "xid").text) == 0)
            return NVML_SUCCESS;
    }
    return NVML_ERROR_TIMEOUT;
}
