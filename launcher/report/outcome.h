/* What the coordinator knows, as the reports read it. */
#pragma once

#include "launcher/plan/plan.h"
#include "launcher/policy/health.h"
#include "launcher/policy/supervisor.h"
#include "launcher/protocol/facts.h"

/* The run, over all attempts. */
struct run_state {
    struct path folder; /* as shown; empty without one */
    bool folder_moved, folder_removed;
    bool uses_runtime, has_checkpoint, finished;
    bool refused; /* the same command would only fail again */
    uint64_t saved_step;
    bool has_failed_audit; /* until the next start has chosen its checkpoint */
    uint64_t last_audit;   /* if so, the step of the last that passed */
};

static inline bool checkpoint_is_in_doubt(const struct run_state *run) {
    return run->has_failed_audit && run->saved_step > run->last_audit;
}

/* One row in the table of ranks. */
struct rank_record {
    char host[HOST_BYTES];
    struct worker_facts facts;
    char *error;         /* from its runtime, or NULL */
    struct buffer tail;  /* of its stderr, once the attempt is swept */
    struct buffer stack; /* at its crash, or at the hang */
    int ticks_stopped;
    struct start_watch start; /* of its latest replacement */
};

/* One attempt, on every machine. */
struct outcome {
    const struct plan *plan;
    const struct supervisor *supervisor;
    const struct run_state *run;
    int world, places; /* 0 between attempts */
    struct rank_record *workers;
    struct sample *samples;
    struct health health;
    struct buffer hang;       /* in words, if there was one */
    struct buffer network;    /* a clause on which one MPI uses */
    struct fault start_fault; /* why a machine could start no worker, if so */
    struct path log_folder;   /* empty without one */
    bool rescued;
    uint64_t step_left_aside; /* by a rescuer that is not on node 0; or 0 */
    char *why_no_rescue;
    char *why_no_consent, *why_no_recovery; /* in a worker's words; or NULL */
    char *lost_node;                        /* the one that is the cause, in words */
};

/* The sample that stands for the whole job: rank 0's, or while that is absent the next one's. */
static inline const struct sample *outcome_lead(const struct outcome *outcome) {
    for (int rank = 0; rank < outcome->world; rank++)
        if (outcome->supervisor->ranks[rank].history.absence == NOT_ABSENT)
            return &outcome->samples[rank];
    return outcome->samples;
}
