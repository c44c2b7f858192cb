/* All that an agent and its coordinator say to each other: reports one way, and commands the other.
 * They are the same over the wire and within one process. The wire's version covers their layout,
 * and a join checks the release too. */
#pragma once

#include "launcher/net/interfaces.h"
#include "launcher/policy/roster.h"
#include "launcher/policy/sample.h"
#include "launcher/policy/supervisor.h"
#include "launcher/protocol/facts.h"

/* For a connection to prove itself. */
#define HANDSHAKE_NS (5 * NS_PER_S)

/* Each comment names the member of the body, and says what the data is. */
enum message_kind {
    /* Either way: */
    MESSAGE_PING,
    MESSAGE_FENCE,     /* data: one node's for PMIx or PMI, or that of all */
    MESSAGE_BOOTSTRAP, /* bootstrap; data: as in LINK_BOOTSTRAP, for one node's workers or for all
                        */

    REPORT_JOIN,        /* join; data: the settings that all must share */
    REPORT_CAN_SUCCEED, /* the launcher sees the lease */
    REPORT_SAY,         /* data: the kind of event, a NUL, and a line for the user */
    REPORT_EVENT,       /* event */
    REPORT_FACTS,       /* worker */
    REPORT_TEXT,        /* text; data: the text */
    REPORT_SAMPLES,     /* sampling; data: a struct sample for each of the agent's ranks */
    REPORT_PROGRESS,    /* progress; data: the kind of checkpoint */
    REPORT_STACKS,      /* data: the text for accel-ctl */
    REPORT_WANTS_FOLDER,

    COMMAND_ACCEPTED, /* office */
    COMMAND_LATER,    /* data: why; it may try again */
    COMMAND_STRANGER, /* data: why; this is another job */
    COMMAND_YOURSELF, /* the coordinator has reached itself */
    COMMAND_SAY,      /* data: a line for the user */
    COMMAND_FOLDER,   /* able; data: the run folder's name, or else why there is none */
    COMMAND_START,    /* start; data: struct span after struct span */
    COMMAND_SPARE,    /* it has no part in the attempt */
    COMMAND_ACTION,   /* action; data: for a diagnosis, a byte of blame for each of its ranks, and
 for ACTION_GROUP a struct group_news */
    COMMAND_SAMPLE,   /* answer with SAMPLED_ON_REQUEST */
    COMMAND_STACKS,
    COMMAND_SAVE,
    COMMAND_MUTE,    /* the srun that carried the output has gone */
    COMMAND_VERDICT, /* verdict */
    COMMAND_DEPOSED, /* for its own agent: the coordinator is no longer in office */
    MESSAGE_KINDS,
};

struct join {
    struct applicant applicant;
    uint32_t arguments; /* their hash */
    char job_id[128];
};

/* One launcher's part in an attempt. */
struct start {
    int32_t world, first_rank, workers;
    int32_t machine, machines;
    int32_t place, places; /* among the launchers */
    int32_t port;
    int32_t port_error; /* an errno, if there is no port to be had */
    int32_t log_number; /* or -1 for the next free one */
    int64_t saved_step; /* of the job's last checkpoint, or -1 */
    bool is_successor;  /* so rank 0 is not where the settings may say */
    char master[INET6_ADDRSTRLEN];
    struct interfaces interfaces; /* by which this machine meets the others */
};

/* Launchers in a row with the same number of workers. */
struct span {
    int32_t places, workers;
};

/* The absent ranks follow it, as in LINK_GROUP. */
struct group_news {
    uint32_t number;
    int32_t lost_in_batch, has_ready_rank;
};

enum text_kind {
    /* Of the rank: */
    TEXT_ERROR,
    TEXT_TAIL,
    TEXT_STACK,
    /* Of the attempt: */
    TEXT_WHY_NO_RESCUE,
    TEXT_WHY_NO_CONSENT,  /* to recovery in place */
    TEXT_WHY_NO_RECOVERY, /* with EVENT_CANNOT_RECOVER */
    TEXT_START_FAULT,
    TEXT_LOGS,    /* their folder, which may be "", whenever that is made or has moved */
    TEXT_NETWORK, /* which one MPI uses here, and why */
};

enum sampled { SAMPLED_ON_TICK, SAMPLED_ON_REQUEST, SAMPLED_AT_END };
enum progress { PROGRESS_FRESH, PROGRESS_RESUMED, PROGRESS_COMMITTED, PROGRESS_FINISHED };

struct verdict {
    int32_t status;
    bool is_resumable, uses_runtime, folder_moved, folder_removed;
    uint64_t saved_step;
    bool is_in_doubt; /* that checkpoint, after a failed audit */
};

struct message {
    enum message_kind kind;
    int attempt;
    union {
        bool able;
        struct {
            uint32_t able, group;
        } bootstrap;
        struct join join;
        struct event event;
        struct {
            int32_t rank;
            struct worker_facts facts;
        } worker;
        struct {
            int32_t rank;
            enum text_kind kind;
        } text;
        struct {
            enum sampled when;
            bool excused; /* something outside the program holds its workers up */
            uint64_t output_bytes;
        } sampling;
        struct {
            enum progress kind;
            uint64_t step;
        } progress;
        struct {
            uint64_t term, instance; /* as in the lease; the term is 0 on one machine */
        } office;
        struct start start;
        struct action action;
        struct verdict verdict;
    } body;
    /* Borrowed. In a message that has been received it is never NULL, and a NUL follows it. */
    const char *data;
    size_t size;
};

struct message message_with_text(enum message_kind kind, const char *text);
/* Accepts a NULL peer. */
void message_send(struct peer *peer, const struct message *message);
/* False if it makes no sense. */
bool message_decode(const struct wire_message *frame, struct message *message);

/* Messages within one process. A zeroed struct is empty. */
struct queue {
    struct buffer waiting, taken;
    size_t at; /* in `taken` */
};

void queue_push(struct queue *queue, const struct message *message);
/* False if it is empty. The message's data lasts until the next call, whatever is pushed. */
bool queue_pop(struct queue *queue, struct message *message);
void queue_free(struct queue *queue);
