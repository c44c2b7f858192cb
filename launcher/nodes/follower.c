/* A machine other than node 0, once it has joined: it reports, and does as it is told.
 *
 * If it loses node 0 it cannot know whether the job has gone on without it. So it winds its own
 * workers up, letting one leave a rescue aside, and then exits, or in an elastic job asks to be
 * taken in again. */
#include <stdlib.h>
#include <string.h>

#include "launcher/nodes/roles.h"

static void send_message(struct job *job, struct wire_header header, const void *payload,
                         size_t size) {
    header.attempt = (uint32_t)job->attempt_number;
    if (job->follower->accepted)
        peer_send(job->follower->peer, header, payload, size);
}

static void send_facts(struct job *job, int rank, bool in_full) {
    struct buffer facts = {0};
    facts_pack(job, rank, in_full, &facts);
    send_message(job, (struct wire_header){.kind = MESSAGE_FACTS, .rank = rank}, facts.data,
                 facts.size);
    buffer_free(&facts);
}

void follower_send_facts(struct job *job, int rank) {
    send_facts(job, rank, false);
}

/* Most workers of a failed attempt merely did as they were told. */
static bool may_be_summarised(const struct attempt *attempt, int rank) {
    const struct worker *worker = &attempt->workers[rank];
    bool left_by_itself = !worker->terminated && !worker->released;
    return worker->stack.size > 0 || worker->error || attempt->health.blamed[rank] ||
           (left_by_itself && (worker->status != 0 || worker->stage == STAGE_TRAINING));
}

/* False if the signal is for this launcher alone. */
static bool relay_signal(struct job *job, struct event *event) {
    struct follower *follower = job->follower;
    if (!follower->accepted || !follower->has_taken_part) {
        job_conclude(job, EXIT_SIGNAL_BASE + event->code);
        return false;
    }
    int64_t now = clock_now_ns();
    if (event->code == SIGINT && !follower->first_interrupt_ns)
        follower->first_interrupt_ns = now;
    follower->impatient |= event->code == SIGQUIT ||
                           (event->code == SIGINT && now - follower->first_interrupt_ns >= ECHO_NS);
    event->kind = EVENT_RELAYED_SIGNAL;
    event->code = follower->impatient ? SIGQUIT : event->code;
    return true;
}

void follower_report(struct job *job, struct event event) {
    const struct attempt *attempt = &job->attempt;
    if (event.kind == EVENT_SIGNAL && !relay_signal(job, &event))
        return;
    /* News of a save comes again on every tick, so a takeover has no need of the old. */
    if (attempt->active && event.kind != EVENT_SAVING)
        buffer_append(&job->follower->past, &event, sizeof event);
    for (int rank = attempt->first; event.kind == EVENT_SWEPT && rank < attempt->end; rank++)
        if (may_be_summarised(attempt, rank))
            send_facts(job, rank, true);
    struct buffer message = {0};
    buffer_append(&message, &event, sizeof event);
    if (attempt_has(attempt, event.rank))
        facts_pack(job, event.rank, false, &message);
    send_message(job, (struct wire_header){.kind = MESSAGE_EVENT}, message.data, message.size);
    buffer_free(&message);
}

void follower_send_samples(struct job *job, bool excused) {
    send_message(job,
                 (struct wire_header){
                     .kind = MESSAGE_SAMPLES, .code = excused, .number = job->console.bytes_read},
                 job->attempt.samples + job->attempt.first,
                 (size_t)job->plan->workers * sizeof(struct sample));
    job->follower->has_spoken = true;
}

void follower_send_bootstrap(struct job *job, const struct bootstrap *bootstrap) {
    send_message(job, (struct wire_header){.kind = MESSAGE_BOOTSTRAP, .code = !bootstrap->vetoed},
                 bootstrap->id.data, bootstrap->id.size);
}

void follower_send_fence(struct job *job, const void *data, size_t size) {
    send_message(job, (struct wire_header){.kind = MESSAGE_FENCE}, data, size);
}

void follower_send_stacks(struct job *job, const char *text) {
    send_message(job, (struct wire_header){.kind = MESSAGE_STACKS}, text, strlen(text));
}

bool follower_pass_on(struct job *job, const char *kind, const char *text) {
    struct buffer message = {0};
    buffer_printf(&message, "%s%c%s", kind, 0, text);
    send_message(job, (struct wire_header){.kind = MESSAGE_SAY}, message.data, message.size);
    buffer_free(&message);
    return job->follower->accepted;
}

static bool read_places(struct job *job, const struct seat *seat, struct wire_message message) {
    free(job->rank_counts);
    job->rank_counts = allocate((size_t)seat->places, sizeof *job->rank_counts);
    int place = 0;
    for (struct stretch stretch; message_take(&message, &stretch, sizeof stretch);)
        while (stretch.places-- > 0 && place < seat->places)
            job->rank_counts[place++] = stretch.workers;
    return place == seat->places;
}

static bool take_text(struct wire_message *message, char *text, size_t room) {
    size_t size = strlen(message->payload) + 1;
    return size <= room && message_take(message, text, size);
}

/* A launcher on node 0's machine keeps node 0's, since its own connection never leaves there. */
static void choose_interfaces(struct job *job) {
    const struct peer *peer = job->follower->peer;
    if (route_of(peer) != ROUTE_NETWORK)
        return;
    struct address_text own = peer_address(peer, true);
    job->interfaces = (struct interfaces){""};
    interfaces_add(&job->interfaces, &own);
}

static bool start(struct job *job, struct wire_message message) {
    struct seat seat;
    struct path *folder = &job->default_folder;
    if (job->attempt.active || !message_take(&message, &seat, sizeof seat) ||
        seat.places > job->plan->placement.most_nodes || seat.place < 1 ||
        seat.place >= seat.places || seat.first < 1 ||
        seat.first > seat.world - job->plan->workers ||
        !take_text(&message, folder->text, sizeof folder->text) ||
        !take_text(&message, job->interfaces.names, sizeof job->interfaces.names) ||
        !read_places(job, &seat, message))
        return false;
    job->seat = seat;
    choose_interfaces(job);
    job->attempt_number = (int)message.header.attempt;
    job->follower->has_taken_part = true;
    buffer_truncate(&job->follower->past, 0);
    orders_carry_out(job, (struct action){ACTION_START, -1, 0});
    return true;
}

static void obey(struct job *job, struct wire_message message) {
    struct attempt *attempt = &job->attempt;
    struct action action = {(enum action_kind)message.header.number, message.header.rank,
                            message.header.code};
    if (!attempt->active || message.header.attempt != (uint32_t)job->attempt_number ||
        action.kind == ACTION_START)
        return;
    for (size_t i = 0; i < message.size && i < (size_t)job->plan->workers; i++)
        attempt->health.blamed[(size_t)attempt->first + i] = message.payload[i] != 0;
    /* If node 0 is lost now, the stop still holds. */
    if (action.kind == ACTION_ASK_STOP)
        buffer_append(&job->follower->past,
                      &(struct event){.kind = EVENT_RELAYED_SIGNAL, .code = action.code},
                      sizeof(struct event));
    orders_carry_out(job, action);
}

void follower_take_message(struct job *job, struct wire_message message) {
    switch (message.header.kind) {
    case MESSAGE_SAY:
        console_say(&job->console, "%s", message.payload);
        break;
    case MESSAGE_START:
        if (!start(job, message))
            follower_lose_coordinator(job, "it sent a message that makes no sense");
        break;
    case MESSAGE_ACTION:
        obey(job, message);
        break;
    case MESSAGE_FENCE:
        if (job->attempt.active && message.header.attempt == (uint32_t)job->attempt_number)
            mpi_host_finish_fence(&job->mpi, message.payload, message.size);
        break;
    case MESSAGE_BOOTSTRAP:
        if (job->attempt.active && message.header.attempt == (uint32_t)job->attempt_number)
            links_finish_bootstrap(job, message.header.code, message.payload, message.size);
        break;
    case MESSAGE_VERDICT:
        job->has_checkpoint = message.header.rank && job->has_folder;
        job->finished = false;
        job->saved_step = message.header.number;
        job_conclude(job, message.header.code);
        break;
    default:
        break;
    }
}

void follower_end_alone(struct job *job, int status) {
    job->following = true;
    if (is_elastic(job) && !job->stop_signal && !job->finished)
        dialer_begin(job);
    else
        job_conclude(job, status ? status : EXIT_FAILURE);
}

void follower_lose_coordinator(struct job *job, const char *how) {
    struct follower *follower = job->follower;
    dialer_hang_up(job);
    console_say(&job->console, "%s has lost node 0 (%s): %s%s", job->plan->request->hardware->host,
                job->master, how, job->attempt.active ? "; stopping its workers" : "");
    if (job->attempt.active)
        job_take_over(job, (const struct event *)follower->past.data,
                      follower->past.size / sizeof(struct event));
    else if (follower->has_taken_part)
        follower_end_alone(job,
                           job->stop_signal ? EXIT_SIGNAL_BASE + job->stop_signal : EXIT_FAILURE);
    else
        dialer_begin(job);
}

void follower_tick(struct job *job) {
    struct follower *follower = job->follower;
    bool fair = !has_overslept(job, &follower->last_tick_ns);
    if (follower->closed || (job->attempt.active && !follower->accepted))
        return;
    if (!follower->accepted) {
        dialer_tick(job);
        return;
    }
    if (!follower->has_spoken)
        send_message(job, (struct wire_header){.kind = MESSAGE_PING}, NULL, 0);
    follower->has_spoken = false;
    int64_t silence = clock_now_ns() - follower->peer->heard_ns;
    if (fair && (silence >= time_setting(job, CLUSTER_PEER_TIMEOUT) ||
                 (follower->impatient && silence >= IMPATIENT_NS))) {
        char how[96];
        snprintf(how, sizeof how, "nothing was heard from it for %s", duration_text(silence).text);
        follower_lose_coordinator(job, how);
    }
}
