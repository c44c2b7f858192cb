/* What this machine has. Detection never starts CUDA, which does not survive a fork. */
#pragma once

#include "config/settings.h"
#include "launcher/system/gpu/cards.h"

struct hardware {
    int cores;     /* that this process may use */
    bool confined; /* to fewer than the machine has */

    bool other_accelerator;
    const char *visible_devices; /* CUDA_VISIBLE_DEVICES, or NULL */
    char host[256];
};

void hardware_detect(struct hardware *hardware);

/* The list that the workers see, or NULL for all of the machine's. */
const char *hardware_gpu_list(const struct hardware *hardware, const struct settings *settings);
int hardware_visible_gpus(const struct hardware *hardware, const struct settings *settings);
/* Refuses a list that CUDA would silently cut short. */
int hardware_find_gpus(const struct hardware *hardware, const struct settings *settings,
                       struct cards *cards, struct fault *fault);
