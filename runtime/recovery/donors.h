/* State that comes from a peer's memory, in a group that lacks ranks or has new ones. */
#pragma once

#include "runtime/comm/collective.h"
#include "runtime/recovery/transfer.h"

/* Who can give, and who takes. */
struct donors {
    struct collective *collective;
    const struct registry *registry;
    const bool *has_state; /* by member; NULL if all do */
    /* For a member that has none: */
    void (*adopt)(void *context, const struct announced *tensor); /* one that it lacks */
    void *context;
    struct buffer *opaque; /* gets each such tensor's size as a uint64_t, and then its bytes */
};

/* The index of the first member that has the shard, which may be UNSHARDED; or -1. */
int donors_find(const struct donors *donors, int shard);

/* Collective. Gives the members that have no state all that they register. */
int donors_give_state(const struct donors *donors, struct fault *fault);
/* After that, on such a member: calls the program's `load` functions. */
int donors_load_opaque(const struct registry *registry, const struct buffer *opaque,
                       struct fault *fault);

/* Collective. It does what sharing_run does, but through the host's memory and with any owner. */
int donors_share(const struct donors *donors, float *const *floats, struct fault *fault);
