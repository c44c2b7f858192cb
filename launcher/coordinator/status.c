#include "launcher/coordinator/status.h"

#include <math.h>
#include <string.h>

#include "launcher/coordinator/checkup.h"

static json_t *figure(double value) {
    return isfinite(value) ? json_real(value) : json_null();
}

static json_t *describe_card(const struct card_reading *card) {
    struct buffer text = {0};
    reading_describe(card, &text);
    json_t *object = json_pack("{si si si si sb sb ss}", "index", card->number, "celsius",
                               card->celsius, "used_mib", card->used_mib, "total_mib",
                               card->total_mib, "throttled", card->throttled, "at_fault",
                               reading_blames_card(card), "text", buffer_text(&text));
    buffer_free(&text);
    return object;
}

static json_t *describe_rank(const struct outcome *attempt, int rank, int64_t now) {
    const struct rank_history *history = &attempt->supervisor->ranks[rank].history;
    const struct rank_record *worker = &attempt->workers[rank];
    const struct sample *sample = &attempt->samples[rank];
    const char *doing = sample->presence == RANK_LINKED ? phase_name(sample->phase) : "running";
    json_t *object = json_pack("{si so si ss}", "rank", rank, "host",
                               json_text(worker->host, strlen(worker->host)), "pid",
                               facts_pid(&worker->facts), "phase",
                               worker->facts.exited ? "ended"
                               : sample->stopped    ? "stopped"
                                                    : doing);
    if (history->absence != NOT_ABSENT) {
        json_object_set_new(object, "phase", json_string("absent"));
        json_object_set_new(object, "absent_seconds",
                            json_real(seconds_from_ns(now - history->absent_since_ns)));
    }
    if (sample->card.known)
        json_object_set_new(object, "gpu", describe_card(&sample->card));
    if (!worker->facts.runtime_pid)
        return object;
    json_t *seconds = json_pack("{sf}", "caused", seconds_from_ns(sample->caused_ns));
    for (int phase = PHASE_DATA; phase < PHASE_AFTER_LOOP; phase++)
        json_object_set_new(seconds, phase_name((enum phase)phase),
                            json_real(seconds_from_ns(sample->phase_ns[phase])));
    json_object_set_new(object, "step", json_integer((json_int_t)sample->step));
    json_object_set_new(object, "seconds", seconds);
    return object;
}

static void add_progress(const struct coordinator *coordinator, json_t *status) {
    const struct sample *first = outcome_lead(&coordinator->attempt);
    const struct meter *meter = checkup_meter(coordinator);
    json_object_set_new(status, "step", json_integer((json_int_t)first->step));
    if (first->steps_here == 0)
        return;
    struct buffer text = {0};
    meter_describe(meter, first, &text);
    json_t *progress =
        json_pack("{sI so so sf ss}", "total_steps", (json_int_t)first->total_steps, "loss",
                  figure(first->loss), "lr", figure(first->learning_rate), "samples_per_second",
                  meter->speed.samples_per_s, "progress", buffer_text(&text));
    json_object_update(status, progress);
    json_decref(progress);
    buffer_free(&text);
}

static void add_machines(const struct coordinator *coordinator, json_t *status) {
    const struct membership *membership = &coordinator->membership;
    json_t *spares = json_array();
    for (int number = 0; number < membership->roster.room; number++) {
        const struct member *member = &membership->roster.members[number];
        if (member->present && membership->states[number].is_spare)
            json_array_append_new(spares, json_text(member->is.host, strlen(member->is.host)));
    }
    json_object_set_new(status, "term", json_integer((json_int_t)coordinator->office->lease.term));
    json_object_set_new(status, "machines", json_integer(membership->roster.machines));
    json_object_set_new(status, "spares", spares);
}

json_t *status_describe(const struct coordinator *coordinator) {
    const struct outcome *attempt = &coordinator->attempt;
    const struct supervisor *supervisor = attempt->supervisor;
    const struct run_state *run = &coordinator->run;
    bool is_whole = supervisor_is_calm(supervisor) && supervisor->recovery.unsettled == 0;
    const char *state = is_whole                         ? "running"
                        : supervisor->stop_signal        ? "stopping"
                        : supervisor->phase == GATHERING ? "waiting for machines"
                                                         : "recovering";
    json_t *ranks = json_array();
    for (int rank = 0; rank < attempt->world; rank++)
        json_array_append_new(ranks, describe_rank(attempt, rank, coordinator_now(coordinator)));
    json_t *status = json_pack(
        "{ss si sI si so so}", "state", state, "attempt", coordinator->membership.attempt,
        "restarts", (json_int_t)supervisor->restarts.used, "workers", attempt->world, "saved_step",
        run->has_checkpoint ? json_integer((json_int_t)run->saved_step) : json_null(), "ranks",
        ranks);
    if (attempt->world > 0 && run->uses_runtime)
        add_progress(coordinator, status);
    if (coordinator->membership.roster.most > 1)
        add_machines(coordinator, status);
    return status;
}
