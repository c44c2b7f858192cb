#include "launcher/system/gpu/nvml.h"

#include <dlfcn.h>
#include <string.h>

#include "config/base/basics.h"

static const char *const names[] = {"nvmlInit_v2",
                                    "nvmlErrorString",
                                    "nvmlDeviceGetCount_v2",
                                    "nvmlDeviceGetHandleByIndex_v2",
                                    "nvmlDeviceGetHandleByUUID",
                                    "nvmlDeviceGetDeviceHandleFromMigDeviceHandle",
                                    "nvmlDeviceGetUUID",
                                    "nvmlDeviceGetName",
                                    "nvmlDeviceGetPciInfo_v3",
                                    "nvmlDeviceGetMemoryInfo",
                                    "nvmlDeviceGetTemperature",
                                    "nvmlDeviceGetCurrentClocksThrottleReasons",
                                    "nvmlDeviceGetTotalEccErrors",
                                    "nvmlEventSetCreate",
                                    "nvmlDeviceRegisterEvents",
                                    "nvmlEventSetWait_v2"};
_Static_assert(sizeof names == sizeof(struct nvml), "a name for each call, in order");

static int not_supported(void) {
    return 3;
}

/* Two are deprecated, and the rest must go on working once they have gone. */
static void *look_up(void *library, const char *name) {
    void *found = dlsym(library, name);
    if (!found && strstr(name, "Throttle"))
        found = dlsym(library, "nvmlDeviceGetCurrentClocksEventReasons");
    if (!found && (strstr(name, "Throttle") || strstr(name, "Temperature")))
        memcpy((void *)&found, (const void *)&(int (*)(void)){not_supported}, sizeof found);
    return found;
}

const struct nvml *nvml_load(void) {
    static union {
        struct nvml calls;
        void *addresses[COUNT_OF(names)];
    } table;
    static bool tried, usable;
    if (!tried) {
        tried = true;
        void *library = dlopen("libnvidia-ml.so.1", RTLD_LAZY);
        size_t found = 0;
        while (library && found < COUNT_OF(names) &&
               (table.addresses[found] = look_up(library, names[found])))
            found++;
        usable = found == COUNT_OF(names) && table.calls.init() == MANAGEMENT_OK;
    }
    return usable ? &table.calls : NULL;
}
