/* The running job, as the adapter's files and the reports share it. */
#pragma once

#include <fcntl.h>
#include <jansson.h>

#include "config/base/clock.h"
#include "launcher/base/stream.h"
#include "launcher/base/support.h"
#include "launcher/net/interfaces.h"
#include "launcher/plan/plan.h"
#include "launcher/policy/disk_watch.h"
#include "launcher/policy/health.h"
#include "launcher/policy/supervisor.h"
#include "launcher/system/hooks.h"
#include "launcher/system/mpi/host.h"
#include "launcher/system/process/children.h"
#include "launcher/system/process/keeper.h"
#include "launcher/system/process/port.h"
#include "runtime/protocol/run_folder.h"

#define ERROR_FILE_VARIABLE "TORCHELASTIC_ERROR_FILE"
#define TIMINGS_FILE "timings.jsonl"
enum { LINES_FILE_FLAGS = O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC };

/* Node 0 has one of these for every rank, and the other machines keep it up to date. */
struct worker {
    char host[HOST_BYTES];
    pid_t pid;
    bool exited;
    int status;      /* from waitpid, once it has exited */
    int start_error; /* an errno, if it never ran */
    int stopped_by;  /* a signal, while it is stopped */
    int ticks_stopped;
    bool terminated, killed; /* by us */
    int mpi_abort_status;    /* 0 unless it has called MPI_Abort */
    int ticks_since_mpi_abort;
    bool in_mpi;                   /* between MPI_Init and MPI_Finalize */
    bool began_mpi;                /* it has called MPI_Init */
    bool mpi_overdue;              /* MPI's start has outlasted its deadline in this worker */
    int64_t starting_mpi_since_ns; /* as its runtime says; or 0 */
    bool dumping;                  /* it has been asked for its Python stack */
    bool killed_for_memory;
    struct card_reading card_told; /* at the last warning about its GPU */
    struct stream streams[STREAM_COUNT];
    json_t *recorded_error; /* from its error file, or NULL */

    struct connection *link;
    pid_t runtime_pid;   /* the process that joined, which may be behind a wrapper; or 0 */
    enum phase phase;    /* as its link closed, or as the attempt began to fail */
    enum stage stage;    /* as its link closed */
    uint64_t step;       /* likewise */
    bool released;       /* it left the loop because another worker failed */
    bool rescuing;       /* it has been told to write a rescue, and has not answered yet */
    int error_code;      /* from its runtime */
    char *error;         /* likewise, or NULL */
    struct buffer stack; /* at its crash, or at the hang */
};

/* This launcher's part of one attempt. */
struct seat {
    int world;
    int first; /* rank */
    int machine, machines;
    int place, places; /* among the launchers */
    int port;
    int log_number; /* or -1 for the next free one */
    uint64_t job_instance;
};

/* The speed, over the last few seconds. */
struct meter {
    struct mark {
        int64_t at_ns;
        uint64_t step, samples;
    } older, newer;
    uint64_t last_step;
    double steps_per_s, samples_per_s;
};

/* The workers' answers to LINK_BOOTSTRAP, as far as they have come. */
struct bootstrap {
    int answers;
    bool vetoed;
    struct buffer id;
};

/* One look at the run folder. It has its own copies, since it may be made on another thread. */
struct survey {
    uv_work_t work;
    struct run_folder folder;
    int events_fd, timings_fd;
    bool has_control, may_restore;
    int result; /* of run_folder_locate, as are the next two */
    struct path found;
    struct fault fault;
    bool has_lost_files;
    bool reopened_events, reopened_timings, remade_control;
};

/* mpi_start.c's. A time is 0 while there is no such wait. */
struct mpi_start {
    int64_t in_program_since_ns, absent_since_ns;
    bool has_read_stacks;
};

struct attempt {
    bool active, aborted, diagnosing, sweeping;
    int world;
    int first, end;         /* the ranks that run here */
    struct worker *workers; /* by rank */
    struct keeper keeper;
    struct watch *news;
    struct port port;
    uint64_t memory_kills, recent_memory_kills; /* the cgroup's count, at two earlier times */
    int64_t started_ns;
    struct fault start_fault; /* why the attempt as a whole could not start, if so */

    char link_name[48];
    struct watch *listener;
    struct connection *connections;
    int board_fd, arena_fd;
    struct board *board;
    struct bootstrap bootstrap_here, bootstrap_of_all; /* by worker; on node 0, by node */

    struct health health;
    struct disk_watch disk;
    struct mpi_start mpi_start;
    struct sample *samples;
    struct sample *timed; /* as of the last line of timings.jsonl */
    struct meter meter;
    struct buffer hang; /* in words, if there was one */
    int ticks, ticks_failing;
    bool was_excused; /* at the last checkup */
    uint64_t progress_here;
    int64_t progress_here_at_ns;
    uint64_t output_elsewhere; /* in bytes */
    int excused_elsewhere;     /* machines */
    int dump_ticks_left;       /* while hung Python workers print their stacks */
    struct stack_reader *stack_readers;
    int crashes_read;

    struct path log_folder, error_folder; /* empty without one */
    bool rescued;
    uint64_t step_left_aside; /* by a rescuer that is not on node 0; or 0 */
    char *why_no_rescue;
    char *lost_node; /* the first, in words */
};

struct job {
    const struct plan *plan;
    const struct settings *settings;
    uv_loop_t loop;
    uv_timer_t timer, tick;
    struct console console;
    struct hooks *hooks;
    struct supervisor supervisor;
    struct attempt attempt;
    unsigned users_mpi_parameters; /* a bit for each that hosting.c must leave alone */
    int attempt_number;            /* from 0 */
    int64_t longest_start_ns;      /* from an attempt's start to its first step */
    bool dispatching;
    int stop_signal;

    /* On several machines, node 0 has the first, and the others have the second. */
    struct coordinator *coordinator;
    struct follower *follower;
    bool following; /* the decisions are node 0's */
    struct seat seat;
    int *rank_counts; /* per place */
    char master[INET6_ADDRSTRLEN];
    struct interfaces interfaces; /* by which this machine meets the others */
    struct mpi_host mpi;
    char *network; /* for NETWORK_VARIABLE, or NULL */

    struct watch *signals;
    struct inheritance inheritance;
    struct pid_list strangers; /* children that we had before we started any */
    bool shares_terminal;      /* with rank 0 */
    bool terminal_interrupt;   /* the signal in hand came from the terminal */
    int64_t suspended_ns;

    bool has_folder;
    struct path default_folder; /* where the name must be known beforehand; else empty */
    struct run_folder folder;
    bool folder_moved, folder_removed, surveying;
    struct survey survey;
    int64_t next_survey_ns;
    int events_fd;
    int timings_fd;
    int64_t began_ns, timed_at_ns, next_progress_ns;
    struct control *control;
    struct plan *resized,
        *next_plan; /* for another worker count: in force, and from the next attempt */
    struct path log_root, real_log_root; /* as shown, and resolved */
    int next_log_number;
    bool uses_runtime, has_checkpoint, finished, refused;
    uint64_t saved_step;
    json_t *recorded_error; /* this machine's, of the latest attempt; or NULL */
    bool warned_of_output;

    int status; /* -1 until the verdict */
};

static inline bool attempt_has(const struct attempt *attempt, int rank) {
    return rank >= attempt->first && rank < attempt->end;
}

static inline struct status_page *attempt_page(const struct attempt *attempt, int rank) {
    return &attempt->board->pages[rank - attempt->first];
}

/* job.c */
/* The clock of all deadlines. It stands still during Ctrl-Z. */
int64_t job_now(const struct job *job);
/* Something that has happened on this machine. */
void job_event(struct job *job, struct event event);
/* Something that holds for the whole job. */
void job_supervise(struct job *job, struct event event);
/* Goes on without node 0, which has been told of `past`, until the attempt here has ended. */
void job_take_over(struct job *job, const struct event *past, size_t count);
void job_conclude(struct job *job, int status);
/* On one machine: from the next step on. */
int job_resize(struct job *job, int workers, struct fault *fault);
/* A line for the console of every machine. */
void job_announce(struct job *job, const char *format, ...) PRINTF_LIKE(2, 3);
/* Leaves without waiting for output that nobody reads. */
_Noreturn void job_abandon(struct job *job);

/* orders.c */
/* Does this machine's part of an action. */
void orders_carry_out(struct job *job, struct action action);
void orders_resume_streams(struct job *job);

/* hosting.c */
int hosting_open(struct job *job, struct fault *fault);
int hosting_begin_attempt(struct job *job, struct fault *fault);
/* May leave a descriptor in `*inherited_fd`, which the worker is to inherit. */
int hosting_add_rank(struct job *job, int rank, struct environment *own, int *inherited_fd,
                     struct fault *fault);
/* Appends a clause on which network Open MPI uses here and why, if that is known. */
void hosting_describe_network(const struct job *job, struct buffer *out);
void hosting_tick(struct job *job);

/* error_files.c */
void error_files_open(struct job *job);
void error_files_add_rank(const struct job *job, int rank, struct environment *own);
/* Once the rank has failed with that status. */
void error_files_read(struct job *job, int rank, int code);
void error_files_close(struct job *job);
void error_files_conclude(struct job *job);

/* mpi_start.c */
/* On every tick of a calm attempt. `excused` if something outside holds the workers up. */
void mpi_start_check(struct job *job, bool excused);

/* condition.c */
void condition_open(struct job *job);
void condition_check(struct job *job, int rank);

/* timings.c */
void timings_tick(struct job *job);
void timings_end_attempt(struct job *job);

/* disk.c */
void disk_tick(struct job *job);

/* folder.c */
void folder_tick(struct job *job);
/* Brings the paths in `job` up to date now. Fails if there is a run folder that cannot be found. */
int folder_find(struct job *job, struct fault *fault);

/* meter.c */
void meter_tick(struct job *job);
/* "step 40/1175  loss 0.5123  lr 0.002  81,000 samples/s  14 s left" */
void meter_describe(const struct job *job, struct buffer *out);

/* control.c */
int control_open(struct job *job, struct fault *fault);
/* Has requests noticed at once, in the control folder that is there now. */
void control_watch(struct job *job);
void control_tick(struct job *job);
/* One machine's part of the answer to `accel-ctl stacks`. */
void control_read_stacks(struct job *job);
void control_take_stacks(struct job *job, const char *text);
void control_close(struct job *job);
void control_free(struct job *job);

/* status.c */
json_t *status_describe(const struct job *job);

/* signals.c */
int signals_open(struct job *job);
void signals_read(void *job);
/* Slurm's warning of pre-emption, or 0. */
int signals_warning(const struct job *job);

/* attempt.c */
void attempt_start(struct job *job);
void attempt_free(struct job *job);
void attempt_signal(struct job *job, int rank, int signal);
/* Sends SIGCONT, if the worker is stopped. */
void attempt_wake(struct job *job, int rank);
void attempt_on_keeper_exit(struct job *job, int status);
/* The process that does the rank's work, or 0 if there is none any more. */
pid_t attempt_main_process(const struct job *job, int rank, int signal);

/* links.c */
int links_open(struct job *job);
/* Handles what the rank has sent, as must be done before its exit is. */
void links_catch_up(struct job *job, int rank);
void links_order(struct job *job, int rank, int kind);
/* Returns how many answers there now are. */
int bootstrap_add(struct bootstrap *bootstrap, bool able, const void *id, size_t size);
void links_finish_bootstrap(struct job *job, bool able, const void *id, size_t size);
void links_close(struct job *job);

/* checkup.c */
void checkup_start(struct job *job);
void checkup_tick(struct job *job);
/* The last samples, once the workers have ended. */
void checkup_finish(struct job *job);
/* Gives the supervisor this event for each rank that the health check blames. */
void checkup_blame_each(struct job *job, enum event_kind kind);
void checkup_diagnose(struct job *job);

/* stacks.c */
/* Reads the stacks of `pids`, one per local rank or 0, into the workers. With `thread` set, the one
 * process has crashed in that thread. `done` may be called before this returns. */
void stacks_read(struct job *job, const pid_t *pids, pid_t thread, void (*done)(void *),
                 void *context);
void stacks_read_all(struct job *job, void (*done)(void *job));
void stacks_tick(struct job *job);
void stacks_cancel(struct job *job);
void stacks_on_exit(struct job *job, pid_t pid);

/* records.c */
void records_name_folder(struct job *job);
/* The first number that no attempt's logs have. */
int records_free_log_number(struct job *job);
int records_open_folder(struct job *job, struct fault *fault);
int records_prepare_logs(struct job *job, struct fault *fault);
void records_begin_attempt(struct job *job);
/* Takes `fields` over. */
void records_event(struct job *job, const char *kind, json_t *fields);
/* Says a line, and records it as an event of that kind. */
void records_say(struct job *job, const char *kind, const char *format, ...) PRINTF_LIKE(3, 4);
