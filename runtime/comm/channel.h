/* How the training threads exchange bytes in the host's memory. Every operation is collective, and
 * ends with ACCEL_ERROR_PEER when the launcher ends the group. A "rank" here is an index among the
 * group's members. */
#pragma once

#include "config/base/buffer.h"
#include "runtime/comm/machine.h"
#include "runtime/comm/transport.h"

/* Every rank's bytes. Each part starts at a multiple of 8. */
struct gathered {
    struct buffer bytes;
    uint64_t *sizes, *offsets; /* per rank */
};

struct channel {
    const struct channel_ops *ops;
    struct link *link;
};

struct channel_ops {
    /* Sizes may differ. A rank that passes no `all` receives nothing. */
    int (*gather)(struct channel *, const void *data, uint64_t size, struct gathered *all,
                  struct fault *);
    int (*broadcast)(struct channel *, void *data, uint64_t size, int root, struct fault *);
    void (*close)(struct channel *);
};

/* Between the workers of one machine. */
int shm_channel_open(struct machine *machine, struct channel **channel, struct fault *fault);
/* Between machines, over a transport that it does not own. */
int network_channel_open(struct machine *machine, struct transport *transport,
                         struct channel **channel, struct fault *fault);

static inline const void *gathered_part(const struct gathered *all, int rank) {
    return all->bytes.data + all->offsets[rank];
}

/* Makes room for parts of the `sizes` that have been filled in. */
bool gathered_arrange(struct gathered *all, int workers);
bool gathered_init(struct gathered *all, int workers);
void gathered_free(struct gathered *all);
