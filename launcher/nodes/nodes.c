/* Which role this launcher has. */
#include <errno.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>

#include "launcher/nodes/roles.h"

#define FIRST_REMINDER_NS (2 * NS_PER_S)

bool has_overslept(const struct job *job, int64_t *last_tick_ns) {
    int64_t now = clock_now_ns(), gap = now - *last_tick_ns;
    *last_tick_ns = now;
    return gap > NS_PER_S || gap > time_setting(job, CLUSTER_PEER_TIMEOUT) / 2;
}

bool reminder_is_due(int64_t since_ns, int64_t *next_ns) {
    int64_t waited = clock_now_ns() - since_ns;
    if (waited < FIRST_REMINDER_NS || waited < *next_ns)
        return false;
    *next_ns = 4 * waited;
    return true;
}

/* Returns a descriptor, or -1 with errno set. */
static int listen_at(const struct placement *placement, struct endpoint *endpoint) {
    int fd = endpoint_listen(endpoint);
    for (int tried = 1; fd < 0 && errno == EADDRINUSE && tried < placement->ports; tried++) {
        endpoint->port++;
        fd = endpoint_listen(endpoint);
    }
    return fd;
}

static int list_targets(const struct placement *placement, int own_port, struct buffer *targets,
                        struct fault *fault) {
    if (placement->ports == 0)
        return discovery_share(placement, own_port, targets, fault);
    struct endpoint target = placement->rendezvous;
    for (int i = 0; i < placement->ports; i++, target.port++)
        buffer_append(targets, &target, sizeof target);
    return 0;
}

static void become_follower(struct job *job, const struct buffer *token, struct buffer *targets) {
    struct follower *follower = job->follower = allocate(1, sizeof *follower);
    buffer_puts(&follower->token, token->data);
    follower->targets = *targets;
    *targets = (struct buffer){0};
    uv_timer_init(&job->loop, &follower->rest);
    follower->rest.data = follower->lookup.data = job;
    job->following = !job->coordinator;
    dialer_begin(job);
}

static int take_role(struct job *job, const struct buffer *token, struct fault *fault) {
    const struct placement *placement = &job->plan->placement;
    bool by_hand = placement->starter == STARTED_BY_HAND;
    bool named_here =
        by_hand && placement->node_rank <= 0 && endpoint_is_here(&placement->rendezvous);
    struct endpoint endpoint = placement->rendezvous;
    int fd = -1;
    if (placement->node_rank == 0 || named_here) {
        fd = listen_at(placement, &endpoint);
        /* By hand, a port that is taken is most likely another of our launchers'. */
        if (fd < 0 && (errno != EADDRINUSE || !by_hand))
            return fail(fault, "node 0 cannot listen on port %d: %s", endpoint.port,
                        strerror(errno));
    }
    if (fd >= 0) {
        job->coordinator = allocate(1, sizeof *job->coordinator);
        buffer_puts(&job->coordinator->token, token->data);
        admission_open(job, fd);
    }
    struct buffer targets = {0};
    int result = list_targets(placement, endpoint.port, &targets, fault);
    /* A node 0 that the address does not name is behind a forwarded port, or is a second node 0.
     * Dialing tells which. */
    if (result == 0 && (fd < 0 || (by_hand && !named_here)))
        become_follower(job, token, &targets);
    buffer_free(&targets);
    return result;
}

int nodes_open(struct job *job, struct fault *fault) {
    struct buffer token = {0};
    int source = token_load(job->settings, &token, fault), result = -1;
    if (source >= 0) {
        randombytes_buf(&job->seat.job_instance, sizeof job->seat.job_instance);
        result = take_role(job, &token, fault);
    }
    if (job->coordinator)
        job->coordinator->token_source = (enum token_source)source;
    if (job->follower)
        job->follower->token_source = (enum token_source)source;
    buffer_free(&token);
    return result;
}

void nodes_tick(struct job *job) {
    if (job->coordinator && job->status < 0)
        admission_tick(job);
    if (job->follower && job->status < 0)
        follower_tick(job);
}

void nodes_close(struct job *job) {
    if (job->coordinator)
        admission_close(job);
    if (job->follower)
        dialer_close(job);
}

void nodes_free(struct job *job) {
    struct coordinator *coordinator = job->coordinator;
    struct follower *follower = job->follower;
    if (coordinator) {
        buffer_free(&coordinator->token);
        buffer_free(&coordinator->terms);
        buffer_free(&coordinator->fence);
        roster_free(&coordinator->roster);
        free((void *)coordinator->strangers);
        free(coordinator->standings);
    }
    if (follower) {
        buffer_free(&follower->token);
        buffer_free(&follower->targets);
        buffer_free(&follower->past);
        uv_freeaddrinfo(follower->addresses);
    }
    free(coordinator);
    free(follower);
}
