/* Inside a step: handing out this worker's micro-batches and taking their results. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "runtime/api/managed.h"
#include "runtime/api/run.h"

enum { FARTHEST_PEEK = 65536 };

bool step_init(struct step *step, const struct order *order, const struct topology *whole) {
    uint64_t micro_batches = divide_up(order->global_batch, order->micro_batch);
    step->indices = calloc(order->micro_batch, sizeof *step->indices);
    step->peeked_indices = calloc(order->micro_batch, sizeof *step->peeked_indices);
    step->opinions = calloc((size_t)topology_workers(whole), sizeof *step->opinions);
    step->leaves = calloc(micro_batches + 1, sizeof *step->leaves);
    step->losses = calloc(micro_batches, sizeof *step->losses);
    step->weights = calloc(micro_batches, sizeof *step->weights);
    step->dealt.topology.firsts = calloc((size_t)whole->machines + 1, sizeof(int));
    return step->indices && step->peeked_indices && step->leaves && step->losses && step->weights &&
           step->opinions && step->dealt.topology.firsts;
}

void step_free(struct step *step) {
    void *arrays[] = {step->indices,
                      step->peeked_indices,
                      step->leaves,
                      step->losses,
                      step->weights,
                      step->opinions,
                      (void *)step->dealt.topology.firsts};
    for (size_t i = 0; i < COUNT_OF(arrays); i++)
        free(arrays[i]);
    buffer_free(&step->own_rates);
    buffer_free(&step->logged_before);
}

static double current_rate(accel_run *run) {
    const struct schedule *schedule = &run->recipe.schedule;
    uint64_t tick = schedule_tick(schedule, &run->cursor);
    double rate = schedule_rate(schedule, tick);
    if (!isfinite(rate) || rate < 0)
        run_refuse(run, "the program's schedule gives the rate %g at tick %" PRIu64, rate, tick);
    if (schedule_is_over(schedule, tick) && !run->warned_of_schedule_end && run->link.rank == 0) {
        run->warned_of_schedule_end = true;
        link_say(&run->link,
                 "the schedule has reached its end (scheduler.total = %" PRIu64 ") at step %" PRIu64
                 "; the rate stays at %g from here on",
                 schedule->total, run->cursor.step + 1, rate);
    }
    return rate;
}

/* How many steps in a row, from the cursor's next on, hand out no micro-batch. A stream's steps
 * always do, since only the program can read past their items, or find the end among them. */
static uint64_t steps_without_batches(const accel_run *run, const struct cursor *cursor) {
    return run->recipe.order.samples == ACCEL_STREAM
               ? 0
               : step_ranges_run_from(&run->recipe.skipped, cursor->step + 1);
}

bool accel_skips(accel_run *run, uint64_t step) {
    return run && step_ranges_run_from(&run->recipe.skipped, step) > 0;
}

void run_begin_step(accel_run *run) {
    const struct order *order = &run->recipe.order;
    run->step.window = cursor_window(order, &run->cursor);
    run->step.is_prepared = run->step.began_with_own_call = false;
    run_deal_again(run);
    run->step.facts = (accel_step){.size = sizeof(accel_step),
                                   .number = run->cursor.step + 1,
                                   .update = run->cursor.updates + 1,
                                   .epoch = run->cursor.epoch,
                                   .total_steps = cursor_total_steps(order, &run->cursor),
                                   .micro_batches = run->step.window.micro_batches,
                                   .samples = run->step.window.samples,
                                   .learning_rate = current_rate(run),
                                   .loss_scale = run->cursor.loss_scale,
                                   .skipped = accel_skips(run, run->cursor.step + 1),
                                   .ends_epoch = run->step.window.ends_epoch};
    buffer_truncate(&run->step.own_rates, 0);
    if (run->group.gradients) /* A replacement has none yet. */
        gradients_begin_step(run->group.gradients, run->step.window.micro_batches);
    run->state = RUN_IN_STEP;
    link_enter(&run->link, PHASE_COMPUTE);
}

/* This worker's micro-batch at `index` in the step at the cursor. */
static accel_batch batch_at(const accel_run *run, const struct cursor *cursor, struct share share,
                            uint64_t index, uint64_t *indices) {
    bool repeats = run_repeats_first_batch(run, cursor->step + 1), is_audit = repeats && index == 0;
    accel_batch batch = cursor_batch(&run->recipe.order, cursor,
                                     is_audit ? 0 : share_at(share, index - repeats), indices);
    batch.is_audit = is_audit;
    return batch;
}

static bool is_in_audited_batch(const accel_run *run) {
    return run->step.taken == 1 && run_audits(run, run->cursor.step + 1);
}

static bool open_batch(accel_run *run) {
    struct step *step = &run->step;
    step->place = PLACE_AFTER_BATCHES;
    if (!step_has_batches_left(step) || run_check_abort(run) < 0)
        return false;
    if (!run_can_exchange(run)) {
        step->taken = step_batches_in_all(step);
        return false;
    }
    step->batch = batch_at(run, &run->cursor, step->share, step->taken++, step->indices);
    struct batch_use use = {is_in_audited_batch(run) ? &run->checks.digester : NULL,
                            step->batch.is_audit};
    if (use.digester && run_record(run, digester_begin(use.digester, run->gpu, 1, &run->fault)) < 0)
        return false;
    *step_open_leaf(step) = (struct leaf){.items = step->batch.count, .samples = step->batch.count};
    step->place = step->batch.is_audit ? PLACE_IN_AUDIT : step->batch.number + 1;
    page_set(run->link.page->open_batch, (uint32_t)step->batch.number + 1);
    gradients_begin_batch(run->group.gradients, use);
    run->state = RUN_IN_BATCH;
    return true;
}

/* False at the end of this worker's share, and on an error. */
static bool hand_out_batch(accel_run *run) {
    if (run_settle(run, run_prepare_step(run)) < 0)
        return false;
    if (run_can_exchange(run))
        gradients_engage(run->group.gradients);
    if (steps_without_batches(run, &run->cursor) == 0)
        return open_batch(run);
    /* They are added empty, so that the exchange and the sync are those of any other step. */
    while (open_batch(run) && accel_add(run, 0, 0) == ACCEL_OK)
        continue;
    return false;
}

const accel_batch *accel_next_batch(accel_run *run) {
    if (run_expect(run, RUN_IN_STEP, __func__) < 0 || run->step.is_exchanged)
        return NULL;
    while (!hand_out_batch(run)) {
        if (run->result < 0 || !run->recovery.is_on || run->options.flags & ACCEL_REPEATS_ITSELF ||
            run_settle(run, run_exchange(run, true)) != EXCHANGE_LOST)
            return NULL;
        run_deal_again(run);
    }
    if (run->marks_data)
        link_enter(&run->link, PHASE_DATA);
    return &run->step.batch;
}

accel_result accel_data_ready(accel_run *run) {
    int result = run_expect(run, RUN_IN_BATCH, __func__);
    if (result < 0)
        return result;
    if (!run->marks_data)
        page_set(run->link.page->phase, PHASE_DATA);
    run->marks_data = true;
    link_enter(&run->link, PHASE_COMPUTE);
    return ACCEL_OK;
}

accel_result accel_end_of_stream(accel_run *run, uint64_t found) {
    int result = run_expect(run, RUN_IN_BATCH, __func__);
    if (result < 0)
        return result;
    if (run->options.samples != ACCEL_STREAM)
        return run_refuse(run, "%s needs a run opened with samples = ACCEL_STREAM", __func__);
    if (found >= run->step.batch.count)
        return run_refuse(run,
                          "%s is for a micro-batch that came up short, but %" PRIu64 " of %" PRIu64
                          " items were found",
                          __func__, found, run->step.batch.count);
    if (found == 0 && run->group.gradients->has_taken_values)
        return run_refuse(run, "%s found no items, but accel_gradient_ready has given a gradient",
                          __func__);
    step_open_leaf(&run->step)->items = step_open_leaf(&run->step)->samples = found;
    return ACCEL_OK;
}

accel_result accel_count_samples(accel_run *run, uint64_t samples) {
    int result = run_expect(run, RUN_IN_BATCH, __func__);
    if (result == 0)
        step_open_leaf(&run->step)->samples = samples;
    return result;
}

accel_result accel_add(accel_run *run, double loss, double weight) {
    int result = run_expect(run, RUN_IN_BATCH, __func__);
    if (result < 0)
        return result;
    /* A step whose weights total 0 is skipped, whatever the program has computed in it. */
    bool is_skipped = run->step.facts.skipped;
    if (is_skipped)
        loss = weight = 0;
    /* The bounds keep the step's divisor a normal f32 at any loss scale. */
    if (weight != 0 && !(weight >= 1e-15 && weight <= 1e15))
        return run_refuse(run, "%s needs a weight of 0, or from 1e-15 to 1e15, not %g", __func__,
                          weight);
    if (page_get(run->link.page->phase) == PHASE_DATA)
        link_enter(&run->link, PHASE_COMPUTE);
    step_open_leaf(&run->step)->loss = loss;
    step_open_leaf(&run->step)->weight = weight;
    /* With no samples there was no backward pass, so a buffer may hold an earlier gradient. */
    result = gradients_end_batch(run->group.gradients, run->step.batch.number,
                                 is_skipped || step_open_leaf(&run->step)->items == 0, &run->fault);
    if (result == ACCEL_ERROR_PEER && link_regroups(&run->link))
        result = 0; /* The micro-batches will be dealt again. */
    if (result == 0 && is_in_audited_batch(run)) {
        result = digester_end(&run->checks.digester, &run->fault);
        run->step.audited_gradient = run->checks.digester.sums[0];
    }
    if (run_settle(run, result) < 0)
        return result;
    run->state = RUN_IN_STEP;
    page_set(run->link.page->open_batch, 0);
    page_add(run->link.page->micro_batches, 1);
    link_progress(&run->link);
    return ACCEL_OK;
}

double accel_learning_rate(accel_run *run, uint32_t group) {
    if (run_expect(run, RUN_STEP_OPEN, __func__) < 0)
        return 0;
    if (group >= ACCEL_MAX_GROUPS) {
        run_refuse(run, "%s needs a group below %d, not %u", __func__, ACCEL_MAX_GROUPS, group);
        return 0;
    }
    if (group < run->step.own_rates.size / sizeof(double))
        return ((const double *)run->step.own_rates.data)[group];
    return run->step.facts.learning_rate * (run->group_factors ? run->group_factors[group] : 1);
}

accel_result accel_set_learning_rates(accel_run *run, const double *rates, uint32_t groups) {
    int result = run_expect(run, RUN_STEP_OPEN & ~RUN_IN_HOOKS, __func__);
    if (result < 0)
        return result;
    if (!rates || groups == 0 || groups > ACCEL_MAX_GROUPS)
        return run_refuse(run, "%s needs the rates of 1 to %d groups", __func__, ACCEL_MAX_GROUPS);
    for (uint32_t group = 0; group < groups; group++)
        if (!isfinite(rates[group]))
            return run_refuse(run,
                              "the program's scheduler gives group %u the rate %g at step %" PRIu64,
                              group, rates[group], run->step.facts.number);
    buffer_truncate(&run->step.own_rates, 0);
    buffer_append(&run->step.own_rates, rates, groups * sizeof *rates);
    run->step.facts.learning_rate = rates[0];
    return run->step.own_rates.failed ? run_record(run, fail_memory(&run->fault)) : ACCEL_OK;
}

const accel_batch *accel_peek(accel_run *run, uint64_t ahead) {
    if (run_expect(run, RUN_STARTED, __func__) < 0 || run->state == RUN_ENDED)
        return NULL;
    if (ahead > FARTHEST_PEEK) {
        run_refuse(run, "%s looks at most %d micro-batches ahead", __func__, FARTHEST_PEEK);
        return NULL;
    }
    const struct order *order = &run->recipe.order;
    struct cursor cursor = run->state == RUN_UPDATING ? run->step.next : run->cursor;
    if (run->state & (RUN_IN_STEP | RUN_IN_BATCH) && steps_without_batches(run, &cursor) == 0)
        ahead += run->step.taken;
    while (!run->finished_early && !cursor_at_end(order, &cursor)) {
        uint64_t passed = steps_without_batches(run, &cursor);
        if (passed > 0) {
            cursor_advance(order, &cursor, passed);
            continue;
        }
        struct window window = cursor_window(order, &cursor);
        struct share share = run_share(run, window.micro_batches, run->step.dealt.index);
        uint64_t count = share.count + run_repeats_first_batch(run, cursor.step + 1);
        if (ahead < count) {
            run->step.peeked = batch_at(run, &cursor, share, ahead, run->step.peeked_indices);
            return &run->step.peeked;
        }
        /* Only an epoch's last window can be smaller than another, so no later one has more. */
        bool is_idle = share.count == 0 && (!window.ends_epoch || cursor.position == 0);
        passed = is_idle ? run_steps_until_audit(run, cursor.step + 1) : 0;
        if (passed == UINT64_MAX)
            break;
        ahead -= count;
        cursor_consume(&cursor, &window);
        if (passed > 0)
            cursor_advance(order, &cursor, passed);
    }
    return NULL;
}
