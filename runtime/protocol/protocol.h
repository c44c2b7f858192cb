/* The control socket between a worker and its launcher.
 *
 * ACCEL_LINK is "NAME:RANK", where NAME is an abstract Unix socket made for one attempt. A worker
 * connects rather than inherits, so wrappers that close descriptors do no harm. Both ends check
 * that the other is the same user. The functions here are safe in a signal handler. */
#pragma once

#include <sys/types.h>

#include "config/base/basics.h"

#define LINK_VARIABLE "ACCEL_LINK"
#define NETWORK_VARIABLE "ACCEL_NETWORK" /* the path of the MPI plugin, or why there is none */
#define DEVICE_VARIABLE "ACCEL_DEVICE"   /* the worker's GPU, among the visible ones */
#define OUTPUT_VARIABLE "ACCEL_OUTPUT"   /* the inode of the pipe that is a worker's stdout */
/* "1" in a worker that takes the place of a lost one while the others go on. */
#define REPLACEMENT_VARIABLE "ACCEL_REPLACEMENT"

#define NETWORK_PLUGIN "libexec/accel/mpi.so"

/* Covers the messages and the board's layout. */
enum { LINK_VERSION = 3 };

enum { LINK_PAUSED = -1 };

enum { LINK_MOST_TEXT = 16384, LINK_FD_COUNT = 2 };

enum link_kind {
    /* These two keep their numbers in every version, so that a mismatch can be explained. */
    LINK_HELLO,   /* worker: rank */
    LINK_REFUSED, /* launcher: text */
    /* From the launcher: */
    LINK_WELCOME, /* text: struct link_welcome, run folder, NUL, packed settings;
                     carries the descriptors of the board and the arena */
    LINK_RESCUE,  /* write the step that you offered */
    LINK_RELEASE, /* leave */
    /* From a worker: */
    LINK_CRASHED,   /* on a connection of its own; code: signal; number: thread */
    LINK_NOTE,      /* text for the user */
    LINK_STARTED,   /* code: whether it resumes; number: from which step */
    LINK_COMMITTED, /* code: whether it is new; number: step; text: the kind of checkpoint */
    LINK_FINISHED,  /* training is complete, and saved */
    LINK_STOPPING,  /* code: signal, 0 at the program's request, or LINK_PAUSED at the board's */
    LINK_FAILED,    /* code: accel_result; text. Hardware aside, another attempt would fail too */
    LINK_OFFER,     /* code: whether it can write step `number`; text: why not */
    LINK_RESCUED,   /* code: whether it did; text: why not */
    LINK_STATELESS, /* its status page names a service that keeps no state */
    /* From each member of a group that spans machines, and back to each once all have sent it: */
    LINK_BOOTSTRAP, /* code: whether it can use NCCL, or all can; number: the group; text: the
                       first member's id for NCCL */

    /* Recovery in place. The members of a group are the ranks that train together. An attempt
     * begins with group 0, which has all ranks, and the launcher numbers each later one. */
    LINK_RECOVERABLE,    /* worker. Code 1: it holds the state and can outlive a peer, and the text
                            is a briefing for replacements. Code 0: it cannot; the text says why */
    LINK_BRIEFING,       /* launcher, straight after a replacement's welcome: that text */
    LINK_WANTS_GROUP,    /* worker. From an absent rank it says that the replacement is ready */
    LINK_GROUP,          /* launcher, once the rank is a member. number: the newest group; code:
                            whether the last loss was inside a micro-batch; text: the absent ranks,
                            as ascending int32_t; carries the board and the group's own arena */
    LINK_AWAITS,         /* worker: it waits for group `number` to be followed by a larger one */
    LINK_REJOINED,       /* replacement: it has the state of step `number` */
    LINK_CANNOT_RECOVER, /* worker: the attempt has to end, and the text says why */

    /* From a worker: */
    LINK_WARNING, /* code: enum warning_topic; text for the user */
    /* Before its offer. number: a digest of some of its state; code: which part that is, and at
     * which point of the step, so that digests with the same code and step must agree. */
    LINK_DIGEST,
    /* Before its offer: a check has failed, so nobody's state may be rescued. code: whether that
     * was an audit, which puts the checkpoints after step `number` in doubt too. */
    LINK_TAINTED,
};

/* A job gives one warning on each topic but the first, however often it restarts. */
enum warning_topic { WARNING_OF_ANY_KIND, WARNING_OF_REPLAY, WARNING_OF_DATA, WARNING_TOPICS };

enum { MOST_ABSENT = 1024 };

struct link_header {
    uint32_t version;
    uint32_t kind;
    int32_t rank;
    int32_t code;
    uint64_t number;
};

struct link_welcome {
    int32_t workers;
    int32_t first_local, local_workers; /* the ranks of this launcher */
    int32_t attempt;
    int32_t cores;          /* that its workers share, though each may be bound to some */
    int32_t warning_signal; /* which Slurm sends to the workers too; or 0 */
    int64_t saved_step;     /* of the last checkpoint that this job has written or read; or -1 */
    int64_t is_replacement;
};

struct link_message {
    struct link_header header;
    size_t text_size;
    char text[LINK_MOST_TEXT + 1];
};

/* Each returns -1 with errno set on failure. */
int link_listen(const char *name);
int link_accept(int listener, pid_t *peer);
/* `address` is the value of ACCEL_LINK. The launcher becomes entitled to read our stack. */
int link_connect(const char *address, int *rank);

/* `fds` is NULL, or LINK_FD_COUNT descriptors. Sending fills in the version. */
int link_send(int fd, struct link_header header, const char *text, size_t size, const int *fds);
/* 1 for a message, 0 when the other end has closed. */
int link_receive(int fd, struct link_message *message, int *fds);
