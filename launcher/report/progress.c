#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>

#include "config/base/clock.h"
#include "launcher/report/report.h"

void append_worker(const struct outcome *outcome, int rank, struct buffer *out) {
    const struct rank_record *worker = &outcome->workers[rank];
    buffer_printf(out, "rank %d (%s, pid %d)", rank, worker->host, facts_pid(&worker->facts));
}

void append_card(const struct outcome *outcome, int rank, struct buffer *out) {
    buffer_printf(out, "\n  rank %d used %s's ", rank, outcome->workers[rank].host);
    reading_describe(&outcome->samples[rank].card, out);
}

/* Returns the first of them, and through `several` whether there are more. */
static int append_blamed(const struct outcome *outcome, struct buffer *out, bool *several) {
    const bool *blamed = outcome->health.blamed;
    int first = 0;
    while (first + 1 < outcome->world && !blamed[first])
        first++;
    size_t start = out->size;
    *several = append_ranks(out, blamed, outcome->world) > 1;
    if (!*several) {
        buffer_truncate(out, start);
        append_worker(outcome, first, out);
    }
    return first;
}

static void append_waiting(const struct outcome *outcome, bool several, struct buffer *out) {
    size_t start = out->size;
    buffer_puts(out, "; ");
    int count = append_ranks(out, outcome->health.waiting, outcome->world);
    if (count == 0)
        buffer_truncate(out, start);
    else
        buffer_printf(out, " wait%s for %s", count == 1 ? "s" : "", several ? "them" : "it");
}

static void describe_stall(const struct outcome *outcome, const struct finding *finding,
                           struct buffer *out) {
    bool several = false;
    const struct sample *sample = &outcome->samples[append_blamed(outcome, out, &several)];
    buffer_printf(out, " %s been %s", several ? "have" : "has", sample->stopped ? "stopped " : "");
    if (sample->presence == RANK_LINKED)
        buffer_printf(out, "in \"%s\" ", phase_name(sample->phase));
    else if (sample->presence == RANK_ABSENT && !sample->stopped)
        buffer_puts(out, "starting as a replacement, without progress, ");
    else if (!sample->stopped)
        buffer_puts(out, outcome->supervisor->linked > 0 ? "starting, and has not joined the run, "
                                                         : "silent ");
    buffer_printf(out, "for %s", duration_text(finding->stalled_ns).text);
    bool is_training = sample->presence == RANK_LINKED && sample->stage == STAGE_TRAINING;
    if (is_training && sample_ends_with(sample, sample->step))
        buffer_puts(out, " after the last step");
    else if (is_training)
        buffer_printf(out, " at step %" PRIu64, sample->step + 1);
    append_waiting(outcome, several, out);
}

static void describe_slowness(const struct outcome *outcome, const struct slowness *slow,
                              struct buffer *out) {
    if (slow->kind == SLOW_RANK) {
        append_worker(outcome, slow->rank, out);
        buffer_printf(out,
                      " takes %.0f times as long for a micro-batch as its peers, mostly in \"%s\"; "
                      "they wait for it %.0f%% of the time",
                      slow->ratio, phase_name(slow->phase), 100 * slow->share);
        return;
    }
    if (slow->kind == SLOW_DATA)
        buffer_printf(out,
                      "%.0f%% of the time goes to \"data\", so a faster loader would speed the run "
                      "up; the slowest is ",
                      100 * slow->share);
    else
        buffer_printf(
            out, "a step now takes %s, %.0f times as long as it did; \"%s\" has grown most, on ",
            duration_text(slow->step_ns).text, slow->ratio, phase_name(slow->phase));
    append_worker(outcome, slow->rank, out);
}

const char *report_finding(const struct outcome *outcome, const struct finding *finding,
                           struct buffer *out) {
    switch (finding->kind) {
    case FOUND_STALL:
        describe_stall(outcome, finding, out);
        if (finding->armed)
            buffer_printf(out, "; at %s it counts as a hang",
                          duration_text(finding->timeout_ns).text);
        return "warning";
    case FOUND_RECOVERY:
        buffer_printf(out, "the job moves again, after %s",
                      duration_text(finding->stalled_ns).text);
        return "note";
    case FOUND_HANG:
        describe_stall(outcome, finding, out);
        break;
    case FOUND_SLOWNESS:
        describe_slowness(outcome, &finding->slowness, out);
        return "warning";
    case FOUND_NOTHING:
    case FOUND_ABANDONMENT:
        break;
    }
    return NULL;
}

const char *report_stopped(const struct outcome *outcome, int rank, struct buffer *out) {
    int signal = outcome->workers[rank].facts.stopped_by;
    append_worker(outcome, rank, out);
    buffer_printf(
        out, " is stopped%s%s; %s", signal ? " by " : "", signal ? signal_name(signal).text : "",
        signal == SIGTTIN || signal == SIGTTOU ? "it wants the terminal, which only rank 0 has"
                                               : "the job waits until it is sent SIGCONT");
    return "warning";
}

const char *report_slow_ending(const struct outcome *outcome, struct buffer *out) {
    append_worker(outcome, outcome->supervisor->cause.rank, out);
    buffer_printf(out, " has failed; waiting for the workers to %s",
                  outcome->supervisor->rescue == RESCUING ? "save the last step" : "end");
    return NULL;
}

void report_mpi_overdue(const struct outcome *outcome, bool for_absence, struct buffer *out) {
    buffer_printf(
        out, "MPI has not started within cluster.join_timeout (%s): ",
        duration_text(settings_ns(&outcome->plan->request->settings, CLUSTER_JOIN_TIMEOUT)).text);
    int count = append_ranks(out, outcome->health.blamed, outcome->world);
    if (for_absence)
        buffer_printf(out,
                      " %s not called MPI_Init, in which the others wait; call it sooner on every "
                      "rank, or raise that setting",
                      count > 1 ? "have" : "has");
    else
        buffer_printf(out,
                      " could not connect to the others%s; let every machine reach every other on "
                      "any TCP port, or name a network that allows it, for Open MPI in "
                      "OMPI_MCA_btl_tcp_if_include",
                      buffer_text(&outcome->network));
}

static void describe_grace_ran_out(const struct outcome *outcome, bool save_stood_still,
                                   struct buffer *out) {
    bool *killed = allocate((size_t)outcome->world, sizeof *killed);
    for (int rank = 0; rank < outcome->world; rank++) {
        const struct rank_state *state = &outcome->supervisor->ranks[rank];
        killed[rank] = state->killed && rank_is_present(state);
    }
    if (save_stood_still)
        buffer_printf(out, "a save stood still for over %s, so ",
                      duration_text(health_save_patience_ns(&outcome->health.policy)).text);
    else
        buffer_printf(out, "the grace of %s ran out, so ",
                      duration_text(outcome->supervisor->policy.grace_ns).text);
    append_ranks(out, killed, outcome->world);
    buffer_printf(out, " got SIGKILL; %s gives longer",
                  save_stood_still ? "--hang-timeout" : "--grace");
    free(killed);
}

const char *report_action(const struct outcome *outcome, struct action action, struct buffer *out) {
    struct short_text grace = duration_text(outcome->supervisor->policy.grace_ns);
    if (action.kind == ACTION_ASK_STOP) {
        buffer_printf(
            out, "%s: stopping; the workers have %s%s",
            action.code == SIGPIPE ? "nobody reads the output" : signal_name(action.code).text,
            grace.text, action.code == SIGINT ? ", or press Ctrl-C again to kill them" : "");
        return "stop";
    }
    if (action.kind == ACTION_PAUSE && outcome->supervisor->warned &&
        outcome->supervisor->restarts.uses_runtime) {
        buffer_printf(out, "%s is Slurm's warning: saving and stopping",
                      signal_name(plan_warning_signal(outcome->plan)).text);
        return "stop";
    }
    if (action.kind == ACTION_GRACE_RAN_OUT) {
        describe_grace_ran_out(outcome, action.code, out);
        return "warning";
    }
    if (action.kind != ACTION_GRACE_EXTENDED)
        return NULL;
    buffer_printf(out,
                  "the grace of %s is extended while a save goes on; a second Ctrl-C, or SIGQUIT, "
                  "cuts it short",
                  grace.text);
    return "note";
}
