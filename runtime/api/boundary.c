/* Between two steps. Entering accel_next_step finishes the last step. The ranks then meet and pool
 * their signals and requests, so all save, stop or go on at the same step. */
#include <inttypes.h>

#include "config/base/clock.h"
#include "runtime/api/run.h"
#include "runtime/api/signals.h"

/* The bits of a struct pooled's news. */
enum {
    NEWS_OF_PAUSE = 1,
    NEWS_OF_STATE = 2,       /* a rank has registered more */
    NEWS_OF_WRITING = 4,     /* it is still writing its parts of a checkpoint */
    NEWS_OF_REPLACEMENT = 8, /* one is ready to join */
};

/* Followed by the rank's logged values. */
struct boundary_message {
    uint32_t requests, news;
    int32_t stop_signal;
    uint32_t ready;              /* as on the board */
    struct journal_mark durable; /* rank 0's counts */
    uint64_t agreement;
};

/* The members have changed, or a save was cut short, so they pool again. */
enum { POOL_AGAIN = NOT_CONFIRMED };

static int own_stop_signal(const accel_run *run) {
    int signal = atomic_load(&run->link.board->stop_signal);
    return signal ? signal : signals_stop_signal();
}

static int settle_logbook(accel_run *run) {
    buffer_truncate(&run->logbook.unsent, 0);
    return logbook_settle(&run->logbook, run->step.weights, run->step.window.micro_batches,
                          &run->fault);
}

static unsigned own_news(accel_run *run) {
    return (atomic_load(&run->link.board->pause) ? NEWS_OF_PAUSE : 0U) |
           (run->saver.prepared_for != run->registry.count ? NEWS_OF_STATE : 0U) |
           (saver_is_writing(&run->saver) ? NEWS_OF_WRITING : 0U);
}

int run_pool(accel_run *run, enum call_kind kind, struct pooled *pooled) {
    struct boundary_message own = {.requests = run->requests,
                                   .news = own_news(run),
                                   .stop_signal = own_stop_signal(run),
                                   .ready = atomic_load(&run->link.board->ready),
                                   .durable = journal_durable(&run->journal),
                                   .agreement = run_agreement_hash(run)};
    struct logbook *logbook = &run->logbook;
    struct buffer *message =
        collective_prepare(&run->group.collective, (struct call){kind, {run->cursor.step}});
    buffer_append(message, &own, sizeof own);
    buffer_append(message, logbook->unsent.data, logbook->unsent.size);
    int result = run_gather(run);
    if (result < 0) {
        /* A rescue may still save this step, with what this rank knows of it. */
        buffer_append(&logbook->received, logbook->unsent.data, logbook->unsent.size);
        int settled = settle_logbook(run);
        return settled < 0 ? settled : result;
    }
    const struct members *present = &run->recovery.present;
    *pooled = (struct pooled){0};
    bool agreed = true;
    for (int member = 0; member < present->count; member++) {
        uint64_t size = 0;
        const struct boundary_message *theirs = run_gathered(run, member, &size);
        run->requests |= theirs->requests;
        pooled->news |= theirs->news;
        if (theirs->ready == present->group + 1)
            pooled->news |= NEWS_OF_REPLACEMENT;
        if (pooled->stop_signal == 0)
            pooled->stop_signal = theirs->stop_signal;
        if (member == 0 && members_include(present, 0))
            journal_learn(&run->journal, theirs->durable);
        agreed &= theirs->agreement == own.agreement;
        buffer_append(&logbook->received, theirs + 1, size - sizeof *theirs);
    }
    result = settle_logbook(run);
    if (result < 0 || agreed)
        return result;
    return run_is_shorthanded(run) || !run_group_is_intact(run)
               ? run_give_up_because(run, "the ranks have drifted apart")
               : run_check_agreement(run);
}

static int record_step(accel_run *run) {
    if (run->logbook.has_dropped && !run->warned_of_dropped_values && run->link.rank == 0)
        link_say(&run->link, METRICS_FILE " keeps only %d of the values that are logged in a step",
                 MOST_METRICS);
    run->warned_of_dropped_values = run->logbook.has_dropped;
    buffer_truncate(&run->user_metrics, 0);
    logbook_format(&run->logbook, &run->user_metrics);
    logbook_clear(&run->logbook);
    replay_compare(&run->checks.replay, &run->link, &run->step.facts);
    return journal_record(&run->journal, &run->step.facts, &run->user_metrics, &run->fault);
}

static void say_how_to_resume(const accel_run *run) {
    struct buffer folder = {0};
    buffer_shell_word(&folder, run->link.folder.shown.text);
    link_say(&run->link,
             "stopped and saved at step %" PRIu64 "; to resume, run the same command with "
             "ACCEL_LAUNCH_RUN_DIR=%s",
             run->cursor.step, buffer_text(&folder));
    buffer_free(&folder);
}

static int end_loop(accel_run *run, bool finished, int stop_signal) {
    if (!finished) {
        signals_set_agreed(stop_signal);
        link_report(&run->link, LINK_STOPPING, stop_signal, run->cursor.step, NULL);
    }
    int result = run_save(run, finished ? KIND_FINAL : KIND_STOP);
    if (result < 0)
        return result;
    saver_stop(&run->saver);
    if (finished) {
        link_report(&run->link, LINK_FINISHED, 0, 0, NULL);
        signals_release_stop(); /* all is saved, so Ctrl-C may now end the program at once */
    } else if (run->link.fd < 0) {
        say_how_to_resume(run);
    }
    run->result = finished ? ACCEL_OK : ACCEL_STOPPED;
    run->state = RUN_ENDED;
    page_set(run->link.page->stage, STAGE_ENDED);
    link_enter(&run->link, PHASE_AFTER_LOOP);
    return 0;
}

static int tend_saver(accel_run *run, unsigned news) {
    int result = news & NEWS_OF_WRITING ? 0 : saver_collect(&run->saver, &run->fault);
    return result == 0 && news & NEWS_OF_STATE ? saver_prepare(&run->saver, &run->fault) : result;
}

static int save_if_asked(accel_run *run, unsigned news) {
    bool saves = run->requests & ACCEL_REQUEST_SAVE;
    run->recovery.shared.may_be_saving =
        saves || news & NEWS_OF_WRITING || run->saver.awaits_receipts;
    if (!saves && !(news & NEWS_OF_STATE) &&
        (news & NEWS_OF_WRITING || !run->saver.awaits_receipts))
        return 0;
    int result = run_group_is_intact(run) ? tend_saver(run, news) : fail_aborted(&run->fault);
    if (result == 0 && saves)
        result = run_save(run, KIND_REGULAR);
    return run_confirm(run, result);
}

/* From a loss until all ranks are back and have reopened the saver. */
static int save_after_loss(accel_run *run, unsigned news, bool ends) {
    struct recovery *recovery = &run->recovery;
    bool saves = run->requests & ACCEL_REQUEST_SAVE;
    if (run_is_shorthanded(run)) {
        int result = saves ? run_save_shorthanded(run, KIND_REGULAR, NULL) : 0;
        return result == ACCEL_ERROR_CHECKPOINT ? 0 : result;
    }
    if (news & NEWS_OF_WRITING && !saves && !ends)
        return 0;
    uint32_t group = recovery->present.group;
    int result = run_confirm(run, run_group_is_intact(run)
                                      ? saver_reopen(&run->saver, run->cursor.step, &run->fault)
                                      : fail_aborted(&run->fault));
    if (result != 0)
        return result;
    recovery->saver_group = group;
    if (recovery->shared.may_be_saving) /* The loss may have cost that checkpoint. */
        run->requests |= ACCEL_REQUEST_SAVE;
    return POOL_AGAIN;
}

static int end_with_everyone(accel_run *run, const struct pooled *pooled, bool finished) {
    int result = run_forgo_recovery(run, "the loop had ended");
    if (result == 0)
        result = run_group_is_intact(run) ? tend_saver(run, pooled->news)
                                          : run_give_up_because(run, "the loop had ended");
    bool is_pause = !finished && !pooled->stop_signal && !(run->requests & ACCEL_REQUEST_STOP);
    return result < 0 ? result
                      : end_loop(run, finished, is_pause ? LINK_PAUSED : pooled->stop_signal);
}

/* Due after every pooling at a boundary, since each may bring another rank's request. */
static void note_request_to_finish(accel_run *run) {
    run->finishing = run->requests & ACCEL_REQUEST_FINISH;
    run->finished_early |= run->finishing;
}

static int act_on(accel_run *run, const struct pooled *pooled) {
    note_request_to_finish(run);
    bool finished = run->finished_early || cursor_at_end(&run->recipe.order, &run->cursor);
    bool ends = finished || pooled->stop_signal || run->requests & ACCEL_REQUEST_STOP ||
                pooled->news & NEWS_OF_PAUSE;
    const char *why =
        ends && run_is_shorthanded(run) ? "the loop ends there" : run_why_wait_for_step(run);
    bool is_ready = pooled->news & NEWS_OF_REPLACEMENT;
    if (why || is_ready) {
        int result = run_await_replacement(run, JOIN_AT_BOUNDARY, is_ready ? NULL : why);
        return result < 0 ? result : POOL_AGAIN;
    }
    if (run->recovery.saver_group != run->recovery.present.group)
        return save_after_loss(run, pooled->news, ends);
    int result = ends || run->requests & ACCEL_REQUEST_SAVE ? run_compare_replicas(run) : 0;
    if (result != 0)
        return result;
    return ends ? end_with_everyone(run, pooled, finished) : save_if_asked(run, pooled->news);
}

static void finish_step(accel_run *run) {
    struct status_page *page = run->link.page;
    run->cursor = run->step.next;
    page_set(page->step, run->cursor.step);
    page_add(page->steps_here, 1);
    page_add(page->samples_here, run->step.facts.samples);
    page_set(page->loss, run->step.facts.loss);
    page_set(page->learning_rate, run->step.facts.learning_rate);
    run_offer_recovery(run);
}

static int cross_boundary(accel_run *run) {
    bool after_step = run->state == RUN_UPDATING || run->hooks_due,
         gives_up = run->state & (RUN_IN_STEP | RUN_IN_BATCH);
    bool has_computed = run->step.taken > 0;
    if (gives_up && !(run->requests & ACCEL_REQUEST_FINISH) &&
        !run_state_is_unchanged(run, has_computed, &run->fault))
        return fail_as(ACCEL_ERROR_USAGE, &run->fault,
                       "step %" PRIu64 " cannot be given up, so ask to stop after the update: %s",
                       run->step.facts.number, run->fault.text);
    run->state = RUN_BETWEEN_STEPS;
    run->step.place = PLACE_AFTER_BATCHES;
    run->hooks_due = run->recovery.is_alone = false;
    page_set(run->link.page->open_batch, 0);
    if (gives_up) {
        buffer_truncate(&run->logbook.unsent, 0);
        buffer_truncate(&run->logbook.received, 0);
    }
    if (after_step)
        finish_step(run);
    run_mark_state(run);
    if (run_take_save_signal(run) || (after_step && run_save_is_due(run)))
        run->requests |= ACCEL_REQUEST_SAVE;
    else
        run_forecast_save(run);
    struct pooled pooled = {0};
    int result = run_trace_trial(run, after_step);
    if (result == 0)
        result = run_pool(run, CALL_NEXT_STEP, &pooled);
    if (result == 0 && gives_up && !run->step.is_exchanged && run_can_exchange(run))
        result = gradients_give_up(run->group.gradients, &run->fault);
    note_request_to_finish(run);
    int recorded = after_step ? record_step(run) : 0;
    result = recorded < 0 ? recorded : result;
    if (result == 0)
        result = run_end_trial(run);
    if (result == 0 && run_service(run) == SERVICE_FULL) {
        page_set(run->link.page->long_work_until_ns, 0);
        while ((result = act_on(run, &pooled)) == POOL_AGAIN &&
               (result = run_pool(run, CALL_NEXT_STEP, &pooled)) == 0)
            continue;
    }
    run->requests = 0;
    return result;
}

/* The others have crossed that boundary already, and wait for this replacement in the step. */
static bool joins_in_step(const accel_run *run) {
    return run->recovery.is_alone && run->recovery.shared.join_point == JOIN_IN_STEP &&
           run->state == RUN_BETWEEN_STEPS;
}

const accel_step *accel_next_step(accel_run *run) {
    if (!run)
        return NULL;
    bool ending = run->requests & (ACCEL_REQUEST_STOP | ACCEL_REQUEST_FINISH);
    if (run_expect(run,
                   ending ? RUN_STARTED & ~RUN_IN_HOOKS
                          : RUN_BETWEEN_STEPS | RUN_UPDATING | RUN_ENDED,
                   __func__) < 0 ||
        run->state == RUN_ENDED || run_expect_shared_update(run, __func__) < 0)
        return NULL;
    if (run->evaluation.active) {
        run_refuse(run, "%s was called where accel_eval_end was expected", __func__);
        return NULL;
    }
    if (!joins_in_step(run) &&
        (run_settle(run, cross_boundary(run)) < 0 || run->state == RUN_ENDED))
        return NULL;
    run_begin_step(run);
    return run->result < 0 ? NULL : &run->step.facts;
}

accel_result accel_request(accel_run *run, accel_request_kind request) {
    int result = run_expect(run, RUN_BETWEEN_STEPS | RUN_STEP_OPEN, __func__);
    if (result < 0)
        return result;
    if (request != ACCEL_REQUEST_SAVE && request != ACCEL_REQUEST_STOP &&
        request != ACCEL_REQUEST_FINISH)
        return run_refuse(run, "%s does not know the request %d", __func__, (int)request);
    run->requests |= request;
    return ACCEL_OK;
}

bool accel_stop_is_pending(accel_run *run) {
    return run_expect(run, RUN_STARTED, __func__) < 0 || own_stop_signal(run) ||
           atomic_load(&run->link.board->pause) || link_aborted(&run->link);
}

accel_result accel_long_work(accel_run *run, double seconds) {
    int result = run_expect(run, RUN_ANY, __func__);
    if (result < 0)
        return result;
    if (!(seconds >= 0))
        return run_refuse(run, "%s needs 0 or more seconds, not %g", __func__, seconds);
    page_set(run->link.page->long_work_until_ns,
             seconds < 1e9 ? clock_now_ns() + ns_from_seconds(seconds) : NEVER);
    link_progress(&run->link);
    return ACCEL_OK;
}
