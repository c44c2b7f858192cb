/* Supervision as a pure state machine: (state, event, time) -> actions.
 *
 * An attempt runs until every worker is reaped and has closed its link, and then until what they
 * left behind is gone. Only then does the next begin, or the one verdict fall. The first failure is
 * the attempt's cause, and whatever follows is a consequence, unless it only complains of a peer.
 * Every wait has a deadline, except for processes that have been sent SIGKILL. A deadline that
 * kills is put off while a save is moving, and until a full grace after it. */
#pragma once

#include "config/base/buffer.h"
#include "launcher/policy/restarts.h"

/* `timeout` and some wrappers pass one Ctrl-C on twice. */
#define ECHO_NS (50 * NS_PER_MS)

enum event_kind {
    EVENT_CANNOT_START,    /* rank; code: the status to exit with */
    EVENT_EXITED,          /* rank; code: its status as a shell gives it */
    EVENT_EXITED_FOR_PEER, /* likewise, with last words that complain of a lost peer */
    EVENT_JOINED,          /* rank: its runtime has connected */
    EVENT_LEFT,            /* rank: its link has closed; code: enum stage; step: the last that it
                              finished in this attempt, or 0 */
    EVENT_FAILED,          /* rank: its runtime reports a lasting error; code: the status for it */
    EVENT_FAULTED,         /* likewise, for a GPU or network, which may work in another attempt */
    EVENT_STOPPING,        /* the workers have agreed to stop; code: the signal, 0 or LINK_PAUSED */
    EVENT_OFFER,           /* rank; code: whether it can rescue; step */
    EVENT_RESCUED,         /* rank; code: whether it has written its step; step */
    EVENT_ABANDONED,       /* rank: it has gone, and the others wait for it */
    EVENT_HUNG,            /* rank: once for each that is to blame */
    EVENT_DIAGNOSED,
    EVENT_KEEPER_LOST,
    EVENT_SWEPT,          /* no process of the attempt is left; code: enum pardon */
    EVENT_SIGNAL,         /* code: INT, TERM, HUP or QUIT; or PIPE when nobody reads our output */
    EVENT_RELAYED_SIGNAL, /* likewise, on another machine, where the same Ctrl-C may have gone too
                           */
    EVENT_WARNING,        /* of pre-emption */
    EVENT_GATHERED,       /* code: the attempt's workers; rank: how many of them node 0 has */
    EVENT_GAVE_UP,        /* on gathering; code: the status to exit with */
    EVENT_NODE_LOST,      /* rank: its first; code: how many it had */
    EVENT_REGROUP,        /* the next attempt would have other workers than this one */
    EVENT_TIMER,
    EVENT_LOOP_ENDED, /* and so its last save is on disk */
    EVENT_STATELESS,  /* rank: its runtime keeps no state, so it counts as never linked */
    EVENT_SAVING,     /* rank, on every tick for as long as it saves; code: whether it is moving */
    EVENT_FOLDER_REMOVED,
    EVENT_KINDS,
};

struct event {
    enum event_kind kind;
    int rank;
    int code;
    uint64_t step;
};

enum action_kind {
    ACTION_GATHER,        /* wait for enough machines, then send EVENT_GATHERED */
    ACTION_START,         /* the next attempt */
    ACTION_PAUSE,         /* ask workers to save and leave at the next step boundary */
    ACTION_SIGNAL,        /* rank; code: the signal */
    ACTION_DISMISS,       /* rank: TERM, unless it is training and so will hear of the abort */
    ACTION_ASK_STOP,      /* code: the signal, for every worker */
    ACTION_HURRY,         /* ask workers to give up the step in flight for a rescue */
    ACTION_ABORT,         /* end the workers' waits */
    ACTION_RESCUE,        /* rank */
    ACTION_RELEASE,       /* let the workers that have offered go */
    ACTION_DIAGNOSE,      /* take stacks, then send EVENT_DIAGNOSED */
    ACTION_GRACE_RAN_OUT, /* code: whether a save was standing still */
    ACTION_SWEEP,         /* code: whether by force */
    ACTION_REPORT,  /* the attempt is over; `decision` says what follows; code: the rank whose exit
                       was the cause, or -1 */
    ACTION_VERDICT, /* code: the status to exit with */
    ACTION_GRACE_EXTENDED, /* for a save; at most once in an attempt */
};

struct action {
    enum action_kind kind;
    int rank;
    int code;
};

enum cause_kind {
    CAUSE_NONE,
    CAUSE_CANNOT_START,
    CAUSE_EXITED,
    CAUSE_REPORTED,
    CAUSE_LEFT,
    CAUSE_HUNG,
    CAUSE_KEEPER_LOST,
    CAUSE_NODE_LOST,
};

struct cause {
    enum cause_kind kind;
    int rank;
    int status; /* the job's, if it ends with this attempt */
};

enum link_state { NEVER_LINKED, LINKED, OFFERED, UNLINKED };

struct rank_state {
    bool alive, hung, killed, can_rescue;
    enum link_state link;
    uint64_t offered_step;
};

enum supervision { GATHERING, SUPERVISING, SWEEPING, BACKING_OFF, DECIDED };
enum rescue_state { NO_RESCUE, AWAITING_CULPRIT, DIAGNOSING, AWAITING_OFFERS, RESCUING, RELEASED };
enum extension { NOT_EXTENDED, EXTENDED, EXTENSION_ANNOUNCED };

struct supervisor_policy {
    int workers;
    bool gathers; /* each attempt's workers are known only with EVENT_GATHERED */
    int64_t grace_ns;
    int64_t max_restarts;
    int warning_signal;
    bool resumes; /* the run folder has a checkpoint, so the program is going to use the runtime */
};

struct supervisor {
    struct supervisor_policy policy;
    enum supervision phase;
    struct restarts restarts;
    struct restart_decision decision;
    int stop_signal;
    bool final; /* no attempt may follow this one */
    bool warned;
    bool folder_removed;
    int64_t first_interrupt_ns;
    int64_t stop_deadline_ns, hurry_at_ns;

    /* The attempt: */
    struct rank_state *ranks;
    int alive, linked, offered;
    int first_node_workers;
    bool paused; /* the workers have agreed to ACTION_PAUSE */
    struct cause cause;
    bool lasting; /* the cause would end another attempt on the same machines too */
    enum rescue_state rescue;
    int rescuer;
    bool forced;
    int64_t started_ns, deadline_ns;
    int64_t spared_until_ns;  /* for the sake of a save, no deadline kills before this */
    int64_t stalled_until_ns; /* how long the last news of a save that stands still holds */
    enum extension extension;
    uint64_t highest_step;

    struct buffer actions; /* of struct action; the caller carries them out, and empties it */
};

/* Asks for the first attempt. */
void supervisor_begin(struct supervisor *supervisor, struct supervisor_policy policy, int64_t now);
void supervisor_handle(struct supervisor *supervisor, struct event event, int64_t now);
/* When EVENT_TIMER is next due, or NEVER. */
int64_t supervisor_next_timer(const struct supervisor *supervisor);
/* Whether the attempt runs on with no failure and no stop. */
bool supervisor_is_calm(const struct supervisor *supervisor);
/* Whether the table of phases and events has an entry for every pair. */
bool supervisor_table_is_complete(void);
void supervisor_free(struct supervisor *supervisor);
