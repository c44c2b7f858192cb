/* Two ends of a wire that have greeted each other. */
#pragma once

#include <sodium.h>

#include "launcher/net/wire.h"

static inline bool wire_pair(struct wire *dialing, const char *dialers_token,
                             struct wire *accepting, const char *acceptors_token) {
    if (sodium_init() < 0)
        return false;
    struct wire_message none;
    wire_init(dialing, dialers_token, false);
    wire_init(accepting, acceptors_token, true);
    wire_feed(dialing, accepting->greeting, sizeof accepting->greeting);
    wire_feed(accepting, dialing->greeting, sizeof dialing->greeting);
    return wire_next(dialing, &none) == WIRE_KEYED && wire_next(accepting, &none) == WIRE_KEYED;
}
