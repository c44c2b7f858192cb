#include "runtime/api/managed.h"

#include <inttypes.h>
#include <math.h>

#include "runtime/api/run.h"

void accel_say(accel_run *run, const char *text) {
    if (run)
        link_say(&run->link, "%s", text);
}

const char *accel_parents(accel_run *run, const char *name) {
    return run ? json_string_value(json_object_get(run->recipe.parents, name)) : NULL;
}

bool accel_has_hooks_due(accel_run *run) {
    return run && run->hooks_due;
}

const char *accel_find_run_dir(accel_run *run) {
    static _Thread_local struct path now;
    struct fault ignored; /* the next save reports a folder that has gone */
    return run && run_folder_locate(&run->link.folder, &now, &ignored) == 0 ? now.text
                                                                            : accel_run_dir(run);
}

accel_result accel_tell(accel_run *run, struct cursor *cursor) {
    int result = run_expect(run, RUN_STARTED, __func__);
    if (result == 0)
        *cursor = run->cursor;
    return result;
}

static int expect_untouched_step(accel_run *run, unsigned states, const char *call) {
    const struct rounds *rounds = run && run->state == RUN_IN_STEP && run->step.is_prepared
                                      ? run->group.gradients->rounds
                                      : NULL;
    bool touched = (rounds && rounds_have_begun(rounds)) ||
                   (run && run->state == RUN_IN_STEP && run->step.taken > 0);
    return run_expect(run, touched ? 0 : states, call);
}

accel_result accel_seek(accel_run *run, const struct cursor *cursor) {
    int result = expect_untouched_step(run, RUN_BETWEEN_STEPS | RUN_IN_STEP, __func__);
    if (result < 0)
        return result;
    const struct order *order = &run->recipe.order;
    if (cursor->position % order->global_batch != 0 || cursor->position >= order->samples)
        return run_refuse(run,
                          "no step begins at sample %" PRIu64 " of an epoch, with a global batch "
                          "of %" PRIu64,
                          cursor->position, order->global_batch);
    const struct step_ranges *skipped = &run->recipe.skipped;
    if (run->cursor.step == 0 && skipped->count > 0 && skipped->of[0].first <= cursor->step &&
        run->link.rank == 0)
        link_say(&run->link, "%s does nothing to the %" PRIu64 " steps that are already done",
                 settings_cite(&run->settings, TRAINING_SKIP_STEPS).text, cursor->step);
    /* A step whose hooks are still due ends at the new place too. */
    run->cursor = run->step.next = *cursor;
    page_set(run->link.page->step, cursor->step - run->hooks_due);
    if (run->state == RUN_IN_STEP)
        run_begin_step(run);
    return run->result;
}

accel_result accel_shorten_step(accel_run *run, uint64_t micro_batches) {
    int result = expect_untouched_step(run, RUN_IN_STEP, __func__);
    if (result < 0)
        return result;
    if (run_service(run) != SERVICE_SUMS || micro_batches == 0 ||
        micro_batches > run->step.window.micro_batches)
        return run_refuse(run, "a step of %" PRIu64 " micro-batches cannot be cut to %" PRIu64,
                          run->step.window.micro_batches, micro_batches);
    run->step.window.micro_batches = run->step.facts.micro_batches = micro_batches;
    run->step.window.samples = run->step.facts.samples =
        micro_batches * run->recipe.order.micro_batch;
    run->step.share = run_share(run, micro_batches, run->step.dealt.index);
    gradients_begin_step(run->group.gradients, micro_batches);
    return ACCEL_OK;
}

accel_result accel_prepare_step(accel_run *run) {
    int result = run_expect(run, RUN_IN_STEP, __func__);
    return result < 0 ? result : run_settle(run, run_prepare_step(run));
}

int accel_exchange(accel_run *run, bool is_early) {
    int result = run_expect(run, RUN_IN_STEP, __func__);
    if (result < 0 || run->step.is_exchanged)
        return result;
    return is_early && !run->recovery.is_on ? EXCHANGE_PUT_OFF
                                            : run_settle(run, run_exchange(run, is_early));
}

bool accel_deal_again(accel_run *run) {
    if (run_expect(run, RUN_IN_STEP, __func__) < 0 ||
        run->step.dealt.group == run->recovery.present.group)
        return false;
    run_deal_again(run);
    return true;
}

accel_result accel_set_loss(accel_run *run, uint64_t index, double loss) {
    int result = run_expect(run, RUN_IN_STEP, __func__);
    if (result == 0 && index >= run->step.taken)
        return run_refuse(run, "a loss was given for a micro-batch that has not been computed");
    if (result == 0)
        run->step.leaves[index].loss = loss;
    return result;
}

int accel_enter(accel_run *run, enum phase phase) {
    int result = run_expect(run, RUN_ANY, __func__);
    if (result == 0 && (unsigned)phase >= PHASE_COUNT)
        return run_refuse(run, "%s does not know the phase %d", __func__, (int)phase);
    if (result == 0 && run_service(run) != SERVICE_WATCH)
        result = run_check_abort(run);
    if (result < 0)
        return result;
    link_progress(&run->link);
    return (int)link_enter(&run->link, phase);
}

void accel_watch_step(accel_run *run, double learning_rate) {
    if (run_expect(run, RUN_OPENED, __func__) < 0)
        return;
    if (run_is_trial(run))
        run_decline_trial(run);
    struct status_page *page = run->link.page;
    page_set(page->loss, NAN);
    page_set(page->learning_rate, learning_rate);
    page_add(page->step, 1);
    page_add(page->steps_here, 1);
    page_set(page->stage, STAGE_TRAINING);
    link_progress(&run->link);
}

void accel_watch_collectives(accel_run *run, uint64_t count) {
    if (run)
        page_set(run->link.page->collectives, count);
}
