/* What a coordinator leaves in the shared run folder, so that another launcher can succeed it.
 *
 * A term belongs to whoever makes its file, and only one can. The holder rewrites the file as a
 * heartbeat, and the next term may be taken only once that has stopped. A verdict takes the next
 * term too, so a job has either a verdict or a successor, unless the disk fails just then. */
#pragma once

#include "launcher/base/support.h"
#include "launcher/net/endpoint.h"
#include "launcher/policy/restarts.h"

/* What a successor must know. It may be a heartbeat old. */
struct legacy {
    int attempt; /* the one that is running, or else the next */
    bool running;
    uint64_t highest_step; /* of that attempt */
    struct restarts restarts;
    int launchers; /* that were present, the coordinator's own among them */
    int workers;   /* as resized, or 0 */
    int pinned;    /* as in the membership */
    int stop_signal;
    bool warned;
    bool folder_moved;  /* from where the job's command names it */
    int64_t saved_step; /* or -1 */
};

enum lease_state { LEASE_HELD, LEASE_RESIGNED, LEASE_ENDED };

struct lease {
    uint64_t term; /* from 1; 0 if the folder has no lease */
    uint64_t beat; /* differs after every heartbeat */
    enum lease_state state;
    int status;              /* the job's, once it has ended */
    uint64_t job;            /* the same for all launchers that would accept each other */
    uint64_t instance;       /* of that job; random, and handed on from term to term */
    char holder[HOST_BYTES]; /* its host, as messages show it */
    struct endpoint coordinator;
    int64_t timeout_ns; /* after which a heartbeat has stopped */
    struct legacy legacy;
};
