/* The workers that train together, and all that joins them. All but `whole` is made anew when
 * the members change. */
#pragma once

#include "runtime/comm/collective.h"
#include "runtime/math/dealing.h"

struct gradients;

struct group {
    struct link *link;
    struct topology whole;    /* of all ranks, present or not */
    struct topology topology; /* of the members, by their indices */
    struct machine machine;
    struct collective collective;
    struct channel *channel;
    struct transport *network; /* under the channel, on several machines */
    /* For gradients: among a machine's GPUs, and between machines. NULL where there is no need. */
    struct transport *within, *across;
    struct gradients *gradients; /* made and freed by the layer above */
    struct buffer retired; /* of pointers to earlier groups' transports, which have been aborted */
    bool is_stuck;         /* a thread is, in one of those */
    double timeout_s;
};

/* Call group_close even if it fails. */
int group_init(struct group *group, struct link *link, double timeout_s, struct fault *fault);
/* For the attempt's first group, which finds `whole`. Collective on several machines. */
int group_open(struct group *group, struct fault *fault);
/* For a later one, once the link has entered it. Likewise collective. */
int group_reopen(struct group *group, struct fault *fault);
/* Leaves in `topology`, whose array has room for all machines, those that have any of `members`. */
void group_describe(const struct group *group, const struct members *members,
                    struct topology *topology);
/* Opens the transports for gradients that lie on `device`. Collective. */
int group_connect(struct group *group, struct device *device, struct fault *fault);

/* From any thread: ends every wait of the gradients' transports. */
void group_cancel(struct group *group);
/* Once no other thread uses the group: lets go of the peers. Only group_reopen or the
 * two calls that end the group may follow. */
void group_abort(struct group *group);
/* Once all members are known to have aborted: closes what they had. False if a thread is stuck in
 * it, so that the earlier gradients' memory must stay. */
bool group_close_retired(struct group *group);
/* `together` if every rank is known to be closing too. False if a thread is stuck in a transport,
 * so that the gradients' memory must stay. */
bool group_disconnect(struct group *group, bool together);
/* After that: frees the shared memory. */
void group_close(struct group *group);
