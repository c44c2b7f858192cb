/* Whether this launcher begins as the job's coordinator. That is whoever can listen at the
 * rendezvous, unless the run folder shows that the job has moved on to another. */
#pragma once

#include "launcher/coordinator/office.h"
#include "launcher/net/token.h"

struct role {
    struct office *office; /* NULL for a follower */
    int listener_fd;       /* -1 for a follower, and on one machine */
    bool dials;            /* which a coordinator may do too, to find out whether it has a rival */
    struct lease held;     /* by the coordinator that has replaced this launcher; or of term 0 */
    struct path folder;    /* where a follower is to look for a lease; or empty */
    struct buffer token;
    enum token_source token_source;
    struct buffer targets; /* of struct endpoint: where node 0 may be; empty on one machine */
};

/* Before any thread starts, since it may fork. If it fails but has a listener, it has an office
 * too, so that the others can be told. */
int role_choose(struct role *role, const struct plan *plan, struct fault *fault);
/* Of what has not been taken over. */
void role_free(struct role *role);
