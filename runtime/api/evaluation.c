/* Evaluation. It has its own iterator and touches neither the cursor nor the gradient buffers. Its
 * batches are numbered globally and summed along the tree, as micro-batches are. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/api/managed.h"
#include "runtime/api/run.h"
#include "runtime/math/shuffle.h"

enum { MOST_VALUES = 1 << 20, LARGEST_BATCH = 1 << 24 };

void evaluation_free(struct evaluation *evaluation) {
    free(evaluation->indices);
    free(evaluation->totals);
    free(evaluation->sum.partials);
    *evaluation = (struct evaluation){0};
}

static const char *expected_call(const struct evaluation *evaluation) {
    if (!evaluation->active)
        return "accel_eval_begin";
    if (evaluation->batch_open)
        return "accel_eval_add";
    return evaluation->remaining.first < evaluation->remaining.end ? "accel_eval_next"
                                                                   : "accel_eval_end";
}

static int expect(accel_run *run, bool in_order, const char *call) {
    if (!run)
        return ACCEL_ERROR_USAGE;
    int result = run_expect(run, RUN_STARTED, call);
    if (result < 0 || in_order)
        return result;
    return run_refuse(run, "%s was called where %s was expected", call,
                      expected_call(&run->evaluation));
}

static struct range share_of_member(const accel_run *run, int index) {
    return share_of(divide_up(run->evaluation.samples, run->evaluation.batch_size), index,
                    run->recovery.present.count);
}

static void deal(accel_run *run) {
    struct evaluation *evaluation = &run->evaluation;
    evaluation->group = run->recovery.present.group;
    evaluation->remaining = share_of_member(run, run->recovery.present.index);
    evaluation->sum.stack.depth = 0;
}

/* Leaves the totals NULL if a rank has been lost since the dealing. */
static int total_over_members(accel_run *run) {
    struct evaluation *evaluation = &run->evaluation;
    struct tree_sum *sum = &evaluation->sum;
    struct call call = {CALL_EVAL, {evaluation->samples, evaluation->batch_size, sum->width}};
    buffer_append(collective_prepare(&run->group.collective, call), sum->partials,
                  sum->stack.depth * sum->width * sizeof(double));
    int result = run_gather(run);
    if (result < 0 || run->recovery.present.group != evaluation->group)
        return result;
    sum->stack.depth = 0;
    for (int index = 0; index < run->recovery.present.count; index++) {
        const double *partial = run_gathered(run, index, NULL);
        for (struct range leaves = share_of_member(run, index); leaves.first < leaves.end;
             partial += sum->width)
            tree_sum_push(sum, tree_take_node(&leaves), partial);
    }
    evaluation->totals = calloc(sum->width, sizeof *evaluation->totals);
    if (!evaluation->totals)
        return fail_memory(&run->fault);
    tree_sum_finish(sum, evaluation->totals);
    return 0;
}

/* With recovery the sums are totalled at the end of a worker's share, where it can still be given
 * another. */
static bool has_batches_left(accel_run *run) {
    struct evaluation *evaluation = &run->evaluation;
    for (;;) {
        if (!run->recovery.is_alone && !run_group_is_intact(run))
            evaluation->remaining.first = evaluation->remaining.end;
        if (evaluation->remaining.first < evaluation->remaining.end)
            return true;
        if (!run->recovery.is_on || run->options.flags & ACCEL_REPEATS_ITSELF ||
            evaluation->totals || run_settle(run, total_over_members(run)) < 0 ||
            evaluation->totals)
            return false;
        deal(run);
    }
}

accel_result accel_eval_begin(accel_run *run, uint64_t samples, uint64_t batch, uint64_t values) {
    int result = expect(run, run && !run->evaluation.active, __func__);
    if (result < 0)
        return result;
    if (samples > INT64_MAX || batch > LARGEST_BATCH || values == 0 || values > MOST_VALUES)
        return run_refuse(run,
                          "%s takes a known number of samples, a batch of at most %d and 1 to %d "
                          "values, not %" PRIu64 ", %" PRIu64 " and %" PRIu64,
                          __func__, LARGEST_BATCH, MOST_VALUES, samples, batch, values);
    struct evaluation *evaluation = &run->evaluation;
    evaluation->samples = samples;
    evaluation->batch_size = batch > 0 ? batch : run->recipe.order.micro_batch;
    deal(run);
    evaluation->indices = calloc(evaluation->batch_size, sizeof *evaluation->indices);
    evaluation->sum.width = values;
    evaluation->sum.partials = reallocarray(NULL, TREE_DEPTH * values, sizeof(double));
    if (!evaluation->indices || !evaluation->sum.partials)
        return run_settle(run, fail_memory(&run->fault));
    evaluation->active = true;
    evaluation->interrupted = link_enter(&run->link, PHASE_EVALUATION);
    return ACCEL_OK;
}

const accel_batch *accel_eval_next(accel_run *run) {
    if (expect(run, run && run->evaluation.active && !run->evaluation.batch_open, __func__) < 0)
        return NULL;
    struct evaluation *evaluation = &run->evaluation;
    if (run_check_abort(run) < 0 || !has_batches_left(run))
        return NULL;
    uint64_t number = evaluation->remaining.first++, first = number * evaluation->batch_size;
    evaluation->batch =
        (accel_batch){.size = sizeof(accel_batch),
                      .indices = evaluation->indices,
                      .count = min_u64(evaluation->batch_size, evaluation->samples - first),
                      .seed = batch_seed(run->recipe.order.seed, 0, number),
                      .number = number};
    for (uint64_t i = 0; i < evaluation->batch.count; i++)
        evaluation->indices[i] = first + i;
    evaluation->batch_open = true;
    return &evaluation->batch;
}

accel_result accel_eval_add(accel_run *run, const double *sums) {
    int result = expect(run, run && run->evaluation.batch_open, __func__);
    if (result < 0)
        return result;
    if (!sums)
        return run_refuse(run, "%s needs the batch's sums", __func__);
    struct evaluation *evaluation = &run->evaluation;
    tree_sum_push(&evaluation->sum, (struct tree_node){evaluation->batch.number, 1}, sums);
    evaluation->batch_open = false;
    link_progress(&run->link);
    return ACCEL_OK;
}

accel_result accel_eval_end(accel_run *run, double *totals) {
    if (!run)
        return ACCEL_ERROR_USAGE;
    struct evaluation *evaluation = &run->evaluation;
    /* A program that ignores the result must not take leftovers for totals. */
    for (size_t i = 0; totals && i < evaluation->sum.width; i++)
        totals[i] = NAN;
    bool complete = evaluation->active && !evaluation->batch_open &&
                    evaluation->remaining.first == evaluation->remaining.end;
    int result = expect(run, complete, __func__);
    if (result < 0)
        return result;
    if (!totals)
        return run_refuse(run, "%s needs a place for the totals", __func__);
    result = evaluation->totals ? 0 : total_over_members(run);
    if (evaluation->totals)
        memcpy(totals, evaluation->totals, evaluation->sum.width * sizeof *totals);
    else if (result == 0 && !(run->options.flags & ACCEL_REPEATS_ITSELF))
        result =
            run_give_up_because(run, "the loss came after the loop over an evaluation's batches");
    link_enter(&run->link, evaluation->interrupted);
    evaluation_free(evaluation);
    return run_settle(run, result);
}
