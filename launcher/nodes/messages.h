/* What launchers say to each other, inside the wire's frames. Every message goes to or from node 0.
 * The wire's version covers these layouts, and a join checks the release too. */
#pragma once

#include "launcher/job/state.h"
#include "launcher/net/peer.h"

enum message_kind {
    /* Either way: */
    MESSAGE_PING,
    MESSAGE_SAY,       /* a line for the user; to node 0, after its kind of event and a NUL */
    MESSAGE_FENCE,     /* one node's PMIx data, or all of it */
    MESSAGE_BOOTSTRAP, /* as LINK_BOOTSTRAP, for one node's workers or for all */
    /* To node 0: */
    MESSAGE_JOIN,    /* struct join, then the terms */
    MESSAGE_EVENT,   /* struct event, then as MESSAGE_FACTS if it is about a worker */
    MESSAGE_FACTS,   /* rank; see facts.c */
    MESSAGE_SAMPLES, /* code: whether it is excused; number: bytes of output; a sample per rank */
    MESSAGE_STACKS,  /* text for accel-ctl */
    /* From node 0: */
    MESSAGE_ACCEPTED,
    MESSAGE_LATER,    /* why; it may try again */
    MESSAGE_STRANGER, /* why; this is another job */
    MESSAGE_YOURSELF, /* node 0 has reached itself */
    MESSAGE_START,   /* struct seat, the run folder's name and node 0's interfaces, each with a NUL,
                        then struct stretch to the end */
    MESSAGE_ACTION,  /* rank; code; number: the kind; for a diagnosis, a byte of blame per rank */
    MESSAGE_VERDICT, /* code: the status; rank: whether it can be resumed; number: from which step
                      */
};

struct join {
    uint64_t instance;
    int32_t node_rank, workers, leads_machine;
    uint32_t arguments; /* their hash */
    char host[HOST_BYTES];
    char job_id[128];
};

/* Launchers in a row with the same number of workers. */
struct stretch {
    int32_t places, workers;
};

/* Copies the start of the payload and moves past it; false if it is too short. */
bool message_take(struct wire_message *message, void *out, size_t size);

uint32_t arguments_hash(const struct plan *plan);
/* What all of a job's launchers must agree on, a line each. */
void terms_describe(const struct plan *plan, struct buffer *out);

/* `in_full` adds the last lines and the stack, which only a summary needs. */
void facts_pack(const struct job *job, int rank, bool in_full, struct buffer *out);
bool facts_unpack(struct job *job, int rank, struct wire_message message);
