/* One of the short runs of --verify: this same command again, as a process of its own. */
#pragma once

#include "launcher/plan/plan.h"

struct rehearsal {
    struct path folder, log;
    int workers;
    const char *reference_workers; /* or NULL to leave that setting alone */
    uint64_t steps;
    bool ends_in_kill;
};

/* Returns the launcher's exit status. If a signal has asked us to stop, that is passed on to it,
 * and left in `*stop_signal`. */
int rehearsal_run(const struct rehearsal *rehearsal, const struct request *request,
                  int *stop_signal);
