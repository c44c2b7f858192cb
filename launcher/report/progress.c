#include <inttypes.h>
#include <stdlib.h>

#include "config/base/clock.h"
#include "launcher/report/report.h"

void append_worker(const struct job *job, int rank, struct buffer *out) {
    const struct worker *worker = &job->attempt.workers[rank];
    buffer_printf(out, "rank %d (%s, pid %d)", rank, worker->host,
                  (int)(worker->runtime_pid ? worker->runtime_pid : worker->pid));
}

/* Returns the first of them, and through `several` whether there are more. */
static int append_blamed(const struct job *job, struct buffer *out, bool *several) {
    const bool *blamed = job->attempt.health.blamed;
    int first = 0;
    while (first + 1 < job->attempt.world && !blamed[first])
        first++;
    size_t start = out->size;
    *several = append_ranks(out, blamed, job->attempt.world) > 1;
    if (!*several) {
        buffer_truncate(out, start);
        append_worker(job, first, out);
    }
    return first;
}

static void append_waiting(const struct job *job, bool several, struct buffer *out) {
    size_t start = out->size;
    buffer_puts(out, "; ");
    int count = append_ranks(out, job->attempt.health.waiting, job->attempt.world);
    if (count == 0)
        buffer_truncate(out, start);
    else
        buffer_printf(out, " wait%s for %s", count == 1 ? "s" : "", several ? "them" : "it");
}

static void describe_stall(const struct job *job, const struct finding *finding,
                           struct buffer *out) {
    bool several = false;
    const struct sample *sample = &job->attempt.samples[append_blamed(job, out, &several)];
    buffer_printf(out, " %s been %s", several ? "have" : "has", sample->stopped ? "stopped " : "");
    if (sample->presence == RANK_LINKED)
        buffer_printf(out, "in \"%s\" ", phase_name(sample->phase));
    else if (!sample->stopped)
        buffer_puts(out, job->supervisor.linked > 0 ? "starting, and has not joined the run, "
                                                    : "silent ");
    buffer_printf(out, "for %s", duration_text(finding->stalled_ns).text);
    if (sample->presence == RANK_LINKED && sample->stage == STAGE_TRAINING)
        buffer_printf(out, " at step %" PRIu64, sample->step + 1);
    append_waiting(job, several, out);
}

static void describe_slowness(const struct job *job, const struct slowness *slow,
                              struct buffer *out) {
    if (slow->kind == SLOW_RANK) {
        append_worker(job, slow->rank, out);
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
    append_worker(job, slow->rank, out);
}

void report_finding(struct job *job, const struct finding *finding) {
    struct buffer text = {0};
    struct short_text timeout = duration_text(finding->timeout_ns);
    switch (finding->kind) {
    case FOUND_STALL:
        describe_stall(job, finding, &text);
        if (finding->armed)
            buffer_printf(&text, "; at %s it counts as a hang", timeout.text);
        records_say(job, "warning", "%s", buffer_text(&text));
        break;
    case FOUND_RECOVERY:
        records_say(job, "note", "the job moves again, after %s",
                    duration_text(finding->stalled_ns).text);
        break;
    case FOUND_HANG:
        describe_stall(job, finding, &job->attempt.hang);
        job_announce(job, "hang: %s; ending the attempt (supervisor.hang_timeout is %s)",
                     buffer_text(&job->attempt.hang), timeout.text);
        break;
    case FOUND_SLOWNESS:
        describe_slowness(job, &finding->slowness, &text);
        records_say(job, "warning", "%s", buffer_text(&text));
        break;
    case FOUND_NOTHING:
    case FOUND_ABANDONMENT:
        break;
    }
    buffer_free(&text);
}

void report_stopped(struct job *job, int rank) {
    int signal = job->attempt.workers[rank].stopped_by;
    struct buffer who = {0};
    append_worker(job, rank, &who);
    records_say(job, "warning", "%s is stopped%s%s; %s", buffer_text(&who), signal ? " by " : "",
                signal ? signal_name(signal).text : "",
                signal == SIGTTIN || signal == SIGTTOU
                    ? "it wants the terminal, which only rank 0 has"
                    : "the job waits until it is sent SIGCONT");
    buffer_free(&who);
}

static void report_stopping(struct job *job, int signal) {
    records_say(job, "stop", "%s: stopping; the workers have %s%s",
                signal == SIGPIPE ? "nobody reads the output" : signal_name(signal).text,
                duration_text(job->supervisor.policy.grace_ns).text,
                signal == SIGINT ? ", or press Ctrl-C again to kill them" : "");
}

void report_slow_ending(struct job *job) {
    struct buffer who = {0};
    append_worker(job, job->supervisor.cause.rank, &who);
    job_announce(job, "%s has failed; waiting for the workers to %s", buffer_text(&who),
                 job->supervisor.rescue == RESCUING ? "save the last step" : "end");
    buffer_free(&who);
}

static void report_grace_ran_out(struct job *job, bool save_stood_still) {
    bool *killed = allocate((size_t)job->attempt.world, sizeof *killed);
    for (int rank = 0; rank < job->attempt.world; rank++)
        killed[rank] =
            job->supervisor.ranks[rank].killed &&
            (job->supervisor.ranks[rank].alive || job->supervisor.ranks[rank].link == LINKED ||
             job->supervisor.ranks[rank].link == OFFERED);
    struct buffer who = {0};
    append_ranks(&who, killed, job->attempt.world);
    if (save_stood_still)
        records_say(
            job, "warning",
            "a save stood still for over %s, so %s got SIGKILL; --hang-timeout gives longer",
            duration_text(job->attempt.disk.patience_ns).text, buffer_text(&who));
    else
        records_say(job, "warning",
                    "the grace of %s ran out, so %s got SIGKILL; --grace gives longer",
                    duration_text(job->supervisor.policy.grace_ns).text, buffer_text(&who));
    buffer_free(&who);
    free(killed);
}

void report_action(struct job *job, struct action action) {
    if (action.kind == ACTION_ASK_STOP)
        report_stopping(job, action.code);
    else if (action.kind == ACTION_PAUSE && job->supervisor.warned &&
             job->supervisor.restarts.uses_runtime)
        records_say(job, "stop", "%s is Slurm's warning: saving and stopping",
                    signal_name(signals_warning(job)).text);
    else if (action.kind == ACTION_GRACE_RAN_OUT)
        report_grace_ran_out(job, action.code);
    else if (action.kind == ACTION_GRACE_EXTENDED)
        records_say(
            job, "note",
            "the grace of %s is extended while a save goes on; a second Ctrl-C, or SIGQUIT, "
            "cuts it short",
            duration_text(job->supervisor.policy.grace_ns).text);
    else if (action.kind == ACTION_REPORT)
        report_attempt(job);
}
