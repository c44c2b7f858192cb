/* Supervision as a pure state machine: (state, event, time) -> actions.
 *
 * An attempt runs until every worker is reaped and has closed its link, and then until what they
 * left behind is gone. Only then does the next begin, or the one verdict fall. The first failure is
 * the attempt's cause, and whatever follows is a consequence, unless it only complains of a peer.
 * Every wait has a deadline, except for processes that have been sent SIGKILL. A deadline that
 * kills is put off while a save is moving, and until a full grace after it.
 *
 * A lost worker whose peers can go on without it is no failure of the attempt: see recovery.h. */
#pragma once

#include "config/base/buffer.h"
#include "launcher/base/support.h"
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
    EVENT_RECOVERABLE, /* rank; code: whether it can outlive a peer */
    EVENT_IN_BATCH, /* rank, before its EVENT_LEFT; code and step: its page's open_batch and step */
    EVENT_READY,    /* rank: its replacement asks to become a member */
    EVENT_AWAITS,   /* rank: it stands still for a replacement; step: the group's number */
    EVENT_REJOINED, /* rank; step: the one whose state its replacement has */
    EVENT_CANNOT_RECOVER, /* rank */
    EVENT_DIGEST,         /* rank; code and step: the code and the number of a LINK_DIGEST */
    EVENT_TAINTED,        /* rank; code and step: likewise, of a LINK_TAINTED */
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
    ACTION_GROUP,          /* tell every machine the newest group, and whether anybody is ready */
    ACTION_CARRY_ON,       /* the diagnosis is over, and the attempt is not */
    ACTION_REPORT_LOSS,    /* rank: its lost process has been reaped */
    ACTION_REPLACE,        /* rank */
    ACTION_REPORT_RETURN,  /* rank: its replacement has rejoined */
    ACTION_REPORT_DISSENT, /* no rescue; rank: whose replica differs from the majority's, or -1 */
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

/* A rank's way from its loss back into the job. */
enum absence {
    NOT_ABSENT,
    ABSENT_LEAVING,   /* it is lost, but a member until its link has closed */
    ABSENT_UNREAPED,  /* the others go on, and its process has yet to exit */
    ABSENT_STARTING,  /* from here on its process is the replacement */
    ABSENT_READY,     /* it waits to be made a member */
    ABSENT_REJOINING, /* it is a member, and gets the state from its peers */
    ABSENT_FOR_GOOD,  /* the attempt ends without it */
};

enum consent { CONSENT_UNSAID, CONSENT_GIVEN, CONSENT_REFUSED };

/* Why a loss has ended the attempt. */
enum obstacle {
    NO_OBSTACLE,
    OBSTACLE_ENDING,       /* a stop, a pause or a warning had come */
    OBSTACLE_ERROR,        /* a runtime has reported one, or a replacement cannot be run */
    OBSTACLE_MACHINE_LOST, /* or its keeper */
    OBSTACLE_TOO_EARLY,    /* a member has yet to consent */
    OBSTACLE_REFUSED,
    OBSTACLE_PEER_GONE, /* another member has left, or has failed during the diagnosis */
    OBSTACLE_STEP_GIVEN_UP,
    OBSTACLE_NO_SURVIVOR,
    OBSTACLE_BUDGET,
    OBSTACLE_TOO_MANY,
    OBSTACLE_REPLACEMENTS_FAIL,
    OBSTACLE_BAD_MACHINE,
    OBSTACLE_SAME_BATCH,
    OBSTACLE_GAVE_UP, /* EVENT_CANNOT_RECOVER */
};

/* The micro-batch in which a process died. */
struct fatal_batch {
    uint64_t step;   /* the last one finished */
    int number;      /* plus 1, or 0 for none */
    bool was_killed; /* by SIGKILL or for a hang, which need not be the micro-batch's doing */
};

/* What recovery in place knows of a rank. It outlasts the rank's processes. */
struct rank_history {
    enum absence absence;
    bool is_member, is_replacement;
    bool owes_group;      /* the members may be waiting for it, so its loss needs a new group */
    bool is_last_straw;   /* the membership's to set: one more failure would drop its machine */
    struct cause loss;    /* the latest, as are the next four */
    bool loss_was_killed; /* by us */
    int64_t loss_number, restart_number, exit_due_ns;
    int64_t absent_since_ns, replaced_ns;
    uint64_t rejoined_step;  /* UINT64_MAX until the latest replacement has rejoined */
    int failed_replacements; /* in a row */
    struct fatal_batch death;
};

struct recovery {
    bool is_wanted; /* a worker has said whether it can outlive a peer */
    uint32_t group;
    bool lost_in_batch; /* of the last member to be lost */
    int unsettled;      /* ranks that are on their way back */
    int64_t losses;
    int last_lost;
    enum obstacle obstacle;
    int64_t ended_ns;       /* when the attempt began to end, or NEVER */
    bool cause_is_reported; /* the attempt's cause is a loss that has had its own summary */
    struct {
        int first, second; /* the ranks */
        struct fatal_batch batch;
    } repeat; /* of a death in one micro-batch */
};

struct rank_state {
    bool alive, hung, killed, can_rescue;
    enum link_state link;
    uint64_t offered_step, left_step;
    int exit_status;
    enum consent consent;
    bool awaits; /* in the newest group */
    struct fatal_batch open_batch;
    struct rank_history history;
};

static inline bool rank_has_open_link(const struct rank_state *rank) {
    return rank->link == LINKED || rank->link == OFFERED;
}

/* A link may outlive the worker's own process, if that was only a wrapper around the trainer. */
static inline bool rank_is_present(const struct rank_state *rank) {
    return rank->alive || rank_has_open_link(rank);
}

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
    bool wants_pause;
    bool paused;      /* the workers have agreed to ACTION_PAUSE, or were interrupted for it */
    bool interrupted; /* aborted for a stop or a pause, which cannot wait for absent ranks */
    struct recovery recovery;
    struct cause cause;
    bool lasting; /* the cause would end another attempt on the same machines too */
    enum rescue_state rescue;
    int rescuer;
    struct buffer digests; /* the EVENT_DIGESTs so far */
    bool is_tainted;       /* a wrong value may have reached every worker, so there is no rescue */
    bool forced;
    int64_t started_ns, deadline_ns;
    int64_t spared_until_ns;  /* for the sake of a save, no deadline kills before this */
    int64_t stalled_until_ns; /* how long the last news of a save that stands still holds */
    enum extension extension;
    uint64_t highest_step;

    struct buffer actions; /* of struct action; the caller carries them out, and empties it */
};

static inline void supervisor_act(struct supervisor *supervisor, enum action_kind kind, int rank,
                                  int code) {
    *(struct action *)must_have(buffer_extend(&supervisor->actions, sizeof(struct action))) =
        (struct action){kind, rank, code};
}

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
