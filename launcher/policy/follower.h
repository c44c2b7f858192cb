/* A launcher's tie to its coordinator, as a pure state machine. The coordinator may be in the same
 * process, and on one machine nothing here ever happens but the passing on of events.
 *
 * A launcher that loses its coordinator cannot know whether the job has gone on without it. So it
 * winds its own workers down under a supervisor of its own, letting one leave a rescue aside. Then
 * it seeks a coordinator again, and if it sees the lease go stale it claims the next term. */
#pragma once

#include "launcher/base/fifo.h"
#include "launcher/policy/lease.h"
#include "launcher/policy/roster.h"
#include "launcher/policy/silence.h"
#include "launcher/policy/supervisor.h"

struct follower_policy {
    uint64_t job; /* as in the lease */
    bool is_elastic;
    bool is_closed;   /* srun and mpirun start no launcher a second time */
    bool may_succeed; /* mpirun ends the job when any launcher dies */
    int64_t grace_ns, peer_timeout_ns, join_timeout_ns;
};

enum follower_state { SEEKING, FOLLOWING, ORPHANED, CLAIMING, ENDED };

/* This launcher's part of an attempt. */
struct part {
    int attempt, world, first_rank, workers, place;
};

enum input_kind {
    INPUT_ACCEPTED, /* code: whether the coordinator is in this process; lease: term and instance */
    INPUT_FOLDER,   /* the run folder's name is known */
    INPUT_START,    /* part */
    INPUT_SPARE,
    INPUT_ACTION,  /* action */
    INPUT_VERDICT, /* code: the status */
    INPUT_LOST,    /* code: enum loss */
    INPUT_REFUSED, /* nothing of this job's listens where we dial */
    INPUT_EVENT,   /* event, from the agent */
    INPUT_LEASE,   /* lease, as just read */
    INPUT_OUTBID,  /* another has taken the term that we claimed; or with a code, the claim has
                      failed */
    INPUT_TICK,
    INPUT_KINDS,
};

struct input {
    enum input_kind kind;
    int code;
    struct part part;
    struct action action;
    struct event event;
    const struct lease *lease;
};

enum output_kind {
    OUTPUT_EVENT,  /* event, for the coordinator */
    OUTPUT_ACTION, /* action, for the agent */
    OUTPUT_PING,
    OUTPUT_CAN_SUCCEED, /* for the coordinator */
    OUTPUT_LOST,        /* hang up; code: enum loss; ns: the silence */
    OUTPUT_DIAL,        /* where we last met the coordinator, or else at the rendezvous */
    OUTPUT_REDIRECT, /* the holder of `lease` is the one to dial from now on; code: whether to hang
                        up first. Otherwise a call in progress may be to that very holder */
    OUTPUT_WAITING,  /* a reminder */
    OUTPUT_READ_LEASE, /* unless a reading is under way already */
    OUTPUT_CLAIM,      /* the term after that of `lease`; INPUT_ACCEPTED or INPUT_OUTBID follows */
    OUTPUT_EXIT,       /* code: the status; `ending` says why */
};

struct output {
    enum output_kind kind;
    int code;
    int64_t ns;
    struct event event;
    struct action action;
};

enum ending {
    END_VERDICT,
    END_STOPPED,
    END_ALONE,     /* the coordinator is lost, and cannot be replaced */
    END_REFUSED,   /* likewise, as found by dialing it again */
    END_TIMEOUT,   /* cluster.join_timeout */
    END_STALLED,   /* likewise, in a claim that the disk holds up */
    END_OVERTAKEN, /* the lease shows that the job has ended without this launcher */
};

struct follower {
    struct follower_policy policy;
    enum follower_state state;
    enum ending ending;
    bool is_local;   /* the coordinator is in this process */
    bool has_joined; /* ever */
    bool has_place;  /* in the job, rather than beside it as a spare or a newcomer */
    bool is_proven;  /* as in struct applicant */
    uint64_t term, instance;
    int64_t heard_ns, next_ping_ns, last_tick_ns, seeking_since_ns, next_reminder_ns;
    int stop_signal;
    bool warned, impatient;
    int64_t first_interrupt_ns;

    bool has_folder;
    bool shares_folder; /* we have seen our coordinator's lease in it */
    struct lease lease; /* the newest that we have seen */
    int64_t unchanged_since_ns, next_reading_ns, claiming_since_ns;
    int64_t asked_ns; /* for the reading that is under way, or NEVER */
    uint64_t dialed_term;
    bool holder_is_dead; /* its machine has refused our connection */
    bool held_office;    /* last, and so lets the others go first */

    bool running;
    struct part part; /* the last; its attempt is -1 before the first */
    int64_t started_ns;
    uint64_t highest_step;
    bool uses_runtime;
    struct buffer past; /* of struct event: those of this attempt */
    struct supervisor own;
    struct fifo outputs;
};

/* `held` is NULL, or a lease that this launcher may claim without having been in the job. */
void follower_begin(struct follower *follower, struct follower_policy policy,
                    const struct lease *held, int64_t now);
void follower_free(struct follower *follower);
void follower_handle(struct follower *follower, struct input input, int64_t now);
/* Adds this launcher's past to what it says of itself. Due before each join, and before it begins a
 * membership of its own. */
void follower_introduce(const struct follower *follower, struct applicant *applicant);
/* Any message from the coordinator. */
void follower_hear(struct follower *follower, int64_t now);
/* False if there is none. */
bool follower_next(struct follower *follower, struct output *output);
/* The lease's legacy, with what this launcher has seen since its last heartbeat. */
struct legacy follower_legacy(const struct follower *follower);
/* How long any follower watches a lease stand still before it claims the next term. */
int64_t follower_longest_patience_ns(int64_t peer_timeout_ns);
bool follower_table_is_complete(void);
