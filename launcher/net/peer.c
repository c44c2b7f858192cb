#include "launcher/net/peer.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "config/base/clock.h"
#include "config/base/words.h"
#include "launcher/base/support.h"

struct sending {
    uv_write_t request;
    struct buffer bytes;
};

static void free_peer(uv_handle_t *handle) {
    struct peer *peer = handle->data;
    wire_free(&peer->wire);
    free(peer);
}

void peer_close(struct peer *peer) {
    if (!peer || peer->closed)
        return;
    peer->closed = true;
    /* Closing with input unread sends a reset, which would discard our last words. */
    char unread[4096];
    uv_os_fd_t fd = -1;
    if (uv_fileno((uv_handle_t *)&peer->tcp, &fd) == 0)
        for (int reads = 0; reads < 64 && read(fd, unread, sizeof unread) > 0; reads++) {
        }
    uv_close((uv_handle_t *)&peer->tcp, free_peer);
}

static void end(struct peer *peer, enum peer_end how) {
    if (peer->closed)
        return;
    peer_close(peer);
    peer->calls->on_end(peer, how);
}

/* A failed write needs no handling: the read that follows fails too. */
static void on_sent(uv_write_t *request, int status) {
    (void)status;
    struct sending *sending = (struct sending *)request;
    buffer_free(&sending->bytes);
    free(sending);
}

static void send_bytes(struct peer *peer, struct buffer bytes) {
    struct sending *sending = allocate(1, sizeof *sending);
    sending->bytes = bytes;
    uv_buf_t piece = {.base = bytes.data, .len = bytes.size};
    if (uv_write(&sending->request, (uv_stream_t *)&peer->tcp, &piece, 1, on_sent) < 0)
        on_sent(&sending->request, 0);
}

static void send_plain(struct peer *peer, const void *data, size_t size) {
    struct buffer bytes = {0};
    buffer_append(&bytes, data, size);
    send_bytes(peer, bytes);
}

void peer_send(struct peer *peer, struct wire_header header, const void *payload, size_t size) {
    if (!peer || peer->closed || !peer->wire.keyed)
        return;
    struct buffer bytes = {0};
    wire_seal(&peer->wire, header, payload, size, &bytes);
    send_bytes(peer, bytes);
}

static void take_messages(struct peer *peer) {
    while (!peer->closed) {
        struct wire_message message;
        switch (wire_next(&peer->wire, &message)) {
        case WIRE_NEEDS_MORE:
            return;
        case WIRE_KEYED:
            if (peer->calls->on_keyed)
                peer->calls->on_keyed(peer);
            break;
        case WIRE_MESSAGE:
            peer->heard_ns = clock_now_ns();
            peer->calls->on_message(peer, &message);
            break;
        case WIRE_FOREIGN:
            end(peer, PEER_FOREIGN);
            break;
        case WIRE_FORGED:
            /* An empty frame tells the other side why, and gives away nothing about our token. */
            send_plain(peer, &(uint32_t){0}, sizeof(uint32_t));
            end(peer, PEER_FORGED);
            break;
        }
    }
}

static void lend_buffer(uv_handle_t *handle, size_t suggested, uv_buf_t *buffer) {
    (void)handle;
    (void)suggested;
    static char chunk[64 * 1024];
    *buffer = (uv_buf_t){.base = chunk, .len = sizeof chunk};
}

static void on_read(uv_stream_t *stream, ssize_t size, const uv_buf_t *buffer) {
    struct peer *peer = stream->data;
    if (size < 0) {
        end(peer, size == UV_EOF || size == UV_ECONNRESET ? PEER_CLOSED : PEER_UNREACHABLE);
        return;
    }
    wire_feed(&peer->wire, buffer->base, (size_t)size);
    take_messages(peer);
}

static void greet(struct peer *peer) {
    uv_tcp_nodelay(&peer->tcp, 1);
    uv_read_start((uv_stream_t *)&peer->tcp, lend_buffer, on_read);
    send_plain(peer, peer->wire.greeting, sizeof peer->wire.greeting);
}

static struct peer *make_peer(uv_loop_t *loop, const char *token, bool accepting,
                              const struct peer_calls *calls, void *owner) {
    struct peer *peer = allocate(1, sizeof *peer);
    *peer = (struct peer){.calls = calls, .owner = owner, .member = -1, .heard_ns = clock_now_ns()};
    uv_tcp_init(loop, &peer->tcp);
    peer->tcp.data = peer;
    wire_init(&peer->wire, token, accepting);
    return peer;
}

static void on_connected(uv_connect_t *request, int status) {
    struct peer *peer = request->handle->data;
    if (status < 0)
        end(peer, status == UV_ECONNREFUSED ? PEER_REFUSED : PEER_UNREACHABLE);
    else if (!peer->closed)
        greet(peer);
}

struct peer *peer_dial(uv_loop_t *loop, const struct sockaddr *address, const char *token,
                       const struct peer_calls *calls, void *owner) {
    struct peer *peer = make_peer(loop, token, false, calls, owner);
    if (uv_tcp_connect(&peer->connecting, &peer->tcp, address, on_connected) == 0)
        return peer;
    peer_close(peer);
    return NULL;
}

struct peer *peer_accept(uv_stream_t *listener, const char *token, const struct peer_calls *calls,
                         void *owner) {
    struct peer *peer = make_peer(listener->loop, token, true, calls, owner);
    if (uv_accept(listener, (uv_stream_t *)&peer->tcp) < 0) {
        peer_close(peer);
        return NULL;
    }
    greet(peer);
    return peer;
}

struct address_text address_text(const struct sockaddr *address) {
    struct address_text name = {"?"};
    if (address->sa_family == AF_INET6)
        uv_ip6_name((const struct sockaddr_in6 *)address, name.text, sizeof name.text);
    else
        uv_ip4_name((const struct sockaddr_in *)address, name.text, sizeof name.text);
    return name;
}

struct address_text peer_address(const struct peer *peer, bool own) {
    struct sockaddr_storage address = {0};
    int size = sizeof address;
    struct address_text name = {"?"};
    if ((own ? uv_tcp_getsockname : uv_tcp_getpeername)(&peer->tcp, (struct sockaddr *)&address,
                                                        &size) == 0)
        name = address_text((struct sockaddr *)&address);
    static const char mapped[] = "::ffff:";
    if (starts_with(name.text, mapped) && strchr(name.text, '.'))
        memmove(name.text, name.text + strlen(mapped), strlen(name.text) - strlen(mapped) + 1);
    return name;
}
