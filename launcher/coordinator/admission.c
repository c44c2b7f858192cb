#include "launcher/coordinator/admission.h"

#include <string.h>

#include "launcher/coordinator/effects.h"
#include "launcher/coordinator/reports.h"
#include "launcher/coordinator/speech.h"
#include "launcher/coordinator/survey.h"
#include "launcher/protocol/joining.h"

#define OTHER_TOKEN_NS (3 * NS_PER_S)

struct admission {
    uv_tcp_t listener;
    struct buffer shared_settings;
    struct peer **strangers; /* a ring, in which the newest pushes out the oldest */
    int stranger_room, next_stranger;
    int refused; /* nodes, if this launcher cannot start */
    bool told_of_arguments;
    int64_t opened_ns, last_tick_ns;
    int64_t first_other_token_ns, last_other_token_ns; /* of a series of tries; or 0 */
};

/* A peer that is not yet a member holds its place in the ring, as a number below -1. */
static void forget_stranger(struct admission *admission, struct peer *peer) {
    admission->strangers[-2 - peer->member] = NULL;
    peer->member = -1;
}

static void drop_stranger(struct admission *admission, int place) {
    peer_close(admission->strangers[place]);
    admission->strangers[place] = NULL;
}

static void turn_away(struct coordinator *coordinator, struct peer *peer, enum message_kind kind,
                      const char *why) {
    struct message reason = message_with_text(kind, why);
    message_send(peer, &reason);
    if (kind == COMMAND_SAY)
        message_send(peer, &(struct message){.kind = COMMAND_VERDICT,
                                             .body.verdict.status = EXIT_WRONG_SETTING});
    forget_stranger(coordinator->admission, peer);
    peer_close(peer);
}

static void give_up(struct coordinator *coordinator) {
    effects_of(coordinator, (struct event){.kind = EVENT_GAVE_UP, .code = EXIT_WRONG_SETTING});
}

static void refuse(struct coordinator *coordinator, struct peer *peer, const char *why) {
    bool has_started = coordinator->membership.has_started;
    turn_away(coordinator, peer, COMMAND_SAY, why);
    say(coordinator, "warning", "%s%s", why, has_started ? "; the job goes on without it" : "");
    if (!has_started)
        give_up(coordinator);
}

static const char *own_host(const struct coordinator *coordinator) {
    return coordinator->setup.self.applicant.host;
}

static int compare_settings(const struct coordinator *coordinator, const char *who,
                            const char *theirs, struct fault *fault) {
    for (const char *ours = buffer_text(&coordinator->admission->shared_settings);
         *ours || *theirs;) {
        int our_size = (int)strcspn(ours, "\n"), their_size = (int)strcspn(theirs, "\n");
        if (our_size != their_size || memcmp(ours, theirs, (size_t)our_size) != 0)
            return fail(fault, "the nodes disagree: %s has %.*s, but %s has %.*s",
                        own_host(coordinator), our_size, ours, who, their_size, theirs);
        ours += our_size + (ours[our_size] != '\0');
        theirs += their_size + (theirs[their_size] != '\0');
    }
    return 0;
}

void admission_welcome(struct coordinator *coordinator, int member) {
    const struct lease *lease = &coordinator->office->lease;
    command(
        coordinator, member,
        (struct message){.kind = COMMAND_ACCEPTED, .body.office = {lease->term, lease->instance}});
    if (coordinator->has_no_console)
        command(coordinator, member, (struct message){.kind = COMMAND_MUTE});
}

static void admit(struct coordinator *coordinator, struct peer *peer,
                  const struct applicant *applicant, const char *who) {
    struct membership *membership = &coordinator->membership;
    const struct roster *roster = &membership->roster;
    int member = membership_join(membership, applicant, coordinator_now(coordinator));
    struct fault why;
    if (member >= 0) {
        forget_stranger(coordinator->admission, peer);
        peer->member = member;
        coordinator->peers[member] = peer;
        admission_welcome(coordinator, member);
        survey_introduce_folder(coordinator, member);
        effects_carry_out(coordinator);
    } else if (member == ROSTER_FULL) {
        fault_set(&why, "the job has all of its %d nodes, and %d spares", roster->most,
                  MOST_SPARES);
        turn_away(coordinator, peer, COMMAND_LATER, why.text);
    } else {
        int holder = roster->claims[applicant->node_rank];
        fault_set(&why, "%s and %s are both node %d", roster->members[holder].is.host, who,
                  applicant->node_rank);
        /* The holder may be that same machine's last launcher, whose loss we have yet to notice. */
        if (membership->has_started && holder > 0)
            turn_away(coordinator, peer, COMMAND_LATER, why.text);
        else
            refuse(coordinator, peer, why.text);
    }
}

static bool is_in_range(const struct applicant *applicant, int node_ranks) {
    return applicant->workers >= 1 && applicant->workers <= applicant->most_workers &&
           applicant->most_workers <= MOST_WORKERS && applicant->node_rank >= ANY_NODE_RANK &&
           applicant->node_rank < node_ranks;
}

static void consider(struct coordinator *coordinator, struct peer *peer, struct join join,
                     const char *their_settings) {
    struct admission *admission = coordinator->admission;
    const struct join *self = &coordinator->setup.self;
    int most = coordinator->membership.roster.most;
    join.applicant.host[HOST_BYTES - 1] = join.job_id[sizeof join.job_id - 1] = '\0';
    char *who = format_text("%s (%s)", join.applicant.host, peer_address(peer, false).text);
    struct fault why;
    if (join.applicant.id == self->applicant.id) {
        turn_away(coordinator, peer, COMMAND_YOURSELF, "");
    } else if (strcmp(join.job_id, self->job_id) != 0) {
        fault_set(&why, "it runs \"%s\", and this is \"%s\"", self->job_id, join.job_id);
        turn_away(coordinator, peer, COMMAND_STRANGER, why.text);
    } else if (coordinator->setup.refuses_all) {
        turn_away(coordinator, peer, COMMAND_SAY, "node 0 could not start");
        if (++admission->refused == most - 1)
            give_up(coordinator);
    } else if (compare_settings(coordinator, who, their_settings, &why) < 0) {
        refuse(coordinator, peer, why.text);
    } else if (!is_in_range(&join.applicant, most)) {
        turn_away(coordinator, peer, COMMAND_STRANGER, "that request to join is out of range");
    } else {
        if (join.arguments != self->arguments && !admission->told_of_arguments)
            say(coordinator, "warning",
                "%s gives the program other arguments than %s does; the result is sound only if "
                "both have the same data and model",
                who, own_host(coordinator));
        admission->told_of_arguments |= join.arguments != self->arguments;
        admit(coordinator, peer, &join.applicant, who);
    }
    free(who);
}

static void lose(struct coordinator *coordinator, int member, enum loss how) {
    hang_up_on(coordinator, member);
    if (!coordinator->membership.roster.members[member].present)
        return;
    membership_lose(&coordinator->membership, member, how, coordinator_now(coordinator));
    effects_carry_out(coordinator);
}

static void on_message(struct peer *peer, const struct wire_message *frame) {
    struct coordinator *coordinator = peer->owner;
    struct message message;
    bool is_sound = message_decode(frame, &message);
    if (peer->member >= 0) {
        if (!is_sound || !reports_take(coordinator, peer->member, &message))
            lose(coordinator, peer->member, LOST_SENSELESS);
    } else if (coordinator->has_left) {
        turn_away(coordinator, peer, COMMAND_LATER, "its coordinator has just left office");
    } else if (is_sound && message.kind == REPORT_JOIN) {
        consider(coordinator, peer, message.body.join, message.data);
    } else {
        turn_away(coordinator, peer, COMMAND_STRANGER, "that was no request to join");
    }
}

static void meet_other_token(struct coordinator *coordinator) {
    struct admission *admission = coordinator->admission;
    int64_t now = clock_now_ns();
    if (!coordinator->membership.has_started && !admission->first_other_token_ns)
        say(coordinator, "warning", "a launcher that has another token has been turned away");
    if (!admission->first_other_token_ns ||
        now - admission->last_other_token_ns > OTHER_TOKEN_NS / 2)
        admission->first_other_token_ns = now;
    admission->last_other_token_ns = now;
}

/* One launcher with another token may be a stray, which must not end a job. It takes one that keeps
 * coming back, as under srun, or a token file that did not exist until now, as in a new container.
 */
static bool lacks_shared_token(const struct coordinator *coordinator, int64_t now) {
    const struct admission *admission = coordinator->admission;
    const struct membership *membership = &coordinator->membership;
    enum token_source source = coordinator->setup.token_source;
    if (source == TOKEN_GIVEN || !admission->first_other_token_ns || membership->has_started ||
        membership->roster.present > 1 || membership->policy.least == 1)
        return false;
    int64_t until = source == TOKEN_MADE ? now : admission->last_other_token_ns;
    return until - admission->first_other_token_ns >= OTHER_TOKEN_NS;
}

static void on_end(struct peer *peer, enum peer_end end) {
    struct coordinator *coordinator = peer->owner;
    if (peer->member >= 0) {
        lose(coordinator, peer->member, end == PEER_FORGED ? LOST_FORGED : LOST_CLOSED);
        return;
    }
    if (end == PEER_FORGED)
        meet_other_token(coordinator);
    forget_stranger(coordinator->admission, peer);
}

static void on_connection(uv_stream_t *listener, int status) {
    static const struct peer_calls calls = {.on_message = on_message, .on_end = on_end};
    struct coordinator *coordinator = listener->data;
    struct admission *admission = coordinator->admission;
    struct peer *peer =
        status < 0 ? NULL : peer_accept(listener, coordinator->setup.token, &calls, coordinator);
    if (!peer)
        return;
    int place = admission->next_stranger;
    admission->next_stranger = (place + 1) % admission->stranger_room;
    drop_stranger(admission, place);
    admission->strangers[place] = peer;
    peer->member = -2 - place;
}

void admission_open(struct coordinator *coordinator) {
    if (coordinator->setup.listener_fd < 0)
        return;
    struct admission *admission = coordinator->admission = allocate(1, sizeof *admission);
    join_list_settings(coordinator->setup.plan, &admission->shared_settings);
    admission->opened_ns = admission->last_tick_ns = clock_now_ns();
    admission->stranger_room = coordinator->membership.roster.most + MOST_STRANGERS;
    admission->strangers =
        (struct peer **)allocate((size_t)admission->stranger_room, sizeof(struct peer *));
    uv_tcp_init(coordinator->setup.services->loop, &admission->listener);
    admission->listener.data = coordinator;
    uv_tcp_open(&admission->listener, coordinator->setup.listener_fd);
    uv_listen((uv_stream_t *)&admission->listener, SOMAXCONN, on_connection);
}

void admission_tick(struct coordinator *coordinator) {
    struct admission *admission = coordinator->admission;
    if (!admission || coordinator_is_decided(coordinator))
        return;
    int64_t now = clock_now_ns();
    bool fair = !has_overslept(&admission->last_tick_ns, HANDSHAKE_NS, now);
    for (int place = 0; fair && place < admission->stranger_room; place++)
        if (admission->strangers[place] &&
            now - admission->strangers[place]->heard_ns > HANDSHAKE_NS)
            drop_stranger(admission, place);
    if (coordinator->setup.refuses_all && now - admission->opened_ns > HANDSHAKE_NS) {
        give_up(coordinator);
    } else if (lacks_shared_token(coordinator, now)) {
        say(coordinator, "note", "giving up, since the machines share no token; " TOKEN_ADVICE);
        give_up(coordinator);
    }
}

static void free_admission(uv_handle_t *listener) {
    free(listener);
}

void admission_close(struct coordinator *coordinator) {
    struct admission *admission = coordinator->admission;
    if (!admission)
        return;
    for (int place = 0; place < admission->stranger_room; place++)
        drop_stranger(admission, place);
    free((void *)admission->strangers);
    buffer_free(&admission->shared_settings);
    uv_close((uv_handle_t *)&admission->listener, free_admission);
    coordinator->admission = NULL;
}
