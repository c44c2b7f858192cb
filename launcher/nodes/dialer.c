/* Finds node 0 and asks to join, trying every address that it may have until cluster.join_timeout.
 */
#include <stdlib.h>
#include <string.h>

#include "launcher/nodes/roles.h"

#define OTHER_TOKEN "the launcher there has another token; " TOKEN_ADVICE

enum { FIRST_REST_MS = 20, LONGEST_REST_MS = 1000 };

static void try_next(struct job *job);

static size_t target_count(const struct follower *follower) {
    return follower->targets.size / sizeof(struct endpoint);
}

static const struct endpoint *current_target(const struct follower *follower) {
    return (const struct endpoint *)follower->targets.data +
           (follower->next_target + target_count(follower) - 1) % target_count(follower);
}

static void on_rested(uv_timer_t *timer) {
    try_next(timer->data);
}

void dialer_hang_up(struct job *job) {
    struct follower *follower = job->follower;
    peer_close(follower->peer);
    follower->peer = NULL;
    follower->accepted = false;
}

static void try_again(struct job *job, const char *trouble) {
    struct follower *follower = job->follower;
    dialer_hang_up(job);
    if (!follower->met_stranger) /* which says more than the silence of the other ports */
        snprintf(follower->trouble, sizeof follower->trouble, "%s", trouble);
    bool round_over =
        !follower->next_address && follower->next_target % target_count(follower) == 0;
    uint64_t rest = round_over ? min_u64((uint64_t)FIRST_REST_MS * (uint64_t)++follower->rounds,
                                         LONGEST_REST_MS)
                               : 0;
    uv_timer_start(&follower->rest, on_rested, rest, 0);
}

/* Something answers, but it is not our node 0. With one address, waiting will not change that. */
static void meet_stranger(struct job *job, const char *trouble) {
    struct follower *follower = job->follower;
    const struct endpoint *target = current_target(follower);
    if (target_count(follower) > 1 && !follower->has_taken_part) {
        follower->met_stranger = false;
        try_again(job, trouble);
        follower->met_stranger = true;
        return;
    }
    console_say(&job->console, "cannot join at %s:%d: %s", target->host, target->port, trouble);
    job_conclude(job, follower->has_taken_part ? EXIT_FAILURE : EXIT_WRONG_SETTING);
}

static void meet_other_token(struct job *job) {
    if (!job->follower->other_token_ns)
        job->follower->other_token_ns = clock_now_ns();
    meet_stranger(job, OTHER_TOKEN);
}

static void on_keyed(struct peer *peer) {
    struct job *job = peer->owner;
    const struct plan *plan = job->plan;
    struct join join = {.instance = job->coordinator ? job->seat.job_instance : 0,
                        .node_rank = plan->placement.node_rank,
                        .workers = plan->workers,
                        .leads_machine = plan->placement.local_rank == 0,
                        .arguments = arguments_hash(plan)};
    snprintf(join.host, sizeof join.host, "%.*s", HOST_BYTES - 1, plan->request->hardware->host);
    memcpy(join.job_id, plan->placement.job_id, sizeof join.job_id);
    struct buffer message = {0};
    buffer_append(&message, &join, sizeof join);
    terms_describe(plan, &message);
    peer_send(peer, (struct wire_header){.kind = MESSAGE_JOIN}, message.data, message.size);
    buffer_free(&message);
}

static void on_message(struct peer *peer, const struct wire_message *message) {
    struct job *job = peer->owner;
    struct follower *follower = job->follower;
    follower->other_token_ns = 0;
    if (message->header.kind == MESSAGE_ACCEPTED) {
        follower->accepted = true;
        uv_tcp_getpeername(&peer->tcp, (struct sockaddr *)&follower->known,
                           &(int){sizeof follower->known});
        snprintf(job->master, sizeof job->master, "%s", peer_address(peer, false).text);
    } else if (message->header.kind == MESSAGE_LATER) {
        try_again(job, message->payload);
    } else if (message->header.kind == MESSAGE_STRANGER) {
        char *trouble = format_text("another job is there: %s", message->payload);
        meet_stranger(job, trouble);
        free(trouble);
    } else if (message->header.kind == MESSAGE_YOURSELF) {
        dialer_close(job);
    } else {
        follower_take_message(job, *message);
    }
}

static void on_end(struct peer *peer, enum peer_end end) {
    struct job *job = peer->owner;
    if (job->follower->accepted)
        follower_lose_coordinator(job, end == PEER_FORGED ? "a message from it did not verify"
                                                          : "its connection closed");
    else if (end == PEER_FORGED)
        meet_other_token(job);
    else if (end == PEER_FOREIGN)
        meet_stranger(job, "the port belongs to another program, or to another version of accel");
    else if (end == PEER_REFUSED && job->follower->has_taken_part)
        meet_stranger(job, "node 0 has gone");
    else
        try_again(job, end == PEER_REFUSED  ? "nothing listens there yet"
                       : end == PEER_CLOSED ? "the connection was closed"
                                            : "it cannot be reached");
}

static void dial(struct job *job, const struct sockaddr *address) {
    static const struct peer_calls calls = {on_keyed, on_message, on_end};
    job->follower->peer = peer_dial(&job->loop, address, job->follower->token.data, &calls, job);
    if (!job->follower->peer)
        try_again(job, "it cannot be reached");
}

static void on_looked_up(uv_getaddrinfo_t *lookup, int status, struct addrinfo *addresses) {
    struct job *job = lookup->data;
    struct follower *follower = job->follower;
    uv_freeaddrinfo(follower->addresses);
    follower->addresses = follower->next_address = addresses;
    if (follower->closed)
        return;
    if (status < 0 || !addresses)
        try_again(job, "its name does not resolve; an address will do");
    else
        try_next(job);
}

static void try_next(struct job *job) {
    struct follower *follower = job->follower;
    const struct addrinfo *address = follower->next_address;
    if (follower->has_taken_part) {
        dial(job, (const struct sockaddr *)&follower->known);
    } else if (address) {
        follower->next_address = address->ai_next;
        dial(job, address->ai_addr);
    } else {
        follower->next_target++;
        char port[16];
        snprintf(port, sizeof port, "%d", current_target(follower)->port);
        if (uv_getaddrinfo(&job->loop, &follower->lookup, on_looked_up,
                           current_target(follower)->host, port,
                           &(struct addrinfo){.ai_socktype = SOCK_STREAM}) < 0)
            try_again(job, "its name is not valid");
    }
}

void dialer_begin(struct job *job) {
    struct follower *follower = job->follower;
    follower->dialing_since_ns = clock_now_ns();
    follower->next_reminder_ns = 0;
    follower->rounds = 0;
    follower->met_stranger = false;
    snprintf(follower->trouble, sizeof follower->trouble, "it does not answer");
    uv_timer_start(&follower->rest, on_rested, 0, 0);
}

/* Under srun the other token may be another job's, on a port near ours, and then our node 0 may
 * only be late. That is less likely if the token file did not exist until now. */
static bool lacks_shared_token(const struct follower *follower, int64_t now) {
    int64_t patience = (follower->token_source == TOKEN_MADE ? 5 : 20) * NS_PER_S;
    return follower->token_source != TOKEN_GIVEN && follower->other_token_ns &&
           now - follower->other_token_ns >= patience;
}

void dialer_tick(struct job *job) {
    struct follower *follower = job->follower;
    const struct endpoint *target = (const struct endpoint *)follower->targets.data;
    int64_t now = clock_now_ns();
    if (follower->peer && now - follower->peer->heard_ns > HANDSHAKE_NS)
        try_again(job, "it does not answer");
    if (job->coordinator)
        return;
    if (lacks_shared_token(follower, now)) {
        console_say(&job->console, "cannot join at %s: " OTHER_TOKEN, target->host);
        job_conclude(job, EXIT_WRONG_SETTING);
    } else if (now - follower->dialing_since_ns >= time_setting(job, CLUSTER_JOIN_TIMEOUT)) {
        console_say(&job->console,
                    "giving up on node 0 at %s:%d: %s, and cluster.join_timeout has passed",
                    target->host, target->port, follower->trouble);
        job_conclude(job, EXIT_FAILURE);
    } else if (reminder_is_due(follower->dialing_since_ns, &follower->next_reminder_ns)) {
        console_say(&job->console, "waiting for node 0 at %s:%d: %s", target->host, target->port,
                    follower->trouble);
    }
}

void dialer_close(struct job *job) {
    struct follower *follower = job->follower;
    if (follower->closed)
        return;
    follower->closed = true;
    dialer_hang_up(job);
    uv_close((uv_handle_t *)&follower->rest, NULL);
}
