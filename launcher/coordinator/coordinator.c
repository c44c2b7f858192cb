#include "launcher/coordinator/coordinator.h"

#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#include "launcher/coordinator/admission.h"
#include "launcher/coordinator/checkup.h"
#include "launcher/coordinator/conclusion.h"
#include "launcher/coordinator/control.h"
#include "launcher/coordinator/effects.h"
#include "launcher/coordinator/inspection.h"
#include "launcher/coordinator/relay.h"
#include "launcher/coordinator/reports.h"
#include "launcher/coordinator/speech.h"
#include "launcher/coordinator/survey.h"
#include "launcher/coordinator/timings.h"
#include "launcher/system/mailbox.h"

static struct membership_policy policy_of(const struct coordinator_setup *setup) {
    const struct settings *settings = &setup->plan->request->settings;
    const struct placement *placement = &setup->plan->placement;
    int places = placement->most_nodes - placement->spare_nodes;
    return (struct membership_policy){
        .supervision = {.grace_ns = settings_ns(settings, SUPERVISOR_GRACE),
                        .max_restarts =
                            settings_has_number(settings, SUPERVISOR_MAX_RESTARTS)
                                ? (int64_t)settings_count(settings, SUPERVISOR_MAX_RESTARTS)
                                : RESTARTS_AUTO,
                        .warning_signal = plan_warning_signal(setup->plan),
                        .resumes = setup->office->resumes},
        .least = setup->refuses_all ? placement->most_nodes : placement->least_nodes,
        .most = placement->most_nodes,
        .places = setup->refuses_all ? placement->most_nodes : places,
        .max_failures = settings_has_number(settings, CLUSTER_MAX_FAILURES)
                            ? (int)settings_count(settings, CLUSTER_MAX_FAILURES)
                            : 0,
        .peer_timeout_ns = settings_ns(settings, CLUSTER_PEER_TIMEOUT),
        .join_timeout_ns = settings_ns(settings, CLUSTER_JOIN_TIMEOUT),
        .last_call_ns = settings_ns(settings, settings_has_number(settings, CLUSTER_LAST_CALL)
                                                  ? CLUSTER_LAST_CALL
                                                  : CLUSTER_PEER_TIMEOUT),
        .was_requeued = count_variable("SLURM_RESTART_COUNT", 0) > 0,
        .is_closed = placement->starter != STARTED_BY_HAND};
}

/* The last coordinator could not speak of its own end, so its successor does. */
static void announce_succession(struct coordinator *coordinator, const struct legacy *legacy) {
    const char *host = coordinator->setup.self.applicant.host;
    uint64_t term = coordinator->office->lease.term;
    struct buffer words = {0};
    coordinator->run.uses_runtime = legacy->restarts.uses_runtime;
    coordinator->run.folder_moved = legacy->folder_moved;
    coordinator->run.has_checkpoint = legacy->saved_step >= 0;
    coordinator->run.saved_step = legacy->saved_step >= 0 ? (uint64_t)legacy->saved_step : 0;
    const char *lost = coordinator->office->predecessor;
    if (legacy->running)
        record(coordinator, "failure",
               json_pack("{si ss si ss s[] s[] so}", "attempt", legacy->attempt, "cause", "node",
                         "status", EXIT_FAILURE, "host", lost, "stacks", "consequences", "text",
                         json_sprintf("root cause: %s, which was node 0, was lost", lost)));
    buffer_printf(&words, "%s takes over as node 0, for term %" PRIu64, host, term);
    record(coordinator, "takeover",
           json_pack("{so sI so}", "host", json_text(host, strlen(host)), "term", (json_int_t)term,
                     "text", json_text(words.data, words.size)));
    say_report(coordinator, NULL, &words);
    say_report(coordinator, report_decision(&coordinator->attempt, &words), &words);
}

struct coordinator *coordinator_open(struct coordinator_setup setup) {
    struct coordinator *coordinator = allocate(1, sizeof *coordinator);
    struct membership_policy policy = policy_of(&setup);
    struct legacy legacy = setup.office->lease.legacy;
    legacy.restarts.budget = policy.supervision.max_restarts;
    if (!setup.is_successor)
        setup.self.applicant.node_rank = 0;
    coordinator->setup = setup;
    coordinator->settings = &setup.plan->request->settings;
    coordinator->office = setup.office;
    coordinator->attempt = (struct outcome){.plan = setup.plan,
                                            .supervisor = &coordinator->membership.supervisor,
                                            .run = &coordinator->run};
    membership_begin(&coordinator->membership, policy, &setup.self.applicant,
                     setup.is_successor ? &legacy : NULL, coordinator_now(coordinator));
    coordinator->peers = (struct peer **)allocate((size_t)coordinator->membership.roster.room,
                                                  sizeof(struct peer *));
    uv_timer_init(setup.services->loop, &coordinator->timer);
    coordinator->timer.data = coordinator;
    admission_welcome(coordinator, 0);
    admission_open(coordinator);
    checkup_open(coordinator);
    timings_open(coordinator);
    conclusion_open(coordinator);
    inspection_open(coordinator);
    survey_open(coordinator);
    if (setup.is_successor)
        announce_succession(coordinator, &legacy);
    effects_carry_out(coordinator);
    return coordinator;
}

static void free_coordinator(uv_handle_t *timer) {
    free(timer->data);
}

static void close_with(struct coordinator *coordinator, struct console *console) {
    admission_close(coordinator);
    survey_close(coordinator);
    control_close(coordinator);
    conclusion_close(coordinator);
    inspection_close(coordinator);
    relay_end_attempt(coordinator);
    timings_close(coordinator);
    checkup_close(coordinator);
    office_release(coordinator->office, console);
    membership_free(&coordinator->membership);
    free((void *)coordinator->peers);
    uv_close((uv_handle_t *)&coordinator->timer, free_coordinator);
}

void coordinator_close(struct coordinator *coordinator) {
    close_with(coordinator, coordinator->setup.services->console);
}

void coordinator_retire(struct coordinator *coordinator) {
    if (!coordinator)
        return;
    /* This fails if an answer has yet to be fetched. After a resignation it is the successor's. */
    if (coordinator->control && !coordinator->membership.has_resigned)
        unlinkat(coordinator->office->folder.fd, CONTROL_FOLDER, AT_REMOVEDIR);
    close_with(coordinator, NULL);
}

void coordinator_report(struct coordinator *coordinator, const struct message *report) {
    /* A hook may fail after the verdict, and that still belongs in the records. */
    if (!coordinator->has_left ||
        (report->kind == REPORT_SAY && !coordinator->membership.has_resigned))
        reports_take(coordinator, 0, report);
}

void coordinator_tick(struct coordinator *coordinator) {
    if (coordinator->has_left) {
        admission_close(coordinator);
        return;
    }
    if (!coordinator->setup.refuses_all)
        membership_tick(&coordinator->membership, coordinator_now(coordinator));
    effects_carry_out(coordinator);
    inspection_tick(coordinator);
    effects_carry_out(coordinator);
    conclusion_tick(coordinator);
    admission_tick(coordinator);
    checkup_tick(coordinator);
    survey_tick(coordinator);
    control_tick(coordinator);
}

void coordinator_forgive(struct coordinator *coordinator) {
    checkup_forgive(coordinator);
}

void coordinator_give_up(struct coordinator *coordinator, int status) {
    effects_of(coordinator, (struct event){.kind = EVENT_GAVE_UP, .code = status});
}

void coordinator_get_locks(const struct coordinator *coordinator, int fds[2]) {
    fds[0] = coordinator->office->folder.lock_fd;
    fds[1] = coordinator->office->folder.fd;
}
