/* The state of an agent, for the files of this folder alone. */
#pragma once

#include "launcher/agent/agent.h"
#include "launcher/agent/site.h"
#include "launcher/base/stream.h"
#include "launcher/policy/disk_watch.h"
#include "launcher/policy/health.h"
#include "launcher/system/mpi/host.h"
#include "launcher/system/process/children.h"
#include "runtime/protocol/protocol.h"

struct worker {
    struct worker_facts facts;
    struct stream streams[STREAM_COUNT];
    struct connection *link;
    struct buffer stack;    /* at its crash, or at the hang */
    json_t *recorded_error; /* from its error file, or NULL */
    bool killed;            /* by us */
    bool rescuing;          /* it has been told to write a rescue, and has not answered yet */
    bool blamed;            /* for a hang */
    bool dumping;           /* it has been asked for its Python stack */
    bool is_replacement;
    bool is_absent;   /* from the newest group */
    bool wants_group; /* and has yet to be answered */
    int ticks_since_mpi_abort;
    int64_t starting_mpi_since_ns; /* as its runtime says; or 0 */
    struct card_reading card_told; /* at the last warning about its GPU */
};

enum attempt_stage {
    NO_ATTEMPT,
    PREPARING, /* an errand makes what the workers need on disk, and in PMIx */
    RUNNING,   /* there is a keeper */
    TIDYING,   /* an errand removes those things again */
    SWEPT,
};

struct attempt {
    enum attempt_stage stage;
    int number;
    struct start start;
    int first, end;         /* the ranks that run here */
    struct worker *workers; /* from `first` on */
    bool aborted, diagnosing, sweeping;
    int64_t started_ns;
    struct errand *errand; /* for which the stage waits: while RUNNING, that of an error file */
    int errand_ticks;
    bool has_stalled_reading;

    struct keeper keeper;
    struct watch *news;
    int keeper_status;                          /* once its pid is 0 */
    int keeper_stopped_ticks;                   /* 0 unless it is stopped */
    uint64_t memory_kills, recent_memory_kills; /* the cgroup's count, at two earlier times */
    struct path error_folder;                   /* empty without one */
    struct mpi_world mpi_world;

    bool may_replace;       /* so the keeper holds the workers' pipes open */
    bool is_recoverable;    /* a worker here has said so, and given the next */
    struct buffer briefing; /* for replacements */
    struct group_news group;
    struct buffer absent; /* of int32_t: the ranks that are not in that group */

    struct board *board;
    struct links *links;
    struct sampler *sampler;
    struct stack_reader *stack_readers;
    int crashes_read;
    int dump_ticks_left;     /* while hung Python workers print their stacks */
    int64_t in_mpi_since_ns; /* of a program that calls MPI itself; or 0 */
    bool has_read_mpi_stacks;
};

struct agent {
    struct agent_setup setup;
    const struct settings *settings;
    const struct plan *plan; /* the setup's, or `resized` */
    struct plan *resized;
    uint64_t term, instance; /* of the coordinator */
    struct attempt attempt;
    struct site site;
    struct path folder_name; /* as the coordinator has given it; or empty */
    int lock_fds[2];

    struct mpi_host *mpi;
    char *network;                 /* for NETWORK_VARIABLE, or NULL */
    unsigned users_mpi_parameters; /* a bit for each that we must leave alone */
    struct buffer network_choice;  /* where the user has chosen MPI's interfaces, if so */

    struct pid_list strangers; /* children that we had before we started any */
    bool shares_terminal;      /* with rank 0 */
    bool terminal_interrupt;   /* the last stop came from the terminal */
    bool is_stopping, uses_runtime;
    bool has_warned[WARNING_TOPICS];
    json_t *recorded_error; /* of the latest attempt; or NULL */
};

static inline bool attempt_has(const struct attempt *attempt, int rank) {
    return rank >= attempt->first && rank < attempt->end;
}

static inline struct worker *attempt_worker(const struct attempt *attempt, int rank) {
    return &attempt->workers[rank - attempt->first];
}

static inline struct status_page *attempt_page(const struct attempt *attempt, int rank) {
    return &attempt->board->pages[rank - attempt->first];
}

static inline int64_t agent_now(const struct agent *agent) {
    return services_now(agent->setup.services);
}
