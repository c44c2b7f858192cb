/* The answers to LINK_BOOTSTRAP as far as they have come: an agent's by worker, and the
 * coordinator's by node. */
#pragma once

#include "launcher/protocol/message.h"
#include "runtime/protocol/protocol.h"

struct bootstrap {
    uint32_t group;
    int answers;
    bool vetoed;
    struct buffer id;
};

/* Returns how many answers there now are. Those for an earlier group are forgotten. */
static inline int bootstrap_add(struct bootstrap *bootstrap, uint32_t group, bool able,
                                const void *id, size_t size) {
    if (group != bootstrap->group) {
        buffer_free(&bootstrap->id);
        *bootstrap = (struct bootstrap){.group = group};
    }
    bootstrap->vetoed |= !able;
    if (bootstrap->id.size == 0 && size <= LINK_MOST_TEXT)
        buffer_append(&bootstrap->id, id, size);
    return ++bootstrap->answers;
}

static inline struct message bootstrap_message(const struct bootstrap *bootstrap) {
    return (struct message){.kind = MESSAGE_BOOTSTRAP,
                            .body.bootstrap = {!bootstrap->vetoed, bootstrap->group},
                            .data = bootstrap->id.data,
                            .size = bootstrap->id.size};
}
