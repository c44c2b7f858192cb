/* The workers that train together, and all that joins them. It lasts for one membership. */
#pragma once

#include "runtime/comm/collective.h"
#include "runtime/math/dealing.h"

struct gradients;

struct group {
    struct link *link;
    struct topology topology;
    struct machine machine;
    struct collective collective;
    struct channel *channel;
    struct transport *network; /* under the channel, on several machines */
    /* For gradients: among a machine's GPUs, and between machines. NULL where there is no need. */
    struct transport *within, *across;
    struct gradients *gradients; /* made and freed by the layer above */
    double timeout_s;
};

/* Collective on several machines. Call group_close even if it fails. */
int group_open(struct group *group, struct link *link, double timeout_s, struct fault *fault);
/* Opens the transports for gradients that lie on `device`. Collective. */
int group_connect(struct group *group, struct device *device, struct fault *fault);

/* From any thread: ends every wait of the gradients' transports. */
void group_cancel(struct group *group);
/* Once no other thread uses the group: lets go of the peers. Only group_close may follow. */
void group_abort(struct group *group);
/* `together` if every rank is known to be closing too. False if a thread is stuck in a transport,
 * so that the gradients' memory must stay. */
bool group_disconnect(struct group *group, bool together);
/* After that: frees the shared memory. */
void group_close(struct group *group);
