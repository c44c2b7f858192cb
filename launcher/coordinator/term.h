/* The state of a coordinator, for the files of this folder alone. */
#pragma once

#include "launcher/coordinator/coordinator.h"
#include "launcher/report/report.h"

struct coordinator {
    struct coordinator_setup setup;
    const struct settings *settings;
    struct membership membership;
    struct peer **peers; /* per member; NULL for our own */
    struct office *office;
    struct run_state run;
    struct outcome attempt;
    uv_timer_t timer;              /* for the supervisor's deadlines */
    int last_world, last_machines; /* as the user was last told */
    bool has_no_console;           /* the srun that carried the job's output has gone */
    bool has_left;                 /* the office: nothing more is heard or said */

    /* Each of these is private to the file of its name. */
    struct admission *admission;
    struct checkup *checkup;
    struct conclusion *conclusion;
    struct control *control;
    struct inspection *inspection;
    struct relay *relay;
    struct survey *survey;
    struct timings *timings;
};

static inline int64_t coordinator_now(const struct coordinator *coordinator) {
    return services_now(coordinator->setup.services);
}

static inline bool coordinator_is_decided(const struct coordinator *coordinator) {
    return coordinator->has_left || coordinator->membership.supervisor.phase == DECIDED;
}
