/* A step's hooks. While they run, the state is already the step's but the step is still open: it
 * has no line in the metrics. A rescue keeps what the line would hold in the manifest, and the next
 * start opens the step again from that. */
#include <math.h>

#include "config/base/number.h"
#include "config/base/words.h"
#include "runtime/api/run.h"

/* As text, since JSON has no number for an infinity or a NaN. */
static json_t *real_text(double value) {
    return json_string(number_format(value).text);
}

static double real_in(const json_t *value) {
    const char *text = json_is_string(value) ? json_string_value(value) : "";
    double number = NAN;
    if (ends_with(text, "inf"))
        return *text == '-' ? -INFINITY : INFINITY;
    return number_scan(text, &number) ? number : NAN;
}

json_t *run_describe_open_step(const accel_run *run) {
    const accel_step *step = &run->step.facts;
    const struct logged *values = (const struct logged *)run->logbook.values.data;
    json_t *user = json_object();
    for (size_t i = 0; i < run->logbook.values.size / sizeof *values; i++)
        json_object_set_new(user, values[i].name, real_text(values[i].value));
    return json_pack(
        "{sI sI sI sI sb sb si so so so so so so}", "update", (json_int_t)step->update, "epoch",
        (json_int_t)step->epoch, "micro_batches", (json_int_t)step->micro_batches, "samples",
        (json_int_t)step->samples, "skipped", step->skipped, "ends_epoch", step->ends_epoch,
        "requests", (int)run->requests, "lr", real_text(step->learning_rate), "loss_scale",
        real_text(step->loss_scale), "loss", real_text(step->loss), "weight",
        real_text(step->weight), "grad_norm", real_text(step->gradient_norm), "user", user);
}

static uint64_t count_at(const json_t *object, const char *key) {
    return (uint64_t)json_integer_value(json_object_get(object, key));
}

int run_reopen_step(accel_run *run, json_t *described) {
    run->step.facts =
        (accel_step){.size = sizeof(accel_step),
                     .number = run->cursor.step,
                     .update = count_at(described, "update"),
                     .epoch = count_at(described, "epoch"),
                     .total_steps = cursor_total_steps(&run->recipe.order, &run->cursor),
                     .micro_batches = count_at(described, "micro_batches"),
                     .samples = count_at(described, "samples"),
                     .learning_rate = real_in(json_object_get(described, "lr")),
                     .loss_scale = real_in(json_object_get(described, "loss_scale")),
                     .loss = real_in(json_object_get(described, "loss")),
                     .weight = real_in(json_object_get(described, "weight")),
                     .gradient_norm = real_in(json_object_get(described, "grad_norm")),
                     .skipped = json_is_true(json_object_get(described, "skipped")),
                     .ends_epoch = json_is_true(json_object_get(described, "ends_epoch"))};
    run->requests = count_at(described, "requests") &
                    (ACCEL_REQUEST_SAVE | ACCEL_REQUEST_STOP | ACCEL_REQUEST_FINISH);
    run->step.next = run->cursor;
    run->hooks_due = true;
    const char *name = NULL;
    json_t *value = NULL;
    json_object_foreach (json_object_get(described, "user"), name, value) {
        if (logbook_set(&run->logbook, name, real_in(value), &run->fault) < 0)
            return ACCEL_ERROR_CHECKPOINT;
    }
    return 0;
}

/* Hooks that need an absent rank wait for its replacement, which begins with them. */
static int gather_for_hooks(accel_run *run) {
    for (;;) {
        int result = run_pool(run, CALL_HOOKS_BEGIN, &(struct pooled){0});
        const char *why = result == 0 ? run_why_wait(run) : NULL;
        if (!why || (result = run_await_replacement(run, JOIN_AT_HOOKS, why)) < 0)
            return result;
    }
}

const accel_step *accel_hooks_begin(accel_run *run) {
    if (run_expect(run, RUN_BETWEEN_STEPS | RUN_UPDATING, __func__) < 0 ||
        run_expect_shared_update(run, __func__) < 0)
        return NULL;
    run->recovery.shared.uses_hooks = true;
    if (run->state == RUN_BETWEEN_STEPS && !run->hooks_due)
        return NULL;
    run->cursor = run->step.next;
    run->state = RUN_IN_HOOKS;
    run->step.place = PLACE_AFTER_BATCHES; /* in a replacement too, which has not been there */
    run->recovery.is_alone = false;
    run_mark_state(run);
    link_enter(&run->link, PHASE_UPDATE);
    int result = gather_for_hooks(run);
    run->missed_hooks = result == ACCEL_ERROR_PEER;
    run->recovery.needs_rank_0 = true;
    return run_settle(run, result) < 0 ? NULL : &run->step.facts;
}

accel_result accel_hooks_end(accel_run *run) {
    int result = run_expect(run, RUN_IN_HOOKS, __func__);
    if (result == 0)
        result = run_settle(run, run_pool(run, CALL_HOOKS_END, &(struct pooled){0}));
    if (result < 0)
        return result;
    run->state = RUN_UPDATING;
    run->hooks_due = run->recovery.needs_rank_0 = false;
    return ACCEL_OK;
}
