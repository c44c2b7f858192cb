/* Which of this machine's network interfaces carry the launchers' connections. */
#pragma once

#include "launcher/net/peer.h"

/* Names with commas between them; empty if they are not known. */
struct interfaces {
    char names[128];
};

enum route {
    ROUTE_NETWORK,
    ROUTE_OWN_ADDRESS, /* both ends have the same address, and so are on one machine */
    ROUTE_LOOPBACK,    /* likewise, unless the other end is a tunnel or a proxy */
};

enum route route_of(const struct peer *peer);
/* Adds the interface that has this address, unless it is there already or is loopback. */
void interfaces_add(struct interfaces *interfaces, const struct address_text *address);
