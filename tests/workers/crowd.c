/* Plays every node of a job but the coordinator, over real connections, with no real workers. It
 * takes accel-launch's arguments. Once all have started, the middle rank fails. In the next attempt
 * each node first repeats its old failure, which must not be heard, and then succeeds. */
#include <sodium.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>

#include "launcher/job/state.h"
#include "launcher/net/peer.h"
#include "launcher/nodes/messages.h"

static struct job job; /* for the layout of a worker's facts */
static struct plan plan;
static struct peer **nodes;
static int count, dialed, started, verdicts, status;
static uint64_t messages, bytes;

static void report(int rank, uint32_t attempt, enum event_kind kind, int code) {
    struct buffer message = {0};
    buffer_append(&message, &(struct event){kind, rank, code, 0}, sizeof(struct event));
    job.attempt.workers[rank] = (struct worker){.exited = true, .status = code << 8};
    facts_pack(&job, rank, false, &message);
    peer_send(nodes[rank], (struct wire_header){.kind = MESSAGE_EVENT, .attempt = attempt},
              message.data, message.size);
    buffer_free(&message);
}

static void on_keyed(struct peer *peer) {
    struct join join = {.node_rank = peer->member,
                        .workers = 1,
                        .leads_machine = 1,
                        .arguments = arguments_hash(&plan)};
    snprintf(join.host, sizeof join.host, "node-%d", peer->member);
    memcpy(join.job_id, plan.placement.job_id, sizeof join.job_id);
    struct buffer message = {0};
    buffer_append(&message, &join, sizeof join);
    terms_describe(&plan, &message);
    peer_send(peer, (struct wire_header){.kind = MESSAGE_JOIN}, message.data, message.size);
    buffer_free(&message);
}

static void dial_next(void);

static void on_message(struct peer *peer, const struct wire_message *message) {
    const struct wire_header *header = &message->header;
    int rank = peer->member;
    if (header->kind == MESSAGE_PING)
        return;
    messages++;
    bytes += sizeof *header + message->size;
    if (header->kind == MESSAGE_ACCEPTED) {
        dial_next();
    } else if (header->kind == MESSAGE_START && header->attempt > 0) {
        report(rank, 0, EVENT_EXITED, 9);
        report(rank, header->attempt, EVENT_EXITED, 0);
    } else if (header->kind == MESSAGE_START && ++started == count - 1) {
        report(count / 2, 0, EVENT_EXITED, 9);
    } else if (header->kind == MESSAGE_ACTION && header->number == ACTION_DISMISS) {
        report(rank, header->attempt, EVENT_EXITED, 1);
    } else if (header->kind == MESSAGE_ACTION && header->number == ACTION_SWEEP) {
        report(rank, header->attempt, EVENT_SWEPT, 0);
    } else if (header->kind == MESSAGE_VERDICT) {
        verdicts++;
        status |= header->code;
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
    job.attempt.workers = allocate((size_t)count, sizeof(struct worker));
    for (int i = 0; i < 64; i++)
        dial_next();
    uv_run(uv_default_loop(), UV_RUN_DEFAULT);
    printf("verdicts=%d status=%d messages_each=%d bytes_each=%d\n", verdicts, status,
           (int)(messages / (uint64_t)count), (int)(bytes / (uint64_t)count));
    return 0;
}
