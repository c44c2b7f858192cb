/* All that the launcher asks of hwloc, in a library of its own, loaded only for `launch.bind`. */
#pragma once

#include <sched.h>
#include <stdbool.h>

#include "launcher/system/gpu/cards.h"

#define BINDING_PLUGIN "libexec/accel/hwloc.so"

struct binding_plugin {
    /* Gives each worker the processors near its card, or without `cards` an even share, out of
     * those that this process may use. A set stays empty if none of them is near. */
    bool (*choose)(const struct card *cards, int workers, cpu_set_t *sets);
};
