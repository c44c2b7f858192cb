#include <inttypes.h>

#include "launcher/policy/recovery.h"
#include "launcher/report/report.h"

const char *report_dissent(const struct outcome *outcome, int rank, struct buffer *out) {
    if (rank < 0) {
        buffer_puts(out, "the survivors' replicas differ, and no majority shows which are right");
    } else {
        append_worker(outcome, rank, out);
        buffer_puts(out, " holds replicas that differ from those of most survivors");
    }
    buffer_puts(out, ", so the job goes back to its last checkpoint");
    if (rank >= 0 && outcome->samples[rank].card.known)
        append_card(outcome, rank, out);
    return "warning";
}

const char *report_unsaved_step(const struct outcome *outcome, struct buffer *out) {
    const char *why = outcome->why_no_rescue;
    if (outcome->supervisor->highest_step <= outcome->run->saved_step)
        return NULL;
    buffer_printf(out, "step %" PRIu64 " was finished, but could not be saved%s%s",
                  outcome->supervisor->highest_step, why ? ": " : " in time", why ? why : "");
    return "warning";
}

const char *report_decision(const struct outcome *outcome, struct buffer *out) {
    const struct restarts *restarts = &outcome->supervisor->restarts;
    int64_t delay = outcome->supervisor->decision.delay_ns;
    switch (outcome->supervisor->decision.outcome) {
    case RESTART_GRANTED:
        buffer_printf(out, "restart %" PRId64, restarts->used);
        if (restarts->budget != RESTARTS_AUTO)
            buffer_printf(out, " of %" PRId64, restarts->budget);
        if (delay > 0)
            buffer_printf(out, ", in %s", duration_text(delay).text);
        return "restart";
    case RESTART_TOO_EARLY:
        buffer_puts(out, "not restarting a program that failed before its first step");
        return "note";
    case RESTART_FRUITLESS:
        buffer_printf(out, "giving up: %d attempts in a row got no further than step %" PRIu64,
                      MOST_FRUITLESS_ATTEMPTS, restarts->best_step);
        return "note";
    case RESTART_OVER_BUDGET:
        buffer_printf(
            out, "giving up: %s is used up",
            settings_cite(&outcome->plan->request->settings, SUPERVISOR_MAX_RESTARTS).text);
        return "note";
    case RESTART_NOT_WANTED:
        if (outcome->supervisor->cause.kind == CAUSE_NONE ||
            !recovery_blames_batch(outcome->supervisor))
            break;
        buffer_printf(out,
                      "giving up: micro-batch %d of step %" PRIu64
                      " has ended two workers, and would end the next too; training.skip_steps "
                      "gets past that step",
                      outcome->supervisor->recovery.repeat.batch.number - 1,
                      outcome->supervisor->recovery.repeat.batch.step + 1);
        return "note";
    case RESTART_FREE:
        break;
    }
    return NULL;
}

void report_verdict(const struct plan *plan, const struct verdict *verdict, const char *folder,
                    struct buffer *out) {
    if (verdict->is_resumable && !plan->request->verifies) {
        buffer_printf(out, "step %" PRIu64 " is %s; to resume, run:\n  ", verdict->saved_step,
                      verdict->is_in_doubt ? "in doubt after the failed audit, so a resume goes "
                                             "back to a sound checkpoint if there is one"
                                           : "saved");
        request_resume_command(plan->request, folder, verdict->folder_moved, out);
    } else if (verdict->folder_removed && verdict->status != 0) {
        buffer_printf(out, "the run cannot be resumed, since its folder %s has been removed",
                      folder);
    } else if (settings_word(&plan->request->settings, LAUNCH_MANAGED) == WORD_ON &&
               !verdict->uses_runtime && verdict->status == 0) {
        buffer_puts(out,
                    "--managed did nothing: the program made no PyTorch update, or its Python did "
                    "not read our PYTHONPATH, as after -I or -E or in a wrapper that replaces it");
    }
}
