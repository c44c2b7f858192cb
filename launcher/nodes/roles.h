/* The two roles, as the files of this folder share them. */
#pragma once

#include "config/base/clock.h"
#include "launcher/net/token.h"
#include "launcher/nodes/messages.h"
#include "launcher/nodes/nodes.h"
#include "launcher/policy/roster.h"

/* For a connection to prove itself. */
#define HANDSHAKE_NS (5 * NS_PER_S)
/* Instead of cluster.peer_timeout, once the user will wait no longer. */
#define IMPATIENT_NS (3 * NS_PER_S)

/* Where a member is in the current attempt. */
struct standing {
    bool swept, diagnosed, excused, suspected;
    uint64_t output_bytes;
};

struct coordinator {
    uv_tcp_t listener;
    struct buffer token, terms;
    struct roster roster;
    struct peer **strangers; /* a ring, in which the newest pushes out the oldest */
    int stranger_room, next_stranger;

    bool gathering, has_started;
    int to_refuse; /* nodes, if node 0 cannot start */
    int told_of_arguments;
    enum token_source token_source;
    int64_t first_other_token_ns, last_other_token_ns; /* of a series of tries; or 0 */
    int64_t gathering_since_ns, last_join_ns, next_reminder_ns, next_ping_ns, last_tick_ns;

    struct standing *standings; /* per member */
    int unswept, undiagnosed, unfenced;
    struct buffer fence;
};

struct follower {
    struct buffer token;
    struct buffer targets; /* of struct endpoint: where node 0 may be */
    size_t next_target;
    uv_getaddrinfo_t lookup;
    bool closed;
    struct addrinfo *addresses, *next_address;
    uv_timer_t rest;
    int rounds;
    enum token_source token_source;
    struct peer *peer;
    struct sockaddr_storage known; /* node 0's address, once it has accepted us */
    char trouble[512];             /* why the last try failed */
    int64_t other_token_ns;        /* when one was first met; or 0 */
    int64_t dialing_since_ns, next_reminder_ns, last_tick_ns;

    bool accepted, met_stranger, has_taken_part, impatient;
    bool has_spoken;            /* since the last tick */
    int64_t first_interrupt_ns; /* or 0 */
    struct buffer past;         /* of struct event: those of this attempt */
};

static inline int64_t time_setting(const struct job *job, enum setting_id id) {
    return ns_from_seconds(settings_real(job->settings, id));
}

static inline bool is_elastic(const struct job *job) {
    return job->plan->placement.least_nodes < job->plan->placement.most_nodes;
}

/* nodes.c */
/* Whether this process has been standing still, so that others' silence proves nothing yet. */
bool has_overslept(const struct job *job, int64_t *last_tick_ns);
/* Whether it is time to say again who is missing. The gaps grow. */
bool reminder_is_due(int64_t since_ns, int64_t *next_ns);

/* discovery.c: under mpirun. Node 0 gives its port; all get where it may be reached. */
int discovery_share(const struct placement *placement, int port, struct buffer *targets,
                    struct fault *fault);

/* admission.c */
void admission_open(struct job *job, int listener_fd);
void admission_tick(struct job *job);
void admission_close(struct job *job);
void admission_gather(struct job *job);

/* relay.c */
/* False if it makes no sense. */
bool relay_take_message(struct job *job, int member, struct wire_message message);
void relay_lose(struct job *job, int member, const char *how);
void relay_tick(struct job *job);

/* dialer.c */
void dialer_begin(struct job *job);
void dialer_tick(struct job *job);
void dialer_hang_up(struct job *job);
void dialer_close(struct job *job);

/* follower.c */
void follower_take_message(struct job *job, struct wire_message message);
void follower_lose_coordinator(struct job *job, const char *how);
void follower_tick(struct job *job);
