#include "launcher/net/endpoint.h"

#include <arpa/inet.h>
#include <errno.h>
#include <netdb.h>
#include <stdio.h>
#include <string.h>

#include "config/base/files.h"
#include "config/base/number.h"
#include "config/base/words.h"

enum { MOST_LISTEN_TRIES = 20 };

union address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

int endpoint_parse(const char *text, int default_port, struct endpoint *endpoint,
                   struct fault *fault) {
    const char *host = text, *rest = strchr(text, ':');
    if (*text == '[') {
        host++;
        rest = strchr(text, ']');
    } else if (!rest || strchr(rest + 1, ':')) {
        rest = text + strlen(text);
    }
    size_t size = rest ? (size_t)(rest - host) : 0;
    rest = rest ? rest + (*text == '[') : "";
    int64_t port = default_port;
    if (size == 0 || size >= sizeof endpoint->host || strpbrk(text, " /") ||
        (*rest && (*rest != ':' || !number_parse_count(rest + 1, &port))) || port < 1 ||
        port > 65535)
        return fail(fault, "\"%.80s\" is not HOST:PORT, with a port from 1 to 65535", text);
    snprintf(endpoint->host, sizeof endpoint->host, "%.*s", (int)size, host);
    endpoint->port = (int)port;
    return 0;
}

bool endpoint_is_loopback(const struct endpoint *endpoint) {
    return starts_with(endpoint->host, "127.") || strcmp(endpoint->host, "::1") == 0 ||
           strcmp(endpoint->host, "localhost") == 0;
}

bool endpoint_is_here(const struct endpoint *endpoint) {
    struct addrinfo *found = NULL;
    if (getaddrinfo(endpoint->host, NULL, &(struct addrinfo){.ai_socktype = SOCK_DGRAM}, &found) !=
        0)
        return false;
    bool here = false;
    for (const struct addrinfo *next = found; next && !here; next = next->ai_next) {
        int fd = socket(next->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
        here = fd >= 0 && bind(fd, next->ai_addr, next->ai_addrlen) == 0;
        close_fd(&fd);
    }
    freeaddrinfo(found);
    return here;
}

/* Returns a descriptor, or -1 with errno set. */
static int bind_to(const union address *address) {
    int fd = socket(address->any.sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return -1;
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    if (address->any.sa_family == AF_INET6)
        setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &(int){0}, sizeof(int));
    if (bind(fd, &address->any, sizeof *address) < 0)
        close_fd(&fd);
    return fd;
}

/* SO_REUSEADDR lets two launchers bind one port, so listen() decides which of them is node 0. Linux
 * marks a socket as listening before it looks for a rival, and two calls at the same moment can
 * therefore both fail. Each launcher would then wait for the other to host. So only bind() is
 * believed when it says that the port is taken: whoever is refused by listen() starts again. */
static int listen_on(union address *address) {
    for (int tries = 0; tries < MOST_LISTEN_TRIES; tries++) {
        int fd = bind_to(address);
        socklen_t size = sizeof *address;
        if (fd < 0 || (listen(fd, SOMAXCONN) == 0 && getsockname(fd, &address->any, &size) == 0))
            return fd;
        close_fd(&fd);
        if (errno != EADDRINUSE)
            break;
    }
    return -1;
}

int endpoint_listen(struct endpoint *endpoint) {
    bool loopback = endpoint_is_loopback(endpoint), v6 = !loopback || strchr(endpoint->host, ':');
    union address address = {.v6 = {.sin6_family = AF_INET6,
                                    .sin6_port = htons((uint16_t)endpoint->port),
                                    .sin6_addr = loopback ? in6addr_loopback : in6addr_any}};
    int fd = v6 ? listen_on(&address) : -1;
    if (!v6 || (fd < 0 && errno == EAFNOSUPPORT)) {
        address.v4.sin_family = AF_INET;
        if (loopback && inet_pton(AF_INET, endpoint->host, &address.v4.sin_addr) != 1)
            address.v4.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
        fd = listen_on(&address);
    }
    if (fd >= 0)
        endpoint->port = ntohs(address.v4.sin_port);
    return fd;
}
