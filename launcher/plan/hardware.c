#include "launcher/plan/hardware.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

void hardware_detect(struct hardware *hardware) {
    static const char *const others[] = {"/dev/kfd", "/dev/dxg", "/dev/accel"};
    cpu_set_t allowed;
    bool known = sched_getaffinity(0, sizeof allowed, &allowed) == 0;
    *hardware =
        (struct hardware){.cores = known ? CPU_COUNT(&allowed) : (int)sysconf(_SC_NPROCESSORS_ONLN),

                          .visible_devices = getenv("CUDA_VISIBLE_DEVICES")};
    hardware->confined = hardware->cores < sysconf(_SC_NPROCESSORS_CONF);
    for (size_t i = 0; i < COUNT_OF(others); i++)
        hardware->other_accelerator |= access(others[i], F_OK) == 0;
    gethostname(hardware->host, sizeof hardware->host - 1);
}

const char *hardware_gpu_list(const struct hardware *hardware, const struct settings *settings) {
    if (settings_is(settings, LAUNCH_GPUS, "none"))
        return "";
    if (!settings_is(settings, LAUNCH_GPUS, "all"))
        return settings_text(settings, LAUNCH_GPUS);
    const char *list = settings_variable(settings, "CUDA_VISIBLE_DEVICES");
    return list ? list : hardware->visible_devices;
}

int hardware_find_gpus(const struct hardware *hardware, const struct settings *settings,
                       struct cards *cards, struct fault *fault) {
    const char *order = settings_variable(settings, "CUDA_DEVICE_ORDER");
    order = order ? order : getenv("CUDA_DEVICE_ORDER");
    bool named = settings_has_number(settings, LAUNCH_GPUS);
    if (cards_find(cards, hardware_gpu_list(hardware, settings), named,
                   !order || strcmp(order, "PCI_BUS_ID") == 0, fault) == 0)
        return 0;
    return fail(fault, "%s: %s",
                named ? settings_cite(settings, LAUNCH_GPUS).text : "CUDA_VISIBLE_DEVICES",
                fault->text);
}

int hardware_visible_gpus(const struct hardware *hardware, const struct settings *settings) {
    static struct cards cards;
    struct fault ignored;
    hardware_find_gpus(hardware, settings, &cards, &ignored);
    return cards.count;
}
