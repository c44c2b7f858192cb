/* Node 0's side of an attempt: actions go out to the machines that they concern, and events come
 * in. Whatever belongs to an earlier attempt, or to a rank that the sender does not hold, is not
 * heard. */
#include <stdlib.h>
#include <string.h>

#include "launcher/nodes/roles.h"

/* A machine that has been quiet this long may be why the job stands still. */
#define QUIET_NS NS_PER_S

static struct member *member_at(const struct job *job, int place) {
    const struct roster *roster = &job->coordinator->roster;
    return &roster->members[roster->order[place]];
}

static struct wire_header header_for(const struct job *job, enum message_kind kind) {
    return (struct wire_header){.kind = kind, .attempt = (uint32_t)job->attempt_number};
}

void coordinator_announce(struct job *job, const char *text) {
    const struct roster *roster = &job->coordinator->roster;
    for (int number = 1; !placement_shares_console(&job->plan->placement) && number < roster->most;
         number++)
        peer_send(roster->members[number].peer, header_for(job, MESSAGE_SAY), text, strlen(text));
}

/* Nearly always there is one stretch, so that a start costs each node the same however many. */
static void describe_places(struct job *job, struct buffer *stretches) {
    int places = job->seat.places;
    free(job->rank_counts);
    job->rank_counts = allocate((size_t)places, sizeof *job->rank_counts);
    struct stretch stretch = {0};
    for (int place = 0; place < places; place++) {
        stretch.workers = job->rank_counts[place] = member_at(job, place)->workers;
        stretch.places++;
        if (place + 1 == places || member_at(job, place + 1)->workers != stretch.workers) {
            buffer_append(stretches, &stretch, sizeof stretch);
            stretch.places = 0;
        }
    }
}

/* Those by which the other machines have reached this one; or loopback, if there are none. */
static struct interfaces find_interfaces(const struct job *job) {
    struct interfaces found = {""};
    struct address_text last = {""};
    bool one_machine = true;
    for (int place = 1; place < job->seat.places; place++) {
        const struct member *member = member_at(job, place);
        enum route route = route_of(member->peer);
        struct address_text own = peer_address(member->peer, true);
        if (route == ROUTE_NETWORK && strcmp(own.text, last.text) != 0) {
            interfaces_add(&found, &own);
            last = own;
        }
        one_machine &=
            route == ROUTE_OWN_ADDRESS ||
            (route == ROUTE_LOOPBACK && strcmp(member->host, member_at(job, 0)->host) == 0);
    }
    bool by_loopback = one_machine || endpoint_is_loopback(&job->plan->placement.rendezvous);
    return by_loopback ? (struct interfaces){"lo"} : found;
}

void coordinator_start_others(struct job *job) {
    struct coordinator *coordinator = job->coordinator;
    struct seat seat = job->seat;
    struct buffer message = {0};
    buffer_append(&message, &seat, sizeof seat);
    buffer_append(&message, job->default_folder.text, strlen(job->default_folder.text) + 1);
    job->interfaces = find_interfaces(job);
    buffer_append(&message, job->interfaces.names, strlen(job->interfaces.names) + 1);
    describe_places(job, &message);
    coordinator->unswept = coordinator->undiagnosed = coordinator->unfenced = seat.places;
    buffer_truncate(&coordinator->fence, 0);
    coordinator->standings[0] = (struct standing){0};
    for (seat.place = 1; seat.place < seat.places; seat.place++) {
        const struct member *member = member_at(job, seat.place);
        coordinator->standings[coordinator->roster.order[seat.place]] = (struct standing){0};
        for (int i = 0; i < member->workers; i++)
            memcpy(job->attempt.workers[member->first_rank + i].host, member->host, HOST_BYTES);
        seat.first = member->first_rank;
        seat.machine = member->machine;
        memcpy(must_have(message.data), &seat, sizeof seat);
        peer_send(member->peer, header_for(job, MESSAGE_START), message.data, message.size);
    }
    if (seat.places > 1)
        snprintf(job->master, sizeof job->master, "%s",
                 peer_address(member_at(job, seat.places - 1)->peer, true).text);
    buffer_free(&message);
}

void coordinator_relay(struct job *job, struct action action) {
    struct roster *roster = &job->coordinator->roster;
    struct wire_header header = header_for(job, MESSAGE_ACTION);
    header.rank = action.rank;
    header.code = action.code;
    header.number = action.kind;
    if (action.kind == ACTION_GATHER) {
        admission_gather(job);
    } else if (action.rank >= 0) {
        peer_send(roster->members[roster->holders[action.rank]].peer, header, NULL, 0);
    } else if (action.kind != ACTION_START) {
        for (int place = 1; place < roster->count; place++) {
            const struct member *member = member_at(job, place);
            peer_send(member->peer, header, job->attempt.health.blamed + member->first_rank,
                      action.kind == ACTION_DIAGNOSE ? (size_t)member->workers : 0);
        }
    }
    if (action.kind == ACTION_REPORT)
        roster_dismiss(roster);
}

void coordinator_take_event(struct job *job, int member, struct event event) {
    struct coordinator *coordinator = job->coordinator;
    struct standing *standing = &coordinator->standings[member];
    /* These two hold for the job only once they hold on every machine. */
    if (event.kind == EVENT_SWEPT || event.kind == EVENT_DIAGNOSED) {
        bool *done = event.kind == EVENT_SWEPT ? &standing->swept : &standing->diagnosed;
        int *left = event.kind == EVENT_SWEPT ? &coordinator->unswept : &coordinator->undiagnosed;
        *left -= !*done;
        *done = true;
        if (*left > 0)
            return;
    }
    if (event.kind == EVENT_RESCUED && event.code && member > 0)
        job->attempt.step_left_aside = event.step;
    job_supervise(job, event);
}

void coordinator_take_fence(struct job *job, const void *data, size_t size) {
    struct coordinator *coordinator = job->coordinator;
    struct buffer *all = &coordinator->fence;
    buffer_append(all, data, size);
    if (--coordinator->unfenced > 0)
        return;
    for (int place = 1; place < job->seat.places; place++)
        peer_send(member_at(job, place)->peer, header_for(job, MESSAGE_FENCE), all->data,
                  all->size);
    mpi_host_finish_fence(&job->mpi, buffer_text(all), all->size);
    buffer_truncate(all, 0);
    coordinator->unfenced = job->seat.places;
}

void coordinator_take_bootstrap(struct job *job, bool able, const void *id, size_t size) {
    struct bootstrap *all = &job->attempt.bootstrap_of_all;
    if (!job->attempt.active || bootstrap_add(all, able, id, size) != job->seat.places)
        return;
    struct wire_header header = header_for(job, MESSAGE_BOOTSTRAP);
    header.code = !all->vetoed;
    for (int place = 1; place < job->seat.places; place++)
        peer_send(member_at(job, place)->peer, header, all->id.data, all->id.size);
    links_finish_bootstrap(job, !all->vetoed, all->id.data, all->id.size);
}

static bool holds(const struct member *member, int rank) {
    return rank >= member->first_rank && rank - member->first_rank < member->workers;
}

static bool take_worker_event(struct job *job, int number, struct event event,
                              struct wire_message facts) {
    switch (event.kind) {
    case EVENT_CANNOT_START:
    case EVENT_EXITED:
    case EVENT_EXITED_FOR_PEER:
    case EVENT_JOINED:
    case EVENT_STATELESS:
    case EVENT_LEFT:
    case EVENT_FAILED:
    case EVENT_FAULTED:
    case EVENT_STOPPING:
    case EVENT_OFFER:
    case EVENT_RESCUED:
    case EVENT_SAVING:
    case EVENT_ABANDONED:
    case EVENT_KEEPER_LOST:
        if (!holds(&job->coordinator->roster.members[number], event.rank) ||
            !facts_unpack(job, event.rank, facts))
            return false;
        break;
    case EVENT_DIAGNOSED:
    case EVENT_SWEPT:
        break;
    default:
        return false;
    }
    coordinator_take_event(job, number, event);
    return true;
}

static bool take_samples(struct job *job, int number, struct wire_message message) {
    const struct member *member = &job->coordinator->roster.members[number];
    struct standing *standing = &job->coordinator->standings[number];
    standing->excused = message.header.code != 0;
    standing->output_bytes = message.header.number;
    return message_take(&message, job->attempt.samples + member->first_rank,
                        (size_t)member->workers * sizeof(struct sample));
}

static void repeat(struct job *job, const struct member *member, struct wire_message message) {
    size_t kind_size = strlen(message.payload);
    if (kind_size < message.size)
        records_say(job, message.payload, "on %s: %s", member->host,
                    message.payload + kind_size + 1);
}

bool relay_take_message(struct job *job, int number, struct wire_message message) {
    const struct member *member = &job->coordinator->roster.members[number];
    enum message_kind kind = message.header.kind;
    struct event event = {0};
    if (kind == MESSAGE_EVENT && !message_take(&message, &event, sizeof event))
        return false;
    if (kind == MESSAGE_EVENT &&
        (event.kind == EVENT_RELAYED_SIGNAL || event.kind == EVENT_WARNING)) {
        job_supervise(job, event);
        return true;
    }
    if (kind == MESSAGE_SAY)
        repeat(job, member, message);
    if (!member->taking_part || message.header.attempt != (uint32_t)job->attempt_number)
        return true;
    if (kind == MESSAGE_FENCE)
        coordinator_take_fence(job, message.payload, message.size);
    if (kind == MESSAGE_BOOTSTRAP)
        coordinator_take_bootstrap(job, message.header.code, message.payload, message.size);
    if (kind == MESSAGE_STACKS)
        control_take_stacks(job, message.payload);
    if (kind == MESSAGE_FACTS)
        return holds(member, message.header.rank) &&
               facts_unpack(job, message.header.rank, message);
    if (kind == MESSAGE_SAMPLES)
        return take_samples(job, number, message);
    return kind != MESSAGE_EVENT || take_worker_event(job, number, event, message);
}

void relay_lose(struct job *job, int number, const char *how) {
    struct attempt *attempt = &job->attempt;
    const struct member *member = &job->coordinator->roster.members[number];
    int first = member->first_rank, last = first + member->workers - 1,
        attempt_number = job->attempt_number;
    char *words =
        first == last
            ? format_text("%s, with rank %d, was lost: %s", member->host, first, how)
            : format_text("%s, with ranks %d-%d, was lost: %s", member->host, first, last, how);
    if (supervisor_is_calm(&job->supervisor)) {
        free(attempt->lost_node);
        attempt->lost_node = format_text("%s", words);
    }
    for (int rank = first; rank <= last; rank++) {
        attempt->workers[rank].exited = true;
        attempt->samples[rank].presence = RANK_GONE;
    }
    job->coordinator->standings[number].excused = false;
    records_say(job, "warning", "%s", words);
    free(words);
    job_supervise(job, (struct event){EVENT_NODE_LOST, first, member->workers, 0});
    /* Any of these may end the attempt. */
    if (job->attempt_number == attempt_number)
        coordinator_take_event(job, number, (struct event){.kind = EVENT_DIAGNOSED});
    if (job->attempt_number == attempt_number)
        coordinator_take_event(job, number, (struct event){.kind = EVENT_SWEPT});
}

void relay_tick(struct job *job) {
    const struct coordinator *coordinator = job->coordinator;
    struct attempt *attempt = &job->attempt;
    int64_t now = clock_now_ns();
    attempt->output_elsewhere = 0;
    attempt->excused_elsewhere = 0;
    for (int place = 1; place < coordinator->roster.count; place++) {
        const struct standing *standing = &coordinator->standings[coordinator->roster.order[place]];
        const struct peer *peer = member_at(job, place)->peer;
        attempt->output_elsewhere += standing->output_bytes;
        attempt->excused_elsewhere +=
            standing->excused || (peer && now - peer->heard_ns > QUIET_NS);
    }
}
