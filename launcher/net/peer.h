/* An authenticated connection to another launcher. */
#pragma once

#include <uv.h>

#include "launcher/net/wire.h"

struct peer;

enum peer_end {
    PEER_REFUSED,     /* nothing listens there */
    PEER_UNREACHABLE, /* or no answer from the network */
    PEER_CLOSED,
    PEER_FOREIGN,
    PEER_FORGED, /* before any message: it has another token */
};

struct peer_calls {
    void (*on_keyed)(struct peer *peer); /* may be NULL */
    void (*on_message)(struct peer *peer, const struct wire_message *message);
    /* The peer is already closed. It is not called after peer_close. */
    void (*on_end)(struct peer *peer, enum peer_end end);
};

struct peer {
    uv_tcp_t tcp;
    uv_connect_t connecting;
    struct wire wire;
    const struct peer_calls *calls;
    void *owner;
    int member;       /* for the owner's use; -1 at first */
    int64_t heard_ns; /* its last message, or else its beginning */
    bool closed;
};

/* Either returns NULL if it fails at once, and may fail later through `on_end`. */
struct peer *peer_dial(uv_loop_t *loop, const struct sockaddr *address, const char *token,
                       const struct peer_calls *calls, void *owner);
struct peer *peer_accept(uv_stream_t *listener, const char *token, const struct peer_calls *calls,
                         void *owner);

void peer_send(struct peer *peer, struct wire_header header, const void *payload, size_t size);
/* What the kernel has taken is still sent. The memory lasts until the loop's next turn. */
void peer_close(struct peer *peer);

struct address_text {
    char text[INET6_ADDRSTRLEN];
};
/* An IPv4 or IPv6 address in digits, without its port or scope. */
struct address_text address_text(const struct sockaddr *address);
/* The other end's address, or with `own` this end's. */
struct address_text peer_address(const struct peer *peer, bool own);
