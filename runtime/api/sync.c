/* accel_sync. Every rank gets every micro-batch's loss and weight, so all reach the same verdict on
 * the step: applied, skipped or failed. */
#include <inttypes.h>
#include <math.h>

#include "runtime/api/run.h"

enum { MOST_SKIPS_TOLD = 10 };

static int check_stream(accel_run *run) {
    const struct sums *sums = &run->step.sums;
    const struct order *order = &run->recipe.order;
    if (sums->ended && sums->last_with_items > sums->first_short)
        return fail_as(ACCEL_ERROR_USAGE, &run->fault,
                       "in step %" PRIu64 " the stream had items after its end; call "
                       "accel_end_of_stream for every micro-batch that comes up short",
                       run->step.facts.number);
    if (sums->ended && run->cursor.position == 0 && (sums->items == 0 || order->drop_last))
        return fail_as(ACCEL_ERROR_USAGE, &run->fault,
                       "the stream has %" PRIu64 " items, too few for a step", sums->items);
    return 0;
}

/* Among the trainable parameters that this worker owns; otherwise their count. */
static size_t first_owned_not_finite(const accel_run *run) {
    struct device *device = run->group.gradients->reducer.device;
    struct fault ignored;
    for (size_t i = 0; i < run->registry.trainable_count; i++) {
        const accel_tensor *parameter = run->registry.trainable[i];
        float part[4096] = {0};
        for (uint64_t at = 0; !parameter->is_others && at < parameter->elements; at++) {
            if (at % COUNT_OF(part) == 0)
                device->ops->read(
                    device, part, gradients_mean(run->group.gradients, parameter) + at,
                    min_u64(COUNT_OF(part), parameter->elements - at) * sizeof *part, &ignored);
            if (!isfinite(part[at % COUNT_OF(part)]))
                return i;
        }
    }
    return run->registry.trainable_count;
}

/* Collective. */
static int find_not_finite(accel_run *run, const char **name) {
    struct collective *collective = &run->group.collective;
    size_t first = first_owned_not_finite(run);
    buffer_append(
        collective_prepare(collective, (struct call){CALL_SYNC, {run->step.facts.number}}), &first,
        sizeof first);
    int result = run_gather(run);
    for (int member = 0; result == 0 && member < run->recovery.present.count; member++)
        first = min_u64(first, *(const size_t *)run_gathered(run, member, NULL));
    *name = first < run->registry.trainable_count ? run->registry.trainable[first]->name
                                                  : "a parameter";
    return result;
}

static void advise_to_skip(const accel_run *run, struct buffer *out) {
    bool launched = run->link.fd >= 0;
    buffer_puts(out, "to skip such steps, run the same command with ");
    buffer_puts(out, launched ? "--set training.non_finite=skip --run-dir "
                              : "ACCEL_TRAINING_NON_FINITE=skip ACCEL_LAUNCH_RUN_DIR=");
    buffer_shell_word(out, run->link.folder.path.text);
    buffer_puts(out, " (for f16, begin a new run with training.loss_scale = dynamic)");
}

static int handle_non_finite(accel_run *run) {
    const accel_step *step = &run->step.facts;
    bool scaled = run->recipe.scaling != LOSS_SCALING_OFF;
    loss_scale_after_overflow(run->recipe.scaling, &run->step.next);
    bool may_skip = scaled || run->recipe.skips_non_finite;
    bool skips = may_skip && run->step.next.overflows < MOST_OVERFLOWS_IN_A_ROW;
    uint32_t *told = &run->recovery.shared.skips_told;
    /* Under a loss scale an overflow is routine. */
    if (skips && (scaled || ++*told > MOST_SKIPS_TOLD))
        return 0;
    const char *name = NULL;
    /* A flipped exponent looks just like this, and going back cures it. */
    int result = skips ? 0 : run_compare_replicas(run);
    if (result >= 0)
        result = find_not_finite(run, &name);
    if (result < 0 || (skips && run->link.rank > 0))
        return result;
    struct buffer text = {0};
    buffer_printf(&text, "the gradient of \"%s\" is not finite at step %" PRIu64 " (loss %g)", name,
                  step->number, step->loss);
    if (skips) {
        link_say(&run->link, "%s, so the step is skipped%s", buffer_text(&text),
                 *told < MOST_SKIPS_TOLD ? "" : "; from now on only the metrics say so");
    } else if (may_skip) {
        buffer_printf(&text, ", after %d such steps in a row", MOST_OVERFLOWS_IN_A_ROW - 1);
        if (scaled)
            buffer_printf(&text, " and with the loss scale at %g", step->loss_scale);
        buffer_puts(&text,
                    "; mend the data or the loss and resume, or begin a new run with a lower rate");
    } else {
        buffer_puts(&text, "; ");
        advise_to_skip(run, &text);
    }
    fault_set(&run->fault, "%s", buffer_text(&text));
    buffer_free(&text);
    return skips ? 0 : ACCEL_ERROR_NOT_FINITE;
}

static int judge_mean(accel_run *run) {
    accel_step *step = &run->step.facts;
    step->gradient_norm = run->step.sums.gradient_norm;
    if (!isfinite(step->gradient_norm))
        return handle_non_finite(run);
    run->step.owes_update = registry_is_sharded(&run->registry);
    step->skipped = false;
    run->step.next.updates++;
    run->step.next.samples_applied += run->step.window.samples;
    loss_scale_after_update(run->recipe.scaling, &run->step.next);
    return 0;
}

static int sync_step(accel_run *run) {
    int result = run->step.is_exchanged ? 0 : run_exchange(run, false);
    if (result < 0)
        return result;
    const struct sums *sums = &run->step.sums;
    accel_step *step = &run->step.facts;
    step->samples = sums->samples;
    run->step.window.samples = sums->items;
    step->ends_epoch = run->step.window.ends_epoch = run->step.window.ends_epoch || sums->ended;
    step->weight = sums->weight;
    step->loss = sums->loss;
    step->skipped = true;
    run->step.next = run->cursor;
    cursor_consume(&run->step.next, &run->step.window);

    result = check_stream(run);
    if (result == 0)
        result = logbook_settle(&run->logbook, run->step.weights, run->step.window.micro_batches,
                                &run->fault);
    return result < 0 || !sums->has_mean ? result : judge_mean(run);
}

bool accel_sync(accel_run *run) {
    if (!run)
        return false;
    bool batches_left = step_has_batches_left(&run->step);
    if (run_expect(run, batches_left ? 0 : RUN_IN_STEP, __func__) < 0 ||
        run_settle(run, sync_step(run)) < 0)
        return false;
    run->state = RUN_UPDATING;
    link_enter(&run->link, PHASE_UPDATE);
    return !run->step.facts.skipped;
}
