#include "launcher/commands/launch/uplink.h"

#include <netdb.h>
#include <string.h>

#include "launcher/protocol/joining.h"

#define OTHER_TOKEN "the launcher there has another token; " TOKEN_ADVICE

enum { FIRST_REST_MS = 20, LONGEST_REST_MS = 1000 };

struct lookup {
    struct errand errand;
    struct endpoint target;
    struct addrinfo *addresses;
};

struct uplink {
    uv_timer_t rest;
    struct uplink_setup setup;
    size_t rendezvous_count; /* of the targets; one from the lease may follow them */
    size_t next_target;
    struct endpoint target; /* that is being tried */
    bool is_from_lease;
    struct errand *lookup;
    struct addrinfo *addresses, *next_address;
    int rounds;
    struct peer *peer;
    bool has_joined, accepted, met_stranger;
    char trouble[512];      /* why the last try failed */
    int64_t other_token_ns; /* when one was first met; or 0 */
    struct address_text master;
    struct endpoint own;
};

static size_t target_count(const struct uplink *uplink) {
    return uplink->setup.targets.size / sizeof(struct endpoint);
}

static void keep_only(struct uplink *uplink, size_t count, const struct endpoint *then) {
    buffer_truncate(&uplink->setup.targets, count * sizeof *then);
    buffer_append(&uplink->setup.targets, then, sizeof *then);
    uplink->rendezvous_count = uplink->next_target = count;
}

static void on_rested(uv_timer_t *timer);

static void drop_connection(struct uplink *uplink) {
    peer_close(uplink->peer);
    uplink->peer = NULL;
    uplink->accepted = false;
}

void uplink_hang_up(struct uplink *uplink) {
    if (!uplink)
        return;
    drop_connection(uplink);
    errand_abandon(uplink->lookup);
    uplink->lookup = NULL;
    uplink->next_address = NULL;
    uplink->other_token_ns = 0;
    uv_timer_stop(&uplink->rest);
}

static void try_again(struct uplink *uplink, const char *trouble) {
    drop_connection(uplink);
    if (!uplink->met_stranger) /* That says more than the silence of the other ports. */
        snprintf(uplink->trouble, sizeof uplink->trouble, "%s", trouble);
    bool round_over = !uplink->next_address && uplink->next_target % target_count(uplink) == 0;
    uint64_t rest =
        round_over ? min_u64((uint64_t)FIRST_REST_MS * (uint64_t)++uplink->rounds, LONGEST_REST_MS)
                   : 0;
    uv_timer_start(&uplink->rest, on_rested, rest, 0);
}

static void reject(struct uplink *uplink) {
    uplink_hang_up(uplink);
    uplink->setup.calls.on_rejected(uplink->setup.calls.context);
}

/* Something answers, but it is not our node 0. With one address, waiting will not change that. */
static void meet_stranger(struct uplink *uplink, const char *trouble) {
    if (uplink->has_joined || uplink->is_from_lease) {
        try_again(uplink, trouble);
        if (uplink->has_joined && !uplink->next_address)
            uplink->setup.calls.on_refused(uplink->setup.calls.context);
    } else if (uplink->rendezvous_count > 1) {
        uplink->met_stranger = false;
        try_again(uplink, trouble);
        uplink->met_stranger = true;
    } else {
        console_say(uplink->setup.services->console, "cannot join at %s:%d: %s",
                    uplink->target.host, uplink->target.port, trouble);
        reject(uplink);
    }
}

static void on_keyed(struct peer *peer) {
    const struct uplink *uplink = peer->owner;
    struct buffer settings = {0};
    join_list_settings(uplink->setup.plan, &settings);
    message_send(peer, &(struct message){.kind = REPORT_JOIN,
                                         .body.join = *uplink->setup.join,
                                         .data = settings.data,
                                         .size = settings.size});
    buffer_free(&settings);
}

/* From now on the coordinator is dialed by its address, which needs no name server. */
static void note_acceptance(struct uplink *uplink) {
    struct sockaddr_storage address;
    int size = sizeof address;
    uplink->own =
        uplink->target; /* A coordinator on this machine has the name that it was given. */
    if (route_of(uplink->peer) == ROUTE_NETWORK)
        snprintf(uplink->own.host, sizeof uplink->own.host, "%s",
                 peer_address(uplink->peer, true).text);
    if (uv_tcp_getpeername(&uplink->peer->tcp, (struct sockaddr *)&address, &size) == 0)
        getnameinfo((struct sockaddr *)&address, (socklen_t)size, uplink->target.host,
                    sizeof uplink->target.host, NULL, 0, NI_NUMERICHOST);
    keep_only(uplink, 0, &uplink->target);
    uplink->master = peer_address(uplink->peer, false);
    uplink->accepted = uplink->has_joined = true;
}

static void lose(struct uplink *uplink, enum loss how) {
    uplink_hang_up(uplink);
    uplink->setup.calls.on_lost(uplink->setup.calls.context, how);
}

static void on_message(struct peer *peer, const struct wire_message *frame) {
    struct uplink *uplink = peer->owner;
    struct message message;
    uplink->other_token_ns = 0;
    if (!message_decode(frame, &message)) {
        if (uplink->accepted)
            lose(uplink, LOST_SENSELESS);
    } else if (message.kind == COMMAND_LATER) {
        try_again(uplink, message.data);
    } else if (message.kind == COMMAND_STRANGER) {
        char *trouble = format_text("another job is there: %s", message.data);
        meet_stranger(uplink, trouble);
        free(trouble);
    } else if (message.kind == COMMAND_YOURSELF) {
        uplink_hang_up(uplink);
    } else {
        if (message.kind == COMMAND_ACCEPTED)
            note_acceptance(uplink);
        uplink->setup.calls.on_command(uplink->setup.calls.context, &message);
    }
}

static void on_end(struct peer *peer, enum peer_end end) {
    struct uplink *uplink = peer->owner;
    if (end == PEER_FORGED && !uplink->other_token_ns && !uplink->has_joined &&
        !uplink->is_from_lease)
        uplink->other_token_ns = clock_now_ns();
    if (uplink->accepted)
        lose(uplink, end == PEER_FORGED ? LOST_FORGED : LOST_CLOSED);
    else if (end == PEER_FORGED)
        meet_stranger(uplink, OTHER_TOKEN);
    else if (end == PEER_FOREIGN)
        meet_stranger(uplink,
                      "the port belongs to another program, or to another version of accel");
    else if (end == PEER_REFUSED && uplink->has_joined)
        meet_stranger(uplink, "node 0 has gone");
    else
        try_again(uplink, end == PEER_REFUSED  ? "nothing listens there yet"
                          : end == PEER_CLOSED ? "the connection was closed"
                                               : "it cannot be reached");
}

static void dial_next_address(struct uplink *uplink) {
    static const struct peer_calls calls = {on_keyed, on_message, on_end};
    const struct addrinfo *address = uplink->next_address;
    uplink->next_address = address->ai_next;
    uplink->peer = peer_dial(uplink->setup.services->loop, address->ai_addr, uplink->setup.token,
                             &calls, uplink);
    if (!uplink->peer)
        try_again(uplink, "it cannot be reached");
}

static void look_up(struct errand *errand) {
    struct lookup *lookup = (struct lookup *)errand;
    char port[16];
    snprintf(port, sizeof port, "%d", lookup->target.port);
    if (getaddrinfo(lookup->target.host, port, &(struct addrinfo){.ai_socktype = SOCK_STREAM},
                    &lookup->addresses) != 0)
        lookup->addresses = NULL;
}

static void on_looked_up(struct errand *errand) {
    struct addrinfo *addresses = ((struct lookup *)errand)->addresses;
    struct uplink *uplink = errand->owner;
    free(errand);
    uv_freeaddrinfo(uplink ? uplink->addresses : addresses);
    if (!uplink)
        return;
    uplink->lookup = NULL;
    uplink->addresses = uplink->next_address = addresses;
    if (addresses)
        dial_next_address(uplink);
    else
        try_again(uplink, "its name does not resolve; an address will do");
}

static void on_rested(uv_timer_t *timer) {
    struct uplink *uplink = timer->data;
    if (uplink->next_address) {
        dial_next_address(uplink);
        return;
    }
    size_t index = uplink->next_target++ % target_count(uplink);
    uplink->target = ((const struct endpoint *)uplink->setup.targets.data)[index];
    uplink->is_from_lease = index >= uplink->rendezvous_count;
    struct lookup *lookup = allocate(1, sizeof *lookup);
    *lookup = (struct lookup){.errand = {.work = look_up, .done = on_looked_up, .owner = uplink},
                              .target = uplink->target};
    uplink->lookup = &lookup->errand;
    errand_run(uplink->setup.services->errands, &lookup->errand);
}

void uplink_dial(struct uplink *uplink, bool has_joined) {
    uplink_hang_up(uplink);
    uplink->has_joined = has_joined;
    uplink->rounds = 0;
    uplink->met_stranger = false;
    snprintf(uplink->trouble, sizeof uplink->trouble, "it does not answer");
    uv_timer_start(&uplink->rest, on_rested, 0, 0);
}

void uplink_redirect(struct uplink *uplink, const struct endpoint *coordinator, bool at_once) {
    const struct endpoint *first = (const struct endpoint *)uplink->setup.targets.data;
    if (!uplink->has_joined && strcmp(first->host, coordinator->host) == 0 &&
        first->port == coordinator->port)
        return;
    keep_only(uplink, uplink->has_joined ? 0 : uplink->rendezvous_count, coordinator);
    /* Whoever has answered our greeting is alive, and may have given us ranks already. */
    if (at_once && !(uplink->peer && uplink->peer->wire.keyed))
        uplink_dial(uplink, uplink->has_joined);
}

struct uplink *uplink_open(struct uplink_setup setup) {
    struct uplink *uplink = allocate(1, sizeof *uplink);
    uplink->setup = setup;
    uplink->rendezvous_count = target_count(uplink);
    uplink->own = uplink->target = *(const struct endpoint *)setup.targets.data;
    /* Until a connection shows its address, a machine is known as Slurm knows node 0. */
    const char *name = getenv("SLURMD_NODENAME");
    if (setup.plan->placement.starter == STARTED_BY_SRUN && setup.plan->placement.slurm.hosts > 1)
        snprintf(uplink->own.host, sizeof uplink->own.host, "%s",
                 name ? name : setup.plan->request->hardware->host);
    uv_timer_init(setup.services->loop, &uplink->rest);
    uplink->rest.data = uplink;
    return uplink;
}

static void free_uplink(uv_handle_t *rest) {
    free(rest->data);
}

void uplink_close(struct uplink *uplink) {
    if (!uplink)
        return;
    uplink_hang_up(uplink);
    uv_freeaddrinfo(uplink->addresses);
    buffer_free(&uplink->setup.targets);
    uv_close((uv_handle_t *)&uplink->rest, free_uplink);
}

/* Under srun the other token may be another job's, on a port near ours, and then our node 0 may
 * only be late. That is less likely if the token file did not exist until now. */
static bool lacks_shared_token(const struct uplink *uplink, int64_t now) {
    enum token_source source = uplink->setup.token_source;
    int64_t patience = (source == TOKEN_MADE ? 5 : 20) * NS_PER_S;
    return source != TOKEN_GIVEN && uplink->other_token_ns &&
           now - uplink->other_token_ns >= patience;
}

void uplink_tick(struct uplink *uplink) {
    int64_t now = clock_now_ns();
    if (!uplink || uplink->accepted)
        return;
    if (uplink->peer && now - uplink->peer->heard_ns > HANDSHAKE_NS)
        try_again(uplink, "it does not answer");
    if (lacks_shared_token(uplink, now)) {
        console_say(uplink->setup.services->console, "cannot join at %s: " OTHER_TOKEN,
                    uplink->target.host);
        reject(uplink);
    }
}

void uplink_send(struct uplink *uplink, const struct message *report) {
    if (uplink->accepted)
        message_send(uplink->peer, report);
}

void uplink_describe_trouble(const struct uplink *uplink, struct buffer *out) {
    const struct endpoint *target = uplink->rendezvous_count > 1
                                        ? (const struct endpoint *)uplink->setup.targets.data
                                        : &uplink->target;
    buffer_printf(out, "%s:%d: %s", target->host, target->port, uplink->trouble);
}

const char *uplink_master(const struct uplink *uplink) {
    return uplink->master.text;
}

struct endpoint uplink_own_address(const struct uplink *uplink) {
    return uplink->own;
}

/* A launcher on node 0's machine keeps node 0's interfaces, since its own connection never leaves
 * there. */
void uplink_complete_start(const struct uplink *uplink, struct start *start) {
    memcpy(start->master, uplink->master.text, sizeof start->master);
    start->interfaces.names[sizeof start->interfaces.names - 1] = '\0';
    if (route_of(uplink->peer) != ROUTE_NETWORK)
        return;
    struct address_text own = peer_address(uplink->peer, true);
    start->interfaces = (struct interfaces){""};
    interfaces_add(&start->interfaces, &own);
}
