/* Plays every node of a job but the coordinator, over real connections, with no real workers. It
 * takes accel-launch's arguments. Once all have started, the middle rank fails. In the next attempt
 * each node first repeats its old failure, which must not be heard, and then succeeds. */
#include <sodium.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>

#include "launcher/protocol/joining.h"

static struct plan plan;
static struct peer **nodes;
static int count, dialed, started, verdicts, status;
static uint64_t messages, bytes;

static void report(int rank, int attempt, enum event_kind kind, int code) {
    message_send(nodes[rank],
                 &(struct message){.kind = REPORT_FACTS,
                                   .attempt = attempt,
                                   .body.worker = {rank, {.exited = true, .status = code << 8}}});
    message_send(nodes[rank], &(struct message){.kind = REPORT_EVENT,
                                                .attempt = attempt,
                                                .body.event = {kind, rank, code, 0}});
}

static void on_keyed(struct peer *peer) {
    struct join join = join_describe(&plan);
    join.applicant.id = (uint64_t)peer->member;
    join.applicant.node_rank = peer->member;
    snprintf(join.applicant.host, sizeof join.applicant.host, "node-%d", peer->member);
    struct buffer settings = {0};
    join_list_settings(&plan, &settings);
    message_send(peer, &(struct message){.kind = REPORT_JOIN,
                                         .body.join = join,
                                         .data = settings.data,
                                         .size = settings.size});
    buffer_free(&settings);
}

static void dial_next(void);

static void on_message(struct peer *peer, const struct wire_message *frame) {
    struct message command;
    int rank = peer->member;
    if (!message_decode(frame, &command) || command.kind == MESSAGE_PING)
        return;
    messages++;
    bytes += sizeof frame->header + frame->size;
    if (command.kind == COMMAND_ACCEPTED) {
        dial_next();
    } else if (command.kind == COMMAND_START && command.attempt > 0) {
        report(rank, 0, EVENT_EXITED, 9);
        report(rank, command.attempt, EVENT_EXITED, 0);
    } else if (command.kind == COMMAND_START && ++started == count - 1) {
        report(count / 2, 0, EVENT_EXITED, 9);
    } else if (command.kind == COMMAND_ACTION && command.body.action.kind == ACTION_DISMISS) {
        report(rank, command.attempt, EVENT_EXITED, 1);
    } else if (command.kind == COMMAND_ACTION && command.body.action.kind == ACTION_SWEEP) {
        report(rank, command.attempt, EVENT_SWEPT, 0);
    } else if (command.kind == COMMAND_VERDICT) {
        verdicts++;
        status |= command.body.verdict.status;
        peer_close(peer);
    }
}

static void on_end(struct peer *peer, enum peer_end end) {
    printf("node %d's connection ended (%d)\n", peer->member, (int)end);
}

static void dial_next(void) {
    static const struct peer_calls calls = {on_keyed, on_message, on_end};
    struct sockaddr_in address;
    if (++dialed >= count)
        return;
    uv_ip4_addr(plan.placement.rendezvous.host, plan.placement.rendezvous.port, &address);
    nodes[dialed] = must_have(peer_dial(uv_default_loop(), (struct sockaddr *)&address,
                                        getenv("ACCEL_TOKEN"), &calls, NULL));
    nodes[dialed]->member = dialed;
}

int main(int argc, char **argv) {
    static struct hardware hardware;
    static struct request request;
    static struct program program;
    struct fault fault;
    struct rlimit files;
    getrlimit(RLIMIT_NOFILE, &files);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
    if (sodium_init() < 0 || request_parse(&request, argc, argv, &hardware, &fault) < 0 ||
        plan_make(&plan, &request, &program, NULL, &fault) < 0)
        return 2;
    count = plan.placement.most_nodes;
    nodes = (struct peer **)allocate((size_t)count, sizeof(struct peer *));
    for (int i = 0; i < 64; i++)
        dial_next();
    uv_run(uv_default_loop(), UV_RUN_DEFAULT);
    printf("verdicts=%d status=%d messages_each=%d bytes_each=%d\n", verdicts, status,
           (int)(messages / (uint64_t)count), (int)(bytes / (uint64_t)count));
    return 0;
}
