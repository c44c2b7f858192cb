/* The checks of the promise while a run trains; see accel-verify(7).
 *
 * A worker that is found to be wrong fails as its hardware would. It has had a part in every sum
 * since, so nobody's state is rescued, and the next attempt loads the last checkpoint. Where nobody
 * can be blamed, the run goes on and is suspect from then on. */
#pragma once

#include "runtime/include/accel.h"
#include "runtime/metrics/replay.h"
#include "runtime/state/digester.h"
#include "runtime/store/evidence.h"

/* What is the same on all members, and which a replacement therefore takes over. */
struct findings {
    struct difference earlier; /* until the run has passed its step without it */
    bool replicas_differ;      /* for good, so they are compared no more */
    bool audit_was_undecided;
    uint64_t last_audit; /* the last step whose audit passed, or after which the audits began */
    char suspicion[512]; /* why the checkpoints are suspect; or empty */
};

struct trial {
    uint64_t steps; /* 0 in an ordinary run */
    bool ends_in_kill, has_begun;
};

struct checks {
    struct findings shared;
    struct digester digester;
    struct replay replay;
    struct trial trial;
    uint64_t data;         /* the fingerprint, so far */
    bool has_data;         /* the program has given one */
    bool is_tainted;       /* the state may be wrong although it is that of a finished step */
    bool has_failed_audit; /* so the checkpoints after the last audit that passed are in doubt */
};

/* comparing.c */

/* In accel_start, with the checkpoint that it has loaded or NULL. `doubt` is rank 0's, as from
 * doubt_read. Collective. */
int run_begin_checks(accel_run *run, const struct manifest *saved, uint64_t doubt);
/* For the step's exchange, in which the state is the one that the gradients came from: this
 * worker's word on a part of it. The members' words add up to 0 if their replicas agree. */
int run_balance_part(accel_run *run, uint64_t *balance);
/* With that total. Collective, unless it is 0. */
int run_judge_part(accel_run *run, uint64_t total);
/* Compares every byte. Gives NOT_CONFIRMED if the members have changed meanwhile. Collective. */
int run_compare_replicas(accel_run *run);
/* Before the offer of a rescue: gives the launcher what it needs to compare the survivors. */
int run_report_digests(accel_run *run, struct fault *fault);

/* Once the first member has left the evidence, with the reason in `run->fault` on those that are at
 * fault. Collective. */
int run_go_back(accel_run *run, bool is_at_fault);
/* On all members, with the reason in `run->fault`: warns, and marks the later checkpoints. */
void run_suspect(accel_run *run);

/* audit.c */

/* Refuses training.audit_every where a micro-batch cannot be computed twice. */
int run_check_audits(accel_run *run);
/* Whether this attempt has audits. */
bool run_is_audited(const accel_run *run);
/* Whether all members compute the first micro-batch of the step with this number. */
bool run_audits(const accel_run *run, uint64_t step);
/* The same, and it is not this worker's own. */
bool run_repeats_first_batch(const accel_run *run, uint64_t step);
/* How many steps after `step` come before the next that may have an audit; UINT64_MAX for none. */
uint64_t run_steps_until_audit(const accel_run *run, uint64_t step);
/* For the exchange of such a step: all that this worker has got from that micro-batch. */
uint64_t run_audit_opinion(const accel_run *run);
/* With every member's. Collective, unless they agree. */
int run_judge_audit(accel_run *run, const uint64_t *opinions);

/* data.c */

/* In accel_start: warns if the ranks' fingerprints differ. Collective. */
int run_compare_data(accel_run *run);

/* trial.c */

/* Whether this is one of the short runs of accel-launch --verify. */
bool run_is_trial(const accel_run *run);
void run_read_trial(accel_run *run);
/* Between two steps, before the ranks meet. */
int run_trace_trial(accel_run *run, bool after_step);
/* After they have met: ends the process if the trial is over, and otherwise returns. */
int run_end_trial(accel_run *run);
/* For a program that is only watched, and so cannot be verified. */
_Noreturn void run_decline_trial(accel_run *run);
