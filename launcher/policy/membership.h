/* The coordinator's policy, as a pure state machine around the supervisor: who takes part in each
 * attempt, who waits as a spare, who is lost or sent away, and when to stop waiting for more.
 *
 * After every call that gives it something, take effects with membership_next until there is none.
 * The state is that of the moment at which an effect arose, until the next is taken. */
#pragma once

#include "launcher/base/fifo.h"
#include "launcher/policy/blame.h"
#include "launcher/policy/lease.h"
#include "launcher/policy/roster.h"
#include "launcher/policy/silence.h"
#include "launcher/policy/supervisor.h"

struct membership_policy {
    struct supervisor_policy supervision;
    int least, most;  /* launchers that an attempt needs, and node ranks */
    int places;       /* launchers in an attempt at most; the rest are spares */
    int max_failures; /* or 0 to drop nobody */
    int64_t peer_timeout_ns, join_timeout_ns, last_call_ns;
    bool is_closed;    /* srun and mpirun start no launcher a second time */
    bool was_requeued; /* so the same job has run before, and nobody is watching it start */
};

enum effect_kind {
    EFFECT_ACTION,   /* the supervisor's, for the holder of its rank or for all who take part */
    EFFECT_PING,     /* for every member */
    EFFECT_JOINED,   /* member: it is taken in as soon as the attempt allows */
    EFFECT_SPARE,    /* member */
    EFFECT_SUSPECT,  /* member; ns: its silence */
    EFFECT_LOST,     /* member; code: enum loss; ns: its silence */
    EFFECT_EXPEL,    /* member; code: the failures that it has caused, or 0 for a newcomer's */
    EFFECT_TOLERATE, /* member; code: likewise. The job cannot do without it */
    EFFECT_WAITING,  /* for the missing; a reminder */
    EFFECT_GIVE_UP,  /* code: enum shortage; member, for SHORT_OF_SOUND_NODES. A verdict follows */
    EFFECT_RESIGN,   /* code: the failures that our own machine has caused, or 0 if it is cut off */
};

enum shortage { SHORT_AT_TIMEOUT, SHORT_FOR_GOOD, SHORT_OF_SOUND_NODES };

struct effect {
    enum effect_kind kind;
    int member, code;
    int64_t ns;
    struct action action;
};

/* What the policy knows of a member, beside the roster. */
struct member_state {
    int64_t heard_ns;
    bool suspected, swept, diagnosed;
    bool can_succeed; /* it sees the lease */
    bool newcomer;    /* it came after the job had begun, and has yet to get going */
    bool unwanted, tolerated, is_spare;
};

struct membership {
    struct membership_policy policy;
    struct supervisor supervisor;
    struct roster roster;
    struct member_state *states; /* per member */
    struct blame blame;
    int attempt; /* the current one's number, or between two the next one's */
    bool has_started, has_resigned;
    int workers;      /* as resized, or 0 */
    int pinned;       /* the number of launchers to which the program's state ties it, or 0 */
    bool can_requeue; /* the coordinator's to set: Slurm would give the job other machines */
    bool lacks_node;  /* the verdict is for want of one */

    bool gathering;
    int64_t gathering_since_ns, last_join_ns, next_reminder_ns, next_ping_ns, last_tick_ns;
    int expected; /* launchers of the last term, while a successor waits for them */
    int cut_off, cut_off_successors; /* members that have fallen silent since the last start */
    int unswept, undiagnosed;

    struct fifo effects;
    size_t actions_taken;
    bool owes_dismissal;
};

/* `legacy` is NULL unless this coordinator succeeds another. */
void membership_begin(struct membership *membership, struct membership_policy policy,
                      const struct applicant *self, const struct legacy *legacy, int64_t now);
void membership_free(struct membership *membership);
bool membership_next(struct membership *membership, struct effect *effect, int64_t now);

/* Returns what roster_join does. */
int membership_join(struct membership *membership, const struct applicant *applicant, int64_t now);
void membership_lose(struct membership *membership, int member, enum loss how, int64_t now);
/* An event from that member's agent. False if it makes no sense. What belongs to an earlier attempt
 * is not heard. */
bool membership_report(struct membership *membership, int member, int attempt, struct event event,
                       int64_t now);
/* An event that holds for the whole job. */
void membership_handle(struct membership *membership, struct event event, int64_t now);
void membership_tick(struct membership *membership, int64_t now);
/* From the next step on. The number is within membership_least and membership_capacity. */
void membership_resize(struct membership *membership, int workers, int64_t now);

/* These have no effects. */
void membership_hear(struct membership *membership, int member, int64_t now);
/* The program has state for each worker, so the present number of launchers must stay. */
void membership_pin(struct membership *membership);
int membership_least(const struct membership *membership);
int membership_capacity(const struct membership *membership, int workers);
/* Whether the member takes part in the attempt of that number, and it has not ended. */
bool membership_is_current(const struct membership *membership, int member, int attempt);
/* The failures for which it should be dropped, or 0. */
int membership_grievance(const struct membership *membership, int member, int64_t now);
struct legacy membership_legacy(const struct membership *membership);
