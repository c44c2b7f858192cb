#include "launcher/coordinator/reports.h"

#include <string.h>

#include "launcher/coordinator/checkup.h"
#include "launcher/coordinator/conclusion.h"
#include "launcher/coordinator/control.h"
#include "launcher/coordinator/effects.h"
#include "launcher/coordinator/relay.h"
#include "launcher/coordinator/speech.h"
#include "launcher/coordinator/survey.h"

static bool holds(const struct coordinator *coordinator, int member, int rank) {
    return member_holds(&coordinator->membership.roster.members[member], rank);
}

static void repeat(struct coordinator *coordinator, int member, const struct message *report) {
    size_t kind_size = strlen(report->data);
    if (kind_size >= report->size)
        return;
    const char *line = report->data + kind_size + 1;
    if (member == 0)
        say(coordinator, report->data, "%s", line);
    else
        say(coordinator, report->data, "on %s: %s",
            coordinator->membership.roster.members[member].is.host, line);
}

static bool take_event(struct coordinator *coordinator, int member, const struct message *report,
                       bool is_current) {
    struct event event = report->body.event;
    if (is_current && member == 0 && event.kind == EVENT_SWEPT) {
        survey_then_sweep(coordinator);
        return true;
    }
    if (event.kind == EVENT_SIGNAL || event.kind == EVENT_RELAYED_SIGNAL)
        conclusion_hurry(coordinator);
    coordinator->run.uses_runtime |= is_current && event.kind == EVENT_JOINED;
    if (is_current && event.kind == EVENT_RESCUED && member == 0)
        coordinator->attempt.rescued = event.code != 0;
    else if (is_current && event.kind == EVENT_RESCUED && event.code)
        coordinator->attempt.step_left_aside = event.step;
    if (is_current && event.kind == EVENT_TAINTED && event.code) {
        coordinator->run.has_failed_audit = true;
        coordinator->run.last_audit = event.step;
    }
    return membership_report(&coordinator->membership, member, report->attempt, event,
                             coordinator_now(coordinator));
}

static void remember_first(char **place, const char *text) {
    if (!*place)
        *place = format_text("%s", text);
}

static void replace(struct buffer *text, const struct message *report) {
    buffer_truncate(text, 0);
    buffer_append(text, report->data, report->size);
}

static bool take_text(struct coordinator *coordinator, int member, const struct message *report) {
    struct outcome *attempt = &coordinator->attempt;
    if (!holds(coordinator, member, report->body.text.rank))
        return false;
    struct rank_record *worker = &attempt->workers[report->body.text.rank];
    switch (report->body.text.kind) {
    case TEXT_ERROR:
        remember_first(&worker->error, report->data);
        return true;
    case TEXT_TAIL:
        replace(&worker->tail, report);
        return true;
    case TEXT_STACK:
        replace(&worker->stack, report);
        return true;
    case TEXT_WHY_NO_RESCUE:
        remember_first(&attempt->why_no_rescue, report->data);
        return true;
    case TEXT_WHY_NO_CONSENT:
        remember_first(&attempt->why_no_consent, report->data);
        return true;
    case TEXT_WHY_NO_RECOVERY:
        remember_first(&attempt->why_no_recovery, report->data);
        return true;
    case TEXT_START_FAULT:
        if (attempt->supervisor->cause.kind == CAUSE_NONE)
            fault_set(&attempt->start_fault, "%s", report->data);
        return true;
    case TEXT_LOGS:
        snprintf(attempt->log_folder.text, sizeof attempt->log_folder.text, "%s", report->data);
        relay_record_start(coordinator);
        return true;
    case TEXT_NETWORK:
        replace(&attempt->network, report);
        return true;
    }
    return false;
}

static void take_progress(struct coordinator *coordinator, const struct message *report) {
    struct run_state *run = &coordinator->run;
    enum progress kind = report->body.progress.kind;
    if (kind == PROGRESS_FINISHED) {
        run->finished = true;
        return;
    }
    run->has_checkpoint = kind != PROGRESS_FRESH;
    run->saved_step = report->body.progress.step;
    /* A save that was under way may still be committed after the audit has failed. */
    run->has_failed_audit &= kind == PROGRESS_COMMITTED;
    if (kind == PROGRESS_COMMITTED)
        record(coordinator, "checkpoint",
               json_pack("{sI so}", "step", (json_int_t)run->saved_step, "kind",
                         json_text(report->data, report->size)));
}

static bool take_about_attempt(struct coordinator *coordinator, int member,
                               const struct message *report) {
    switch (report->kind) {
    case REPORT_FACTS:
        if (!holds(coordinator, member, report->body.worker.rank) ||
            report->body.worker.facts.phase >= PHASE_COUNT)
            return false;
        coordinator->attempt.workers[report->body.worker.rank].facts = report->body.worker.facts;
        return true;
    case REPORT_TEXT:
        return take_text(coordinator, member, report);
    case REPORT_SAMPLES:
        return checkup_take_samples(coordinator, member, report);
    case REPORT_PROGRESS:
        if (member == 0) /* Only rank 0's machine is sure to see the checkpoints. */
            take_progress(coordinator, report);
        return true;
    case REPORT_STACKS:
        control_take_stacks(coordinator, report->data);
        return true;
    case REPORT_WANTS_FOLDER:
        survey_provide_folder(coordinator);
        return true;
    case MESSAGE_FENCE:
        relay_take_fence(coordinator, report);
        return true;
    case MESSAGE_BOOTSTRAP:
        relay_take_bootstrap(coordinator, report);
        return true;
    default:
        return false;
    }
}

bool reports_take(struct coordinator *coordinator, int member, const struct message *report) {
    struct membership *membership = &coordinator->membership;
    bool is_current = membership_is_current(membership, member, report->attempt),
         makes_sense = true;
    bool is_answer = member == 0 && report->kind == REPORT_SAMPLES &&
                     report->body.sampling.when == SAMPLED_ON_REQUEST;
    membership_hear(membership, member, coordinator_now(coordinator));
    if (report->kind == REPORT_SAY)
        repeat(coordinator, member, report);
    else if (report->kind == REPORT_CAN_SUCCEED)
        membership->states[member].can_succeed = true;
    else if (report->kind == REPORT_EVENT)
        makes_sense = take_event(coordinator, member, report, is_current);
    else if (report->kind != MESSAGE_PING && is_current)
        makes_sense = take_about_attempt(coordinator, member, report);
    effects_carry_out(coordinator);
    if (is_answer) {
        effects_of(coordinator, (struct event){.kind = EVENT_TIMER});
        control_on_fresh_samples(coordinator);
    }
    return makes_sense;
}
