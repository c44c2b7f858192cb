/* A model of a cluster around the real policy: launchers, their workers, the network between them
 * and the run folder. It uses the policy as the adapters do, and checks safety as it goes.
 *
 * Time passes in turns. In each, every launcher that is not frozen does what has come due. Workers
 * are processes of their own, so they go on while their launcher is frozen. */
#pragma once

#include "launcher/policy/follower.h"
#include "launcher/policy/membership.h"
#include "tests/unit/seeded.h"

#define TURN_NS (100 * NS_PER_MS)
#define TICK_NS (250 * NS_PER_MS)

enum {
    JOB = 7,
    MOST_LAUNCHERS = 10,
    MOST_PUPPETS = 3, /* of a launcher */
    MOST_CALLERS = 32,
    MOST_TERMS = 64,
    MOST_MEMBERS = MOST_LAUNCHERS + MOST_SPARES,
};

/* Each history draws from a few of these, since some bugs hide behind any other fault. */
enum fault_kind {
    KILL,
    POWER_LOSS,
    FREEZE,
    PARTITION,
    RESET,
    CUT,
    SLOW_DISK,
    CRASH,
    HANG,
    JOIN,
    BAD_NODE,
    RELAUNCH,
    RESIZE,
    STOP,
    FAULT_KINDS,
};

enum tally {
    SUCCESSES,
    OWED_SUCCESSES,
    TAKEOVERS,
    OUTBIDS,
    DEPOSALS,
    LOST_VERDICTS,
    FENCED_COMMITS,
    CUT_OFF_RESIGNATIONS,
    BLAMED_RESIGNATIONS,
    DROPS,
    TOLERATED,
    NEWCOMERS_SENT_AWAY,
    SPARES_PROMOTED,
    RESIZES,
    RESCUES,
    REQUEUES,
    SPENT_BUDGETS,
    FRESH_JOBS,
    TALLIES,
};

enum note_kind { NOTE_HELLO, NOTE_PING, NOTE_EVENT, NOTE_CAN_SUCCEED, NOTE_INPUT, NOTE_CLOSE };

/* A message between two launchers. */
struct note {
    enum note_kind kind;
    int attempt;
    struct input input;
    int64_t arrives_ns;
};

enum direction { UP, DOWN }; /* to the coordinator, and from it */

struct connection {
    struct launcher *caller, *listener;
    struct applicant applicant;
    struct fifo notes[2];
    uint64_t term, instance; /* as accepted */
    int member;              /* or -1 until then */
    bool is_cut;
    struct connection *older;
};

/* A lease, and what the model knew when it was written. */
struct lease_file {
    struct lease lease;
    int failures, pinned;
    int64_t written_ns;
    bool can_publish; /* the term's own folder is in place */
};

/* The workers of one attempt, on all its machines. */
struct gang {
    uint64_t term, step, steps_here;
    int attempt, world, training;
    bool wants_pause, is_saving, has_ended;
    int stop_signal, end_code; /* the latter as for EVENT_STOPPING, or 0 after the last step */
    int64_t progress_ns;
    struct gang *older;
};

enum puppet_state { GONE, STARTING, TRAINING, WAITING, WRITING };

struct puppet {
    enum puppet_state state;
    bool is_hung;
    int signal;
};

struct simulated_agent {
    struct gang *gang; /* NULL between attempts */
    struct part part;
    struct puppet workers[MOST_PUPPETS];
    bool is_aborted, is_released, is_swept;
    struct fifo events;
};

enum office_state {
    NO_OFFICE,
    LINKING,
    MAKING_FOLDER,
    CHECKING,
    FENCING,
    IN_OFFICE,
    RESIGNING,
    CONCLUDING,
};

struct simulated_office {
    enum office_state state;
    int64_t disk_due_ns;
    struct lease_file file;
    bool is_fresh, lacks_sound_nodes;
    struct membership membership;
    struct connection *callers[MOST_CALLERS], *members[MOST_MEMBERS];
    struct gang *gang;
    int failures, pinned;
    int code; /* of the resignation or the verdict */
};

enum reading { NOT_READING, READING, HAS_READ };
enum flaw { SOUND, CRASHES, CANNOT_START };

struct launcher {
    struct cluster *cluster;
    int number, machine, side;
    struct applicant applicant;
    enum flaw flaw;
    bool sees_folder, is_alive, is_powered_off;
    bool was_removed; /* by a fault, a signal or the coordinator, rather than by giving up */
    bool is_founder;  /* it took part in a job's first attempt */
    bool was_spare;
    int64_t dies_ns, frozen_until_ns, apart_until_ns, disk_stalls_until_ns, next_tick_ns;

    struct follower follower;
    struct connection *connection;
    bool is_accepted;
    int dials, met; /* machines */
    int64_t next_dial_ns;
    uint64_t instance, known_instance; /* last joined, and last seen in a lease since */
    int last_attempt;

    enum reading reading;
    int64_t reading_due_ns, lease_age_ns; /* the latter when it was read */
    struct lease_file read;

    struct simulated_agent agent;
    struct simulated_office office;
};

struct cluster {
    uint64_t seed, random;
    int *tallies;
    int64_t now, calm_from_ns;
    unsigned faults; /* a bit for each kind */
    struct membership_policy policy;
    bool is_ranked, is_pinned, can_requeue, names_folder;
    int percent_sharing;
    uint64_t total_steps;

    struct launcher launchers[MOST_LAUNCHERS];
    int count;
    struct connection *connections;
    struct gang *gangs;

    struct lease_file files[MOST_TERMS];
    uint64_t term, fenced_below, committed, rescued;
    struct gang *publisher;

    uint64_t ended_instance; /* the last that got a verdict */
    bool was_stopped, program_failed;
    int64_t disturbed_until_ns; /* a living launcher may have been out of reach until then */
};

static inline int roll(struct cluster *cluster, int sides) {
    return (int)draw(&cluster->random, 0, (uint64_t)sides - 1);
}

/* cluster_simulation.c */
void sim_fail(const struct cluster *cluster, const char *what);
/* A delicate moment, at which a fault is far more likely than at others. */
void sim_tempt(struct launcher *launcher);
void sim_judge_verdict(const struct launcher *coordinator, int status);

/* Criterion's own assertions are too slow to pass millions of times. */
static inline void require(const struct cluster *cluster, bool condition, const char *what) {
    if (!condition)
        sim_fail(cluster, what);
}

/* simulated_network.c */
struct connection *sim_connect(struct launcher *caller, struct launcher *listener);
void sim_send(struct connection *connection, enum direction direction, struct note note);
bool sim_receive(struct connection *connection, enum direction direction, struct note *note);
void sim_reset(struct connection *connection);

/* simulated_folder.c */
int64_t sim_disk_due_ns(struct launcher *launcher);
/* Makes the file of the lease's term. False if there is one. */
bool sim_link(struct cluster *cluster, const struct lease_file *file);
void sim_rewrite(struct cluster *cluster, const struct lease_file *file);
void sim_fence(struct cluster *cluster, uint64_t term);
void sim_resume(struct cluster *cluster, struct gang *gang);
/* False if the gang's term has been fenced. */
bool sim_commit(struct cluster *cluster, struct gang *gang);

/* simulated_workers.c */
void sim_start_workers(struct launcher *launcher, struct part part);
void sim_obey(struct launcher *launcher, struct action action);
void sim_run_workers(struct launcher *launcher);
void sim_report(struct launcher *launcher, enum event_kind kind, int rank, int code);
void sim_end_workers(struct launcher *launcher);
void sim_hang(struct launcher *launcher, struct puppet *worker);

/* simulated_office.c */
/* Reaches for the term after that of `lease`. */
void sim_claim(struct launcher *launcher, const struct lease *lease, bool is_fresh);
bool sim_is_listening(const struct launcher *launcher);
void sim_run_office(struct launcher *launcher);
void sim_resize(struct launcher *launcher);
void sim_close_office(struct launcher *launcher);

/* simulated_launcher.c */
void sim_launch(struct launcher *launcher);
void sim_tell(struct launcher *launcher, struct input input);
void sim_run_launcher(struct launcher *launcher);
void sim_end_launcher(struct launcher *launcher);
