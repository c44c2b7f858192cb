/* Node 0's side of who is in the job: taking nodes in, waiting for enough, and noticing their loss.
 *
 * Until the first attempt starts, a node of this job that cannot fit fails all of them, since
 * somebody has made a mistake and is watching. After that, nothing that connects can harm the run.
 */
#include <stdlib.h>
#include <string.h>

#include "launcher/nodes/roles.h"
#include "launcher/report/report.h"

#define SUSPECT_AFTER_NS (5 * NS_PER_S)
#define OTHER_TOKEN_NS (3 * NS_PER_S)

/* A peer that is not yet a member holds its place in the ring, as a number below -1. */
static void forget_stranger(struct coordinator *coordinator, struct peer *peer) {
    coordinator->strangers[-2 - peer->member] = NULL;
    peer->member = -1;
}

static void turn_away(struct coordinator *coordinator, struct peer *peer, enum message_kind kind,
                      const char *why) {
    peer_send(peer, (struct wire_header){.kind = kind}, why, strlen(why));
    if (kind == MESSAGE_SAY)
        peer_send(peer, (struct wire_header){.kind = MESSAGE_VERDICT, .code = EXIT_WRONG_SETTING},
                  NULL, 0);
    forget_stranger(coordinator, peer);
    peer_close(peer);
}

static void give_up(struct job *job, int status) {
    job_supervise(job, (struct event){.kind = EVENT_GAVE_UP, .code = status});
}

static void refuse(struct job *job, struct peer *peer, const char *why) {
    turn_away(job->coordinator, peer, MESSAGE_SAY, why);
    records_say(job, "warning", "%s%s", why,
                job->coordinator->has_started ? "; the job goes on without it" : "");
    if (!job->coordinator->has_started)
        give_up(job, EXIT_WRONG_SETTING);
}

void coordinator_refuse_all(struct job *job) {
    job->coordinator->to_refuse = job->coordinator->roster.most - 1;
}

static void start_attempt(struct job *job) {
    struct coordinator *coordinator = job->coordinator;
    struct roster *roster = &coordinator->roster;
    if (job->follower)
        dialer_close(job);
    coordinator->gathering = false;
    roster_arrange(roster);
    if (roster->world != job->seat.world || !coordinator->has_started)
        records_say(job, "note", "starting %d worker%s on %d machine%s", roster->world,
                    plural((uint64_t)roster->world), roster->machines,
                    plural((uint64_t)roster->machines));
    coordinator->has_started = true;
    job->seat.world = roster->world;
    job->seat.machines = roster->machines;
    job->seat.places = roster->count;
    job->seat.log_number = records_free_log_number(job);
    job_supervise(job, (struct event){EVENT_GATHERED, job->plan->workers, roster->world, 0});
}

static void say_who_is_missing(struct job *job, const char *before, const char *after) {
    const struct roster *roster = &job->coordinator->roster;
    struct buffer missing = {0};
    roster_describe_missing(roster, &missing);
    records_say(job, "note", "%s %s (%d of %d are here)%s", before, buffer_text(&missing),
                roster->present, roster->most, after);
    buffer_free(&missing);
}

/* One launcher with another token may be a stray, which must not end a job. It takes one that keeps
 * coming back, as under srun, or a token file that did not exist until now, as in a new container.
 */
static bool lacks_shared_token(const struct coordinator *coordinator, int64_t now) {
    if (coordinator->token_source == TOKEN_GIVEN || !coordinator->first_other_token_ns ||
        coordinator->has_started || coordinator->roster.present > 1 ||
        coordinator->roster.least == 1)
        return false;
    int64_t until =
        coordinator->token_source == TOKEN_MADE ? now : coordinator->last_other_token_ns;
    return until - coordinator->first_other_token_ns >= OTHER_TOKEN_NS;
}

static void review_gathering(struct job *job) {
    struct coordinator *coordinator = job->coordinator;
    const struct roster *roster = &coordinator->roster;
    if (!coordinator->gathering)
        return;
    int64_t now = clock_now_ns();
    if (coordinator->to_refuse > 0) {
        if (now - coordinator->gathering_since_ns > HANDSHAKE_NS)
            give_up(job, EXIT_WRONG_SETTING);
        return;
    }
    if (lacks_shared_token(coordinator, now)) {
        coordinator->gathering = false;
        records_say(job, "note", "giving up, since the machines share no token; " TOKEN_ADVICE);
        give_up(job, EXIT_WRONG_SETTING);
        return;
    }
    bool overdue = now - coordinator->gathering_since_ns >= time_setting(job, CLUSTER_JOIN_TIMEOUT);
    /* The first start waits a little for the rest, since not every program can take them in later.
     */
    enum setting_id last_call = settings_has_number(job->settings, CLUSTER_LAST_CALL)
                                    ? CLUSTER_LAST_CALL
                                    : CLUSTER_PEER_TIMEOUT;
    bool last_call_over = coordinator->has_started || overdue ||
                          now - coordinator->last_join_ns >= time_setting(job, last_call);
    /* srun and mpirun do not start a task again, and only an elastic job's nodes come back. */
    bool hopeless = coordinator->has_started && job->plan->placement.starter != STARTED_BY_HAND &&
                    !is_elastic(job);
    if (roster->present == roster->most || (roster->present >= roster->least && last_call_over)) {
        start_attempt(job);
    } else if (overdue || hopeless) {
        coordinator->gathering = false;
        say_who_is_missing(job, "giving up on",
                           hopeless ? "; --nodes MIN:MAX lets a job go on with fewer"
                                    : "; cluster.join_timeout has passed");
        give_up(job, EXIT_FAILURE);
    } else if (reminder_is_due(coordinator->gathering_since_ns, &coordinator->next_reminder_ns)) {
        say_who_is_missing(job, "waiting for", "");
    }
}

void admission_gather(struct job *job) {
    struct coordinator *coordinator = job->coordinator;
    coordinator->gathering = true;
    coordinator->gathering_since_ns = coordinator->last_join_ns = clock_now_ns();
    coordinator->next_reminder_ns = 0;
    review_gathering(job);
}

static int compare_terms(const struct coordinator *coordinator, const char *who, const char *theirs,
                         struct fault *fault) {
    for (const char *ours = buffer_text(&coordinator->terms); *ours || *theirs;) {
        int our_size = (int)strcspn(ours, "\n"), their_size = (int)strcspn(theirs, "\n");
        if (our_size != their_size || memcmp(ours, theirs, (size_t)our_size) != 0)
            return fail(fault, "the nodes disagree: %s has %.*s, but %s has %.*s",
                        coordinator->roster.members[0].host, our_size, ours, who, their_size,
                        theirs);
        ours += our_size + (ours[our_size] != '\0');
        theirs += their_size + (theirs[their_size] != '\0');
    }
    return 0;
}

static void welcome(struct job *job, struct peer *peer, int member, const char *who) {
    struct coordinator *coordinator = job->coordinator;
    forget_stranger(coordinator, peer);
    peer->member = member;
    coordinator->standings[member] = (struct standing){0};
    coordinator->last_join_ns = clock_now_ns();
    peer_send(peer, (struct wire_header){.kind = MESSAGE_ACCEPTED}, NULL, 0);
    if (job->attempt.active) {
        records_say(job, "note", "%s has joined, and is taken in at the next %s", who,
                    job->uses_runtime ? "step boundary" : "restart");
        job_supervise(job, (struct event){.kind = EVENT_NODE_WAITS});
    } else if (coordinator->roster.present == coordinator->roster.most ||
               coordinator->has_started) {
        review_gathering(job);
    }
}

static void seat(struct job *job, struct peer *peer, const struct join *join, const char *who) {
    struct coordinator *coordinator = job->coordinator;
    struct roster *roster = &coordinator->roster;
    struct member member = {.node_rank = join->node_rank,
                            .workers = join->workers,
                            .leads_machine = join->leads_machine,
                            .peer = peer};
    memcpy(member.host, join->host, sizeof member.host);
    int number = roster_join(roster, &member);
    struct fault why;
    if (number >= 0) {
        welcome(job, peer, number, who);
    } else if (number == ROSTER_FULL) {
        fault_set(&why, "the job has all of its %d nodes", roster->most);
        turn_away(coordinator, peer, MESSAGE_LATER, why.text);
    } else {
        fault_set(&why, "%s and %s are both node %d",
                  roster->members[roster->claims[join->node_rank]].host, who, join->node_rank);
        /* The holder may be that same machine's last launcher, whose loss we have yet to notice. */
        if (coordinator->has_started && join->node_rank > 0)
            turn_away(coordinator, peer, MESSAGE_LATER, why.text);
        else
            refuse(job, peer, why.text);
    }
}

static void consider(struct job *job, struct peer *peer, struct wire_message message) {
    struct coordinator *coordinator = job->coordinator;
    struct join join;
    if (message.header.kind != MESSAGE_JOIN || !message_take(&message, &join, sizeof join)) {
        turn_away(coordinator, peer, MESSAGE_STRANGER, "that was no request to join");
        return;
    }
    join.host[sizeof join.host - 1] = join.job_id[sizeof join.job_id - 1] = '\0';
    char *who = format_text("%s (%s)", join.host, peer_address(peer, false).text);
    struct fault why;
    if (join.instance == job->seat.job_instance) {
        turn_away(coordinator, peer, MESSAGE_YOURSELF, "");
    } else if (strcmp(join.job_id, job->plan->placement.job_id) != 0) {
        fault_set(&why, "it runs \"%s\", and this is \"%s\"", job->plan->placement.job_id,
                  join.job_id);
        turn_away(coordinator, peer, MESSAGE_STRANGER, why.text);
    } else if (coordinator->to_refuse > 0) {
        turn_away(coordinator, peer, MESSAGE_SAY, "node 0 could not start");
        if (--coordinator->to_refuse == 0)
            give_up(job, EXIT_WRONG_SETTING);
    } else if (compare_terms(coordinator, who, message.payload, &why) < 0) {
        refuse(job, peer, why.text);
    } else if (join.workers < 1 || join.workers > MOST_WORKERS || join.node_rank < ANY_NODE_RANK ||
               join.node_rank >= coordinator->roster.most) {
        turn_away(coordinator, peer, MESSAGE_STRANGER, "that request to join is out of range");
    } else {
        if (join.arguments != arguments_hash(job->plan) && !coordinator->told_of_arguments++)
            records_say(job, "warning",
                        "%s gives the program other arguments than %s does; the result is sound "
                        "only if both have the same data and model",
                        who, coordinator->roster.members[0].host);
        seat(job, peer, &join, who);
    }
    free(who);
}

static void lose(struct job *job, int number, const char *how) {
    struct roster *roster = &job->coordinator->roster;
    struct member *member = &roster->members[number];
    peer_close(member->peer);
    roster_leave(roster, number);
    if (member->taking_part)
        relay_lose(job, number, how);
    else
        records_say(job, "note", "%s has left: %s", member->host, how);
}

static void on_message(struct peer *peer, const struct wire_message *message) {
    struct job *job = peer->owner;
    if (peer->member < 0)
        consider(job, peer, *message);
    else if (!relay_take_message(job, peer->member, *message))
        lose(job, peer->member, "it sent a message that makes no sense");
}

static void meet_other_token(struct job *job) {
    struct coordinator *coordinator = job->coordinator;
    int64_t now = clock_now_ns();
    if (!coordinator->has_started && !coordinator->first_other_token_ns)
        records_say(job, "warning", "a launcher that has another token has been turned away");
    if (!coordinator->first_other_token_ns ||
        now - coordinator->last_other_token_ns > OTHER_TOKEN_NS / 2)
        coordinator->first_other_token_ns = now;
    coordinator->last_other_token_ns = now;
}

static void on_end(struct peer *peer, enum peer_end end) {
    struct job *job = peer->owner;
    if (peer->member < 0 && end == PEER_FORGED)
        meet_other_token(job);
    if (peer->member < 0)
        forget_stranger(job->coordinator, peer);
    else
        lose(job, peer->member,
             end == PEER_FORGED ? "a message from it did not verify" : "its connection closed");
}

static void drop_stranger(struct coordinator *coordinator, int place) {
    peer_close(coordinator->strangers[place]);
    coordinator->strangers[place] = NULL;
}

static void on_connection(uv_stream_t *listener, int status) {
    static const struct peer_calls calls = {.on_message = on_message, .on_end = on_end};
    struct job *job = listener->data;
    struct coordinator *coordinator = job->coordinator;
    struct peer *peer =
        status < 0 ? NULL : peer_accept(listener, coordinator->token.data, &calls, job);
    if (!peer)
        return;
    int place = coordinator->next_stranger;
    coordinator->next_stranger = (place + 1) % coordinator->stranger_room;
    drop_stranger(coordinator, place);
    coordinator->strangers[place] = peer;
    peer->member = -2 - place;
}

void admission_open(struct job *job, int listener_fd) {
    struct coordinator *coordinator = job->coordinator;
    const struct plan *plan = job->plan;
    int most = plan->placement.most_nodes;
    roster_init(&coordinator->roster, plan->placement.least_nodes, most);
    struct member self = {.node_rank = 0, .workers = plan->workers, .leads_machine = true};
    snprintf(self.host, sizeof self.host, "%.*s", HOST_BYTES - 1, plan->request->hardware->host);
    roster_join(&coordinator->roster, &self);
    terms_describe(plan, &coordinator->terms);
    coordinator->stranger_room = most + MOST_STRANGERS;
    coordinator->strangers =
        (struct peer **)allocate((size_t)coordinator->stranger_room, sizeof(struct peer *));
    coordinator->standings = allocate((size_t)most, sizeof *coordinator->standings);
    uv_tcp_init(&job->loop, &coordinator->listener);
    coordinator->listener.data = job;
    uv_tcp_open(&coordinator->listener, listener_fd);
    uv_listen((uv_stream_t *)&coordinator->listener, SOMAXCONN, on_connection);
}

static void check_silence(struct job *job, int number, int64_t now) {
    const struct member *member = &job->coordinator->roster.members[number];
    struct standing *standing = &job->coordinator->standings[number];
    int64_t silence = now - ((struct peer *)member->peer)->heard_ns;
    int64_t limit = time_setting(job, CLUSTER_PEER_TIMEOUT);
    char how[96];
    if (silence >= limit ||
        (job->supervisor.forced && job->stop_signal && silence >= IMPATIENT_NS)) {
        snprintf(how, sizeof how, "nothing was heard from it for %s", duration_text(silence).text);
        lose(job, number, how);
        return;
    }
    if (silence >= SUSPECT_AFTER_NS && !standing->suspected)
        records_say(job, "warning",
                    "nothing has been heard from %s for %s; at %s it counts as lost", member->host,
                    duration_text(silence).text, duration_text(limit).text);
    standing->suspected = silence >= SUSPECT_AFTER_NS;
}

void admission_tick(struct job *job) {
    struct coordinator *coordinator = job->coordinator;
    const struct roster *roster = &coordinator->roster;
    int64_t now = clock_now_ns();
    bool fair = !has_overslept(job, &coordinator->last_tick_ns),
         ping = now >= coordinator->next_ping_ns;
    if (ping)
        coordinator->next_ping_ns =
            now + (int64_t)min_u64(NS_PER_S, (uint64_t)time_setting(job, CLUSTER_PEER_TIMEOUT) / 8);
    for (int place = 0; fair && place < coordinator->stranger_room; place++)
        if (coordinator->strangers[place] &&
            now - coordinator->strangers[place]->heard_ns > HANDSHAKE_NS)
            drop_stranger(coordinator, place);
    for (int number = 1; job->status < 0 && number < roster->most; number++) {
        if (ping)
            peer_send(roster->members[number].peer, (struct wire_header){.kind = MESSAGE_PING},
                      NULL, 0);
        if (fair && roster->members[number].present)
            check_silence(job, number, now);
    }
    relay_tick(job);
    if (job->status < 0)
        review_gathering(job);
}

void admission_close(struct job *job) {
    struct coordinator *coordinator = job->coordinator;
    struct wire_header verdict = {.kind = MESSAGE_VERDICT,
                                  .code = job->status,
                                  .rank = report_is_resumable(job),
                                  .number = job->saved_step};
    for (int number = 1; number < coordinator->roster.most; number++) {
        struct member *member = &coordinator->roster.members[number];
        peer_send(member->peer, verdict, NULL, 0);
        peer_close(member->peer);
        member->peer = NULL;
    }
    for (int place = 0; place < coordinator->stranger_room; place++)
        drop_stranger(coordinator, place);
    uv_close((uv_handle_t *)&coordinator->listener, NULL);
}
