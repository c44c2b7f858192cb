#include "launcher/coordinator/relay.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "launcher/coordinator/speech.h"
#include "launcher/policy/recovery.h"
#include "launcher/protocol/bootstrap.h"
#include "launcher/system/process/port.h"

struct relay {
    struct port port;
    int fenced; /* machines */
    struct buffer fence;
    struct bootstrap bootstrap;
    bool has_recorded_start;
};

static const struct member *member_at(const struct coordinator *coordinator, int place) {
    const struct roster *roster = &coordinator->membership.roster;
    return &roster->members[roster->order[place]];
}

static const struct peer *peer_at(const struct coordinator *coordinator, int place) {
    return coordinator->peers[coordinator->membership.roster.order[place]];
}

/* Nearly always there is one span, so that a start costs each node the same however many. */
static void list_spans(const struct coordinator *coordinator, struct buffer *spans) {
    int places = coordinator->attempt.places;
    struct span span = {0};
    for (int place = 0; place < places; place++) {
        span.workers = member_at(coordinator, place)->workers;
        span.places++;
        if (place + 1 == places || member_at(coordinator, place + 1)->workers != span.workers) {
            buffer_append(spans, &span, sizeof span);
            span.places = 0;
        }
    }
}

/* Those by which the other machines have reached this one; or loopback, if there are none. */
static struct interfaces find_interfaces(const struct coordinator *coordinator) {
    struct interfaces found = {""};
    struct address_text last = {""};
    bool one_machine = true;
    for (int place = 1; place < coordinator->attempt.places; place++) {
        const struct peer *peer = peer_at(coordinator, place);
        enum route route = route_of(peer);
        struct address_text own = peer_address(peer, true);
        if (route == ROUTE_NETWORK && strcmp(own.text, last.text) != 0) {
            interfaces_add(&found, &own);
            last = own;
        }
        one_machine &= route == ROUTE_OWN_ADDRESS ||
                       (route == ROUTE_LOOPBACK && strcmp(member_at(coordinator, place)->is.host,
                                                          member_at(coordinator, 0)->is.host) == 0);
    }
    bool by_loopback =
        one_machine || endpoint_is_loopback(&coordinator->setup.plan->placement.rendezvous);
    return by_loopback ? (struct interfaces){"lo"} : found;
}

static struct start describe_start(struct coordinator *coordinator) {
    const struct roster *roster = &coordinator->membership.roster;
    const struct run_state *run = &coordinator->run;
    struct port *port = &coordinator->relay->port;
    struct start start = {.world = roster->world,
                          .machines = roster->machines,
                          .places = roster->count,
                          .log_number = -1,
                          .saved_step = run->has_checkpoint ? (int64_t)run->saved_step : -1,
                          .is_successor = coordinator->setup.is_successor,
                          .master = "127.0.0.1"};
    start.port_error = port_claim(port, plan_named_port(coordinator->setup.plan)) < 0 ? errno : 0;
    start.port = port->number;
    if (roster->most > 1) {
        start.log_number = coordinator->office->next_log_number++;
        start.interfaces = find_interfaces(coordinator);
    }
    if (roster->count > 1)
        memcpy(start.master, peer_address(peer_at(coordinator, roster->count - 1), true).text,
               sizeof start.master);
    return start;
}

void relay_begin_attempt(struct coordinator *coordinator) {
    const struct roster *roster = &coordinator->membership.roster;
    struct outcome *attempt = &coordinator->attempt;
    attempt->world = roster->world;
    attempt->places = roster->count;
    attempt->workers = allocate((size_t)roster->world, sizeof *attempt->workers);
    attempt->samples = allocate((size_t)roster->world, sizeof *attempt->samples);
    coordinator->relay = allocate(1, sizeof *coordinator->relay);
    struct buffer spans = {0};
    list_spans(coordinator, &spans);
    struct message message = {.kind = COMMAND_START,
                              .body.start = describe_start(coordinator),
                              .data = spans.data,
                              .size = spans.size};
    for (int place = 0; place < roster->count; place++) {
        const struct member *member = member_at(coordinator, place);
        struct start *start = &message.body.start;
        for (int i = 0; i < member->workers; i++)
            memcpy(attempt->workers[member->first_rank + i].host, member->is.host, HOST_BYTES);
        start->place = place;
        start->first_rank = member->first_rank;
        start->workers = member->workers;
        start->machine = member->machine;
        command(coordinator, roster->order[place], message);
        start->port_error = 0; /* The port is this machine's, and so is the blame. */
    }
    buffer_free(&spans);
}

void relay_forget_process(struct coordinator *coordinator, int rank) {
    struct rank_record *worker = &coordinator->attempt.workers[rank];
    free(worker->error);
    worker->error = NULL;
    buffer_free(&worker->tail);
    buffer_free(&worker->stack);
    worker->facts = (struct worker_facts){0};
}

void relay_end_attempt(struct coordinator *coordinator) {
    struct outcome *attempt = &coordinator->attempt;
    struct relay *relay = coordinator->relay;
    if (!relay)
        return;
    for (int rank = 0; rank < attempt->world; rank++)
        relay_forget_process(coordinator, rank);
    free(attempt->workers);
    free(attempt->samples);
    health_free(&attempt->health);
    buffer_free(&attempt->hang);
    buffer_free(&attempt->network);
    free(attempt->why_no_rescue);
    free(attempt->why_no_consent);
    free(attempt->why_no_recovery);
    free(attempt->lost_node);
    *attempt = (struct outcome){
        .plan = attempt->plan, .supervisor = attempt->supervisor, .run = attempt->run};
    port_release(&relay->port);
    buffer_free(&relay->fence);
    buffer_free(&relay->bootstrap.id);
    free(relay);
    coordinator->relay = NULL;
}

/* It is always the newest that is sent, so a machine may skip a number or hear one twice. */
static void send_group(struct coordinator *coordinator, struct message message) {
    const struct supervisor *supervisor = coordinator->attempt.supervisor;
    struct group_news news = {supervisor->recovery.group, supervisor->recovery.lost_in_batch,
                              recovery_has_ready_rank(supervisor)};
    struct buffer data = {0};
    buffer_append(&data, &news, sizeof news);
    for (int32_t rank = 0; rank < coordinator->attempt.world; rank++)
        if (!supervisor->ranks[rank].history.is_member)
            buffer_append(&data, &rank, sizeof rank);
    message.data = data.data;
    message.size = data.size;
    command_attempt(coordinator, message);
    buffer_free(&data);
}

void relay_action(struct coordinator *coordinator, struct action action) {
    const struct roster *roster = &coordinator->membership.roster;
    struct message message = {.kind = COMMAND_ACTION, .body.action = action};
    if (action.kind == ACTION_GROUP) {
        send_group(coordinator, message);
        return;
    }
    if (action.rank >= 0) {
        command(coordinator, roster->holders[action.rank], message);
        return;
    }
    for (int place = 0; place < roster->count; place++) {
        const struct member *member = member_at(coordinator, place);
        if (action.kind == ACTION_DIAGNOSE) {
            message.data = (const char *)coordinator->attempt.health.blamed + member->first_rank;
            message.size = (size_t)member->workers;
        }
        command(coordinator, roster->order[place], message);
    }
}

void relay_take_fence(struct coordinator *coordinator, const struct message *report) {
    struct relay *relay = coordinator->relay;
    buffer_append(&relay->fence, report->data, report->size);
    if (++relay->fenced < coordinator->attempt.places)
        return;
    command_attempt(coordinator, (struct message){.kind = MESSAGE_FENCE,
                                                  .data = relay->fence.data,
                                                  .size = relay->fence.size});
    buffer_truncate(&relay->fence, 0);
    relay->fenced = 0;
}

static int count_places_with_members(const struct coordinator *coordinator) {
    const struct roster *roster = &coordinator->membership.roster;
    int places = 0;
    for (int rank = 0, last = -1; rank < roster->world; rank++) {
        if (!coordinator->attempt.supervisor->ranks[rank].history.is_member)
            continue;
        places += roster->holders[rank] != last;
        last = roster->holders[rank];
    }
    return places;
}

void relay_take_bootstrap(struct coordinator *coordinator, const struct message *report) {
    struct bootstrap *all = &coordinator->relay->bootstrap;
    uint32_t group = report->body.bootstrap.group;
    if (group == coordinator->attempt.supervisor->recovery.group &&
        bootstrap_add(all, group, report->body.bootstrap.able, report->data, report->size) ==
            count_places_with_members(coordinator))
        command_attempt(coordinator, bootstrap_message(all));
}

void relay_record_start(struct coordinator *coordinator) {
    const struct plan *plan = coordinator->setup.plan;
    const char *logs = coordinator->attempt.log_folder.text, *host = plan->request->hardware->host;
    if (!coordinator->office->is_open || coordinator->relay->has_recorded_start)
        return;
    coordinator->relay->has_recorded_start = true;
    json_t *words = json_array();
    for (char **word = plan->program->argv; *word; word++)
        json_array_append_new(words, json_text(*word, strlen(*word)));
    record(coordinator, "start",
           json_pack("{si si so si so so}", "workers", coordinator->attempt.world, "nodes",
                     coordinator->membership.roster.machines, "host", json_text(host, strlen(host)),
                     "launcher", (int)getpid(), "command", words, "logs",
                     json_text(logs, strlen(logs))));
}
