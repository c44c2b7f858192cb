#include "launcher/coordinator/effects.h"

#include <string.h>

#include "launcher/coordinator/checkup.h"
#include "launcher/coordinator/conclusion.h"
#include "launcher/coordinator/relay.h"
#include "launcher/coordinator/speech.h"
#include "launcher/coordinator/timings.h"
#include "runtime/include/accel.h"

static void begin_attempt(struct coordinator *coordinator) {
    const struct roster *roster = &coordinator->membership.roster;
    if (roster->most > 1 && (roster->world != coordinator->last_world ||
                             roster->machines != coordinator->last_machines))
        say(coordinator, "note", "starting %d worker%s on %d machine%s", roster->world,
            plural((uint64_t)roster->world), roster->machines, plural((uint64_t)roster->machines));
    coordinator->last_world = roster->world;
    coordinator->last_machines = roster->machines;
    relay_begin_attempt(coordinator);
    checkup_begin_attempt(coordinator);
}

static void end_attempt(struct coordinator *coordinator) {
    const struct outcome *attempt = &coordinator->attempt;
    const struct cause *cause = &attempt->supervisor->cause;
    struct buffer words = {0};
    console_clear_status(coordinator->setup.services->console);
    timings_end_attempt(coordinator);
    if (cause->kind != CAUSE_NONE) {
        json_t *event = report_failure(attempt, &words);
        say_report(coordinator, NULL, &words);
        /* A loss that has had its summary must not count twice, nor run its hook again. */
        record(coordinator,
               attempt->supervisor->recovery.cause_is_reported ? "fallback" : "failure", event);
    } else {
        json_t *event = report_absent_at_end(attempt, coordinator_now(coordinator), &words);
        say_report(coordinator, NULL, &words);
        if (event)
            record(coordinator, "note", event);
        say_report(coordinator, report_unsaved_step(attempt, &words), &words);
    }
    coordinator->run.refused =
        cause->kind == CAUSE_REPORTED && attempt->supervisor->decision.outcome != RESTART_FREE &&
        (attempt->supervisor->highest_step == 0 ||
         attempt->workers[cause->rank].facts.error_code == ACCEL_ERROR_NOT_FINITE);
    say_report(coordinator, report_decision(attempt, &words), &words);
    relay_end_attempt(coordinator);
}

static void announce(struct coordinator *coordinator, const char *kind,
                     json_t *(*report)(const struct outcome *, int, int64_t, struct buffer *),
                     int rank) {
    struct buffer words = {0};
    json_t *event = report(&coordinator->attempt, rank, coordinator_now(coordinator), &words);
    json_object_set_new(event, "text", json_text(buffer_text(&words), words.size));
    say_report(coordinator, NULL, &words);
    record(coordinator, kind, event);
}

static void act(struct coordinator *coordinator, struct action action) {
    struct buffer words = {0};
    if (action.kind == ACTION_START) {
        begin_attempt(coordinator);
    } else if (action.kind == ACTION_VERDICT) {
        conclusion_begin(coordinator, action.code);
    } else if (action.kind == ACTION_REPORT_LOSS) {
        announce(coordinator, "failure", report_lost_worker, action.rank);
    } else if (action.kind == ACTION_REPORT_RETURN) {
        announce(coordinator, "rejoin", report_return, action.rank);
    } else if (action.kind == ACTION_REPORT_DISSENT) {
        free(coordinator->attempt.why_no_rescue);
        coordinator->attempt.why_no_rescue = format_text("the survivors' replicas differ");
        say_report(coordinator, report_dissent(&coordinator->attempt, action.rank, &words), &words);
    } else if (action.kind == ACTION_REPLACE) {
        announce(coordinator, "replace", report_replacement, action.rank);
        relay_forget_process(coordinator, action.rank);
        checkup_begin_replacement(coordinator, action.rank);
        relay_action(coordinator, action);
    } else {
        say_report(coordinator, report_action(&coordinator->attempt, action, &words), &words);
        relay_action(coordinator, action);
    }
    if (action.kind == ACTION_REPORT)
        end_attempt(coordinator);
}

static void note_loss(struct coordinator *coordinator, int number, const char *words) {
    const struct member *member = &coordinator->membership.roster.members[number];
    struct outcome *attempt = &coordinator->attempt;
    const struct cause *cause = &attempt->supervisor->cause;
    hang_up_on(coordinator, number);
    for (int rank = member->first_rank; member_holds(member, rank); rank++) {
        attempt->workers[rank].facts.exited = true;
        attempt->samples[rank].presence = RANK_GONE;
    }
    if (cause->kind == CAUSE_NODE_LOST && member_holds(member, cause->rank))
        attempt->lost_node = format_text("%s", words);
}

static void send_away(struct coordinator *coordinator, int member) {
    command(coordinator, member,
            (struct message){.kind = COMMAND_VERDICT, .body.verdict.status = EXIT_FAILURE});
    hang_up_on(coordinator, member);
}

/* Launchers on one machine differ only in their node ranks, if at all. */
static char *name_member(const struct coordinator *coordinator, int member) {
    const char *host = coordinator->membership.roster.members[member].is.host;
    const struct peer *peer = coordinator->peers[member];
    return peer ? format_text("%s (%s)", host, peer_address(peer, false).text)
                : format_text("%s", host);
}

static void change_membership(struct coordinator *coordinator, const struct effect *effect) {
    int member = effect->member > 0 ? effect->member : 0;
    char *who = name_member(coordinator, member);
    struct buffer words = {0};
    const char *kind =
        report_effect(&coordinator->membership, effect, who, coordinator->run.uses_runtime, &words);
    free(who);
    if (effect->kind == EFFECT_LOST)
        note_loss(coordinator, member, buffer_text(&words));
    if (effect->kind == EFFECT_EXPEL || (effect->kind == EFFECT_RESIGN && effect->code > 0)) {
        const char *host = coordinator->membership.roster.members[member].is.host;
        record(coordinator, kind,
               json_pack("{so si so}", "host", json_text(host, strlen(host)), "failures",
                         effect->code, "text", json_text(buffer_text(&words), words.size)));
        kind = NULL;
    }
    say_report(coordinator, kind, &words);
    if (effect->kind == EFFECT_SPARE)
        command(coordinator, member, (struct message){.kind = COMMAND_SPARE});
    else if (effect->kind == EFFECT_EXPEL)
        send_away(coordinator, member);
    else if (effect->kind == EFFECT_RESIGN)
        conclusion_resign(coordinator, effect->code > 0);
}

/* A save may have begun since the last tick, so the deadline is judged on our agent's answer. */
static void on_timer(uv_timer_t *timer) {
    command(timer->data, 0, (struct message){.kind = COMMAND_SAMPLE});
}

void effects_carry_out(struct coordinator *coordinator) {
    struct membership *membership = &coordinator->membership;
    struct effect effect;
    while (!coordinator->has_left &&
           membership_next(membership, &effect, coordinator_now(coordinator))) {
        if (effect.kind == EFFECT_ACTION)
            act(coordinator, effect.action);
        else if (effect.kind == EFFECT_PING)
            command_all(coordinator, (struct message){.kind = MESSAGE_PING});
        else
            change_membership(coordinator, &effect);
    }
    int64_t due = supervisor_next_timer(&membership->supervisor);
    if (due == NEVER || coordinator->has_left) {
        uv_timer_stop(&coordinator->timer);
        return;
    }
    int64_t now = coordinator_now(coordinator);
    uv_update_time(coordinator->timer.loop);
    uv_timer_start(&coordinator->timer, on_timer,
                   due > now ? divide_up((uint64_t)(due - now), NS_PER_MS) : 0, 0);
}

void effects_of(struct coordinator *coordinator, struct event event) {
    membership_handle(&coordinator->membership, event, coordinator_now(coordinator));
    effects_carry_out(coordinator);
}
