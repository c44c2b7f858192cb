/* Where the coordinator listens. */
#pragma once

#include "config/base/fault.h"

struct endpoint {
    char host[256];
    int port;
};

/* "host", "host:port", "[v6]", "[v6]:port" or a bare IPv6 address. */
int endpoint_parse(const char *text, int default_port, struct endpoint *endpoint,
                   struct fault *fault);

/* By its spelling: a machine's own name may resolve to loopback and still be reached from outside.
 */
bool endpoint_is_loopback(const struct endpoint *endpoint);
bool endpoint_is_here(const struct endpoint *endpoint);

/* Listens on every address, or only on loopback if that is the host. Port 0 is replaced by a free
 * one. Returns a descriptor, or -1 with errno set. */
int endpoint_listen(struct endpoint *endpoint);
