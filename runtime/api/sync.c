/* accel_sync. Every rank gets every micro-batch's loss and weight, so all reach the same verdict on
 * the step: applied, skipped or failed. */
#include <inttypes.h>
#include <math.h>

#include "runtime/api/run.h"

enum { MOST_SKIPS_TOLD = 10 };

/* Followed by the rank's leaves, its logged values, and a byte per parameter for "has
 * a gradient". */
struct contribution {
    uint64_t requests;
    uint64_t logged_bytes;
};

struct stream_tally {
    uint64_t items, samples;
    bool ended;
    uint64_t first_short, last_with_items; /* micro-batches */
};

static int contribute(accel_run *run) {
    const struct buffer *logged = &run->logbook.unsent;
    struct buffer *message = collective_prepare(&run->group.collective,
                                                (struct call){CALL_SYNC, {run->step.facts.number}});
    buffer_append(message, &(struct contribution){run->requests, logged->size},
                  sizeof(struct contribution));
    buffer_append(message, run->step.leaves, run->step.share.count * sizeof *run->step.leaves);
    buffer_append(message, logged->data, logged->size);
    buffer_append(message, run->group.gradients->given, run->registry.trainable_count);
    return collective_all_gather(&run->group.collective, &run->fault);
}

static void take_contribution(accel_run *run, int rank, struct stream_tally *tally) {
    uint64_t micro_batch = run->recipe.order.micro_batch;
    const struct contribution *head = collective_part(&run->group.collective, rank, NULL);
    const struct leaf *leaf = (const struct leaf *)(head + 1);
    struct share share = run_share(run, run->step.window.micro_batches, rank);
    for (uint64_t index = 0; index < share.count; index++, leaf++) {
        uint64_t number = share_at(share, index);
        run->step.losses[number] = leaf->loss;
        run->step.weights[number] = leaf->weight;
        tally->items += leaf->items;
        tally->samples += leaf->samples;
        if (leaf->items > 0)
            tally->last_with_items = max_u64(tally->last_with_items, number);
        if (leaf->items < min_u64(micro_batch, run->step.window.samples - number * micro_batch)) {
            tally->first_short = tally->ended ? min_u64(tally->first_short, number) : number;
            tally->ended = true;
        }
    }
    run->requests |= (unsigned)head->requests;
    buffer_append(&run->logbook.received, leaf, head->logged_bytes);
    const uint8_t *given = (const uint8_t *)leaf + head->logged_bytes;
    for (size_t i = 0; i < run->registry.trainable_count; i++)
        run->group.gradients->given[i] |= given[i];
}

static int check_stream(accel_run *run, const struct stream_tally *tally) {
    const struct order *order = &run->recipe.order;
    if (tally->ended && tally->last_with_items > tally->first_short)
        return fail_as(ACCEL_ERROR_USAGE, &run->fault,
                       "in step %" PRIu64 " the stream had items after its end; call "
                       "accel_end_of_stream for every micro-batch that comes up short",
                       run->step.facts.number);
    if (tally->ended && run->cursor.position == 0 && (tally->items == 0 || order->drop_last))
        return fail_as(ACCEL_ERROR_USAGE, &run->fault,
                       "the stream has %" PRIu64 " items, too few for a step", tally->items);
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
    int result = collective_all_gather(collective, &run->fault);
    for (int rank = 0; result == 0 && rank < run->link.workers; rank++)
        first = min_u64(first, *(const size_t *)collective_part(collective, rank, NULL));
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
    /* Under a loss scale an overflow is routine. */
    if (skips && (scaled || ++run->skips_told > MOST_SKIPS_TOLD))
        return 0;
    const char *name = NULL;
    int result = find_not_finite(run, &name);
    if (result < 0 || (skips && run->link.rank > 0))
        return result;
    struct buffer text = {0};
    buffer_printf(&text, "the gradient of \"%s\" is not finite at step %" PRIu64 " (loss %g)", name,
                  step->number, step->loss);
    if (skips) {
        link_say(&run->link, "%s, so the step is skipped%s", buffer_text(&text),
                 run->skips_told < MOST_SKIPS_TOLD ? "" : "; from now on only the metrics say so");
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

static int form_mean(accel_run *run) {
    accel_step *step = &run->step.facts;
    int result = gradients_reduce(run->group.gradients, (float)(step->weight * step->loss_scale),
                                  run->recipe.clip_norm, &step->gradient_norm, &run->fault);
    if (result < 0)
        return result;
    if (!isfinite(step->gradient_norm))
        return handle_non_finite(run);
    /* Nobody begins an update until all have their means, or a failure in the exchange would leave
     * the shards at different steps. In one machine's memory the reducer has seen to that. */
    if (registry_is_sharded(&run->registry) && (run->group.within || run->group.across))
        result = collective_barrier(&run->group.collective,
                                    (struct call){CALL_SYNC, {step->number}}, &run->fault);
    if (result < 0)
        return result;
    run->step.owes_update = registry_is_sharded(&run->registry);
    step->skipped = false;
    run->step.next.updates++;
    run->step.next.samples_applied += run->step.window.samples;
    loss_scale_after_update(run->recipe.scaling, &run->step.next);
    return 0;
}

static int sync_step(accel_run *run) {
    int result = gradients_await_machine(run->group.gradients, &run->fault);
    if (result == 0)
        result = contribute(run);
    if (result < 0)
        return result;
    struct stream_tally tally = {0};
    for (int rank = 0; rank < run->link.workers; rank++)
        take_contribution(run, rank, &tally);

    accel_step *step = &run->step.facts;
    uint64_t micro_batches = run->step.window.micro_batches;
    step->samples = tally.samples;
    run->step.window.samples = tally.items;
    step->ends_epoch = run->step.window.ends_epoch = run->step.window.ends_epoch || tally.ended;
    step->weight = tree_total(run->step.weights, micro_batches);
    step->loss =
        step->weight > 0 ? tree_total(run->step.losses, micro_batches) / step->weight : NAN;
    step->skipped = true;
    run->step.next = run->cursor;
    cursor_consume(&run->step.next, &run->step.window);

    result = check_stream(run, &tally);
    if (result == 0)
        result = logbook_settle(&run->logbook, run->step.weights, micro_batches, &run->fault);
    if (result < 0)
        return result;
    bool dropped = tally.ended && run->recipe.order.drop_last;
    if (step->weight > 0 && !dropped)
        return form_mean(run);
    return gradients_discard(run->group.gradients, &run->fault);
}

bool accel_sync(accel_run *run) {
    if (!run)
        return false;
    bool batches_left = step_has_batches_left(&run->step);
    if (run_expect(run, batches_left ? 0 : RUN_IN_STEP, __func__) < 0)
        return false;
    /* Before the collective, so that a GPU that is stuck or broken is known as this rank's. */
    if (run->gpu && run_settle(run, run->gpu->ops->wait(run->gpu, &run->fault)) < 0)
        return false;
    run->step.place = PLACE_AFTER_BATCHES;
    link_enter(&run->link, PHASE_EXCHANGE);
    if (run_settle(run, sync_step(run)) < 0)
        return false;
    run->state = RUN_UPDATING;
    link_enter(&run->link, PHASE_UPDATE);
    return !run->step.facts.skipped;
}
