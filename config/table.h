/* The one table of settings. It drives the parser, the flags, --help and the manual's reference. */
#pragma once

#include "config/base/fault.h"

enum { MOST_WORKERS = 1024 };

enum setting_id {
    LAUNCH_WORKERS,
    LAUNCH_GPUS,
    LAUNCH_MODE,
    LAUNCH_RUN_DIR,
    LAUNCH_MANAGED,
    LAUNCH_VERIFY_STEPS,
    LAUNCH_INJECT,
    LAUNCH_BIND,
    LAUNCH_MASTER_ADDR,
    LAUNCH_MASTER_PORT,
    LAUNCH_LOG_DIR,
    LAUNCH_LOG_LIMIT_MIB,
    LAUNCH_PROGRESS,
    LAUNCH_ACCELERATE_CONFIG,
    LAUNCH_RANK_VARIABLES,
    HOOKS_ON_FAILURE,
    HOOKS_ON_CHECKPOINT,
    HOOKS_ON_END,
    HOOKS_TIMEOUT,
    CLUSTER_NODES,
    CLUSTER_NODE_RANK,
    CLUSTER_RENDEZVOUS,
    CLUSTER_HOSTS,
    CLUSTER_JOB_ID,
    CLUSTER_TOKEN_FILE,
    CLUSTER_JOIN_TIMEOUT,
    CLUSTER_LAST_CALL,
    CLUSTER_PEER_TIMEOUT,
    CLUSTER_MAX_FAILURES,
    SLURM_WARNING_SIGNAL,
    SLURM_REQUEUE,
    SLURM_MAX_REQUEUES,
    SLURM_NODES,
    SLURM_SPARES,
    SLURM_GPUS_PER_NODE,
    SLURM_CPUS_PER_GPU,
    SLURM_PARTITION,
    SLURM_ACCOUNT,
    SLURM_TIME,
    SUPERVISOR_MAX_RESTARTS,
    SUPERVISOR_GRACE,
    SUPERVISOR_HANG_TIMEOUT,
    SUPERVISOR_RECOVERY,
    TRAINING_MICRO_BATCH,
    TRAINING_GLOBAL_BATCH,
    TRAINING_ACCUMULATION_STEPS,
    TRAINING_EPOCHS,
    TRAINING_STEPS,
    TRAINING_SEED,
    TRAINING_SHUFFLE,
    TRAINING_LAST_WINDOW,
    TRAINING_CLIP_NORM,
    TRAINING_REDUCTION,
    TRAINING_LOSS_SCALE,
    TRAINING_NON_FINITE,
    TRAINING_SKIP_STEPS,
    TRAINING_REFERENCE_WORKERS,
    TRAINING_EXCHANGE_TIMEOUT,
    TRAINING_DEALING,
    TRAINING_BUCKET_KIB,
    TRAINING_SHARD,
    TRAINING_SHARD_COPIES,
    TRAINING_AUDIT_EVERY,
    SCHEDULER_KIND,
    SCHEDULER_LEARNING_RATE,
    SCHEDULER_WARMUP,
    SCHEDULER_TOTAL,
    SCHEDULER_FINAL_RATIO,
    SCHEDULER_UNIT,
    SCHEDULER_SCALE,
    SCHEDULER_REFERENCE_BATCH,
    SCHEDULER_POWER,
    SCHEDULER_CYCLES,
    SCHEDULER_TIMESCALE,
    SCHEDULER_DECAY,
    CHECKPOINT_EVERY_STEPS,
    CHECKPOINT_EVERY_TIME,
    CHECKPOINT_KEEP,
    CHECKPOINT_KEEP_EVERY,
    CHECKPOINT_RESUME,
    METRICS_TENSORBOARD,
    SETTING_COUNT,
};

/* The settings from here on are the runtime's; those before are the launcher's. */
#define FIRST_RUNTIME_SETTING TRAINING_MICRO_BATCH

/* The workers are sent the settings from here on, and so read one of the launcher's too. */
#define FIRST_PACKED_SETTING SUPERVISOR_RECOVERY

/* All of a job's launchers must agree on the settings from here on. */
#define FIRST_SHARED_SETTING CLUSTER_PEER_TIMEOUT

/* Each choice's words, in the table's order. */
enum { WORD_OFF, WORD_ON };
enum { MODE_AUTO, MODE_RENDEZVOUS, MODE_MPI };
enum { LAST_WINDOW_KEEP, LAST_WINDOW_DROP };
enum { REDUCTION_EXACT, REDUCTION_FAST };
enum { DEALING_AUTO, DEALING_RANGES, DEALING_ROUNDS };
enum { SHARD_OFF, SHARD_OPTIMIZER };
enum { NON_FINITE_FAIL, NON_FINITE_SKIP };
enum { RESUME_AUTO, RESUME_NEVER, RESUME_REQUIRE };
enum schedule_kind {
    SCHEDULE_CONSTANT,
    SCHEDULE_LINEAR,
    SCHEDULE_COSINE,
    SCHEDULE_POLYNOMIAL,
    SCHEDULE_INVERSE_SQRT,
    SCHEDULE_COSINE_RESTARTS,
    SCHEDULE_WARMUP_STABLE_DECAY,
    SCHEDULE_CUSTOM,
};
enum schedule_unit { UNIT_STEPS, UNIT_SAMPLES, UNIT_WORKER_STEPS };
enum { SCALE_NONE, SCALE_LINEAR, SCALE_SQRT };

enum setting_type { TYPE_WORD, TYPE_INTEGER, TYPE_REAL, TYPE_TIME, TYPE_TEXT, TYPE_STEPS };

enum resume_rule {
    RESUME_FREE,      /* has no bearing on the result */
    RESUME_ANNOUNCED, /* may change, and the run says so */
    RESUME_FIXED,     /* a change is refused */
};

struct setting_spec {
    const char *name;         /* "section.key" */
    const char *fallback;     /* our default; NULL for none */
    const char *const *words; /* accepted as they are, whatever the type; ends with NULL */
    const char *flag;         /* accel-launch's long option, if it has one */
    const char *placeholder;  /* the flag's argument in --help */
    const char *help;
    double least, most;
    enum setting_type type;
    enum resume_rule on_resume;
    bool is_path;
};

extern const struct setting_spec setting_table[SETTING_COUNT];

/* The section of free-form variables for the workers, which has no rows in the table. */
#define ENV_SECTION "env"

const char *setting_key(enum setting_id id);
/* The setting that says the same thing another way, or `id` itself. */
enum setting_id setting_rival(enum setting_id id);

/* These accept any spelling, and name the likely fix when they fail. */
int setting_check_section(const char *section, struct fault *fault);
int setting_find(const char *section, const char *key, struct fault *fault);
int setting_find_dotted(const char *name, struct fault *fault);
