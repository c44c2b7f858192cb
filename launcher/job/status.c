/* The running job, as `accel-ctl status` gets it. */
#include <math.h>
#include <string.h>

#include "launcher/job/state.h"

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

static json_t *describe_rank(const struct job *job, int rank) {
    const struct worker *worker = &job->attempt.workers[rank];
    const struct sample *sample = &job->attempt.samples[rank];
    const char *doing = sample->presence == RANK_LINKED ? phase_name(sample->phase) : "running";
    json_t *object = json_pack(
        "{si so si ss}", "rank", rank, "host", json_text(worker->host, strlen(worker->host)), "pid",
        (int)(worker->runtime_pid ? worker->runtime_pid : worker->pid), "phase",
        worker->exited    ? "ended"
        : sample->stopped ? "stopped"
                          : doing);
    if (sample->card.known)
        json_object_set_new(object, "gpu", describe_card(&sample->card));
    if (!worker->runtime_pid)
        return object;
    json_t *seconds = json_pack("{sf}", "caused", seconds_from_ns(sample->caused_ns));
    for (int phase = PHASE_DATA; phase < PHASE_AFTER_LOOP; phase++)
        json_object_set_new(seconds, phase_name((enum phase)phase),
                            json_real(seconds_from_ns(sample->phase_ns[phase])));
    json_object_set_new(object, "step", json_integer((json_int_t)sample->step));
    json_object_set_new(object, "seconds", seconds);
    return object;
}

static void add_progress(const struct job *job, json_t *status) {
    const struct status_page *page = attempt_page(&job->attempt, 0);
    json_object_set_new(status, "step", json_integer((json_int_t)page_get(page->step)));
    if (page_get(page->steps_here) == 0)
        return;
    struct buffer text = {0};
    meter_describe(job, &text);
    json_t *progress = json_pack(
        "{sI so so sf ss}", "total_steps", (json_int_t)page_get(page->total_steps), "loss",
        figure(page_get(page->loss)), "lr", figure(page_get(page->learning_rate)),
        "samples_per_second", job->attempt.meter.samples_per_s, "progress", buffer_text(&text));
    json_object_update(status, progress);
    json_decref(progress);
    buffer_free(&text);
}

json_t *status_describe(const struct job *job) {
    const struct supervisor *supervisor = &job->supervisor;
    const char *state = supervisor_is_calm(supervisor)   ? "running"
                        : supervisor->stop_signal        ? "stopping"
                        : supervisor->phase == GATHERING ? "waiting for machines"
                                                         : "recovering";
    json_t *ranks = json_array();
    for (int rank = 0; rank < job->attempt.world; rank++)
        json_array_append_new(ranks, describe_rank(job, rank));
    json_t *status = json_pack(
        "{ss si sI si so so}", "state", state, "attempt", job->attempt_number, "restarts",
        (json_int_t)supervisor->restarts.used, "workers", job->attempt.world, "saved_step",
        job->has_checkpoint ? json_integer((json_int_t)job->saved_step) : json_null(), "ranks",
        ranks);
    if (job->attempt.board && job->uses_runtime)
        add_progress(job, status);
    return status;
}
