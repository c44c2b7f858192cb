#include "launcher/system/process/port.h"

#include <errno.h>
#include <netinet/in.h>
#include <stdio.h>
#include <sys/socket.h>

#include "config/base/files.h"
#include "runtime/protocol/protocol.h"

enum { MOST_TRIES = 20 };

/* Binds the port on every address for a moment. Returns its number, or -1. */
static int probe(int wanted) {
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    } address = {.v6 = {.sin6_family = AF_INET6, .sin6_port = htons((uint16_t)wanted)}};
    int fd = socket(AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd >= 0) {
        setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &(int){0}, sizeof(int));
    } else {
        address.v4.sin_family = AF_INET;
        fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    }
    /* The last attempt's closed connections do not make a named port taken. */
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){wanted != 0}, sizeof(int));
    socklen_t size = sizeof address;
    bool bound = bind(fd, &address.any, size) == 0 && getsockname(fd, &address.any, &size) == 0;
    close_fd(&fd);
    return bound ? ntohs(address.v4.sin_port) : -1;
}

int port_claim(struct port *port, int wanted) {
    port->claim_fd = -1;
    for (int tries = wanted ? 1 : MOST_TRIES; tries > 0 && port->claim_fd < 0; tries--) {
        port->number = probe(wanted);
        if (port->number < 0)
            return -1;
        char name[32];
        snprintf(name, sizeof name, "accel-port-%d", port->number);
        port->claim_fd = link_listen(name);
    }
    return port->claim_fd < 0 ? -1 : 0;
}

void port_release(struct port *port) {
    close_fd(&port->claim_fd);
}
