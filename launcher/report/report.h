/* The launcher's words about a job. Each says what happened, where, and what comes next.
 *
 * They append to `out`, and change nothing else. Those that return a string give the kind of event
 * under which the words are to be recorded, or NULL if they are not. */
#pragma once

#include "launcher/policy/membership.h"
#include "launcher/protocol/message.h"
#include "launcher/report/outcome.h"

/* progress.c: while an attempt runs */
/* Of a hang it gives only the stall, for the outcome's `hang`. */
const char *report_finding(const struct outcome *outcome, const struct finding *finding,
                           struct buffer *out);
const char *report_stopped(const struct outcome *outcome, int rank, struct buffer *out);
const char *report_slow_ending(const struct outcome *outcome, struct buffer *out);
/* What the supervisor is about to do, where that is news. */
const char *report_action(const struct outcome *outcome, struct action action, struct buffer *out);
/* That MPI has not started, for the blamed ranks' absence or else for the network. */
void report_mpi_overdue(const struct outcome *outcome, bool for_absence, struct buffer *out);
/* "rank 2 (node-b, pid 4711)" */
void append_worker(const struct outcome *outcome, int rank, struct buffer *out);
/* A further line, on the GPU that the rank used. Its card must be known. */
void append_card(const struct outcome *outcome, int rank, struct buffer *out);

/* summary.c: when it has failed. Returns the fields of its event. */
json_t *report_failure(const struct outcome *outcome, struct buffer *out);
/* The same for a rank that is replaced in place, of which alone it speaks. */
json_t *report_lost_worker(const struct outcome *outcome, int rank, int64_t now,
                           struct buffer *out);

/* absences.c: recovery in place. These two return the fields of their events. */
json_t *report_replacement(const struct outcome *outcome, int rank, int64_t now,
                           struct buffer *out);
json_t *report_return(const struct outcome *outcome, int rank, int64_t now, struct buffer *out);
/* Lines for the summary, and fields for its event: why the attempt had to end, and who was absent.
 */
void report_fallback(const struct outcome *outcome, json_t *event, struct buffer *out);
/* For an attempt that has not failed. Returns the fields of a note, or NULL if nobody is absent. */
json_t *report_absent_at_end(const struct outcome *outcome, int64_t now, struct buffer *out);

/* sequel.c: what follows an attempt, and the job */
/* `rank` is as in ACTION_REPORT_DISSENT. */
const char *report_dissent(const struct outcome *outcome, int rank, struct buffer *out);
const char *report_unsaved_step(const struct outcome *outcome, struct buffer *out);
const char *report_decision(const struct outcome *outcome, struct buffer *out);
/* A line or none. `folder` is the run's, as this machine shows it. */
void report_verdict(const struct plan *plan, const struct verdict *verdict, const char *folder,
                    struct buffer *out);

/* machines.c: who comes and goes. `who` names the effect's member, with its address. */
const char *report_effect(const struct membership *membership, const struct effect *effect,
                          const char *who, bool uses_runtime, struct buffer *out);
void report_loss(enum loss how, int64_t silence_ns, struct buffer *out);
