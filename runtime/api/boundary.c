/* Between two steps. Entering accel_next_step finishes the last step. The ranks then meet and pool
 * their signals and requests, so all save, stop or go on at the same step. */
#include <inttypes.h>

#include "config/base/clock.h"
#include "runtime/api/run.h"
#include "runtime/api/signals.h"

/* Beside the program's own requests. */
enum {
    REQUEST_PAUSE = 1 << 16,
    REQUEST_PREPARE = 1 << 17,  /* this rank has registered more state */
    REQUEST_PATIENCE = 1 << 18, /* it is still writing its parts of a checkpoint */
};

/* Followed by the rank's logged values. */
struct boundary_message {
    uint32_t requests;
    int32_t stop_signal;
    struct journal_mark durable; /* rank 0's counts */
    uint64_t agreement;
};

static int own_stop_signal(const accel_run *run) {
    int signal = atomic_load(&run->link.board->stop_signal);
    return signal ? signal : signals_stop_signal();
}

static int settle_logbook(accel_run *run) {
    return logbook_settle(&run->logbook, run->step.weights, run->step.window.micro_batches,
                          &run->fault);
}

/* Leaves everyone's requests in `run->requests`, and the lowest rank's signal in `stop_signal`. */
static int pool_requests(accel_run *run, enum call_kind kind, int *stop_signal) {
    struct boundary_message own = {.requests = run->requests,
                                   .stop_signal = own_stop_signal(run),
                                   .durable = journal_durable(&run->journal),
                                   .agreement = run_agreement_hash(run)};
    struct logbook *logbook = &run->logbook;
    struct buffer *message =
        collective_prepare(&run->group.collective, (struct call){kind, {run->cursor.step}});
    buffer_append(message, &own, sizeof own);
    buffer_append(message, logbook->unsent.data, logbook->unsent.size);
    int result = collective_all_gather(&run->group.collective, &run->fault);
    if (result < 0) {
        /* A rescue may still save this step, with what this rank knows of it. */
        buffer_append(&logbook->received, logbook->unsent.data, logbook->unsent.size);
        int settled = settle_logbook(run);
        return settled < 0 ? settled : result;
    }
    bool agreed = true;
    for (int rank = 0; rank < run->link.workers; rank++) {
        uint64_t size = 0;
        const struct boundary_message *theirs =
            collective_part(&run->group.collective, rank, &size);
        run->requests |= theirs->requests;
        if (*stop_signal == 0)
            *stop_signal = theirs->stop_signal;
        if (rank == 0)
            journal_learn(&run->journal, theirs->durable);
        agreed &= theirs->agreement == own.agreement;
        buffer_append(&logbook->received, theirs + 1, size - sizeof *theirs);
    }
    result = settle_logbook(run);
    return result < 0 || agreed ? result : run_check_agreement(run);
}

int run_pool(accel_run *run, enum call_kind kind) {
    return pool_requests(run, kind, &(int){0});
}

static int record_step(accel_run *run) {
    buffer_truncate(&run->user_metrics, 0);
    logbook_format(&run->logbook, &run->user_metrics);
    logbook_clear(&run->logbook);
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

static int cross_boundary(accel_run *run) {
    struct status_page *page = run->link.page;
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
    run->hooks_due = false;
    if (gives_up)
        buffer_truncate(&run->logbook.unsent, 0);
    if (after_step) {
        run->cursor = run->step.next;
        page_set(page->step, run->cursor.step);
        page_add(page->steps_here, 1);
        page_add(page->samples_here, run->step.facts.samples);
        page_set(page->loss, run->step.facts.loss);
        page_set(page->learning_rate, run->step.facts.learning_rate);
    }
    run_mark_state(run);
    if (run_take_save_signal(run) || (after_step && run_save_is_due(run)))
        run->requests |= ACCEL_REQUEST_SAVE;
    else
        run_forecast_save(run);
    if (atomic_load(&run->link.board->pause))
        run->requests |= REQUEST_PAUSE;
    if (run->saver.prepared_for != run->registry.count)
        run->requests |= REQUEST_PREPARE;
    if (saver_is_writing(&run->saver))
        run->requests |= REQUEST_PATIENCE;
    int stop_signal = 0, met = pool_requests(run, CALL_NEXT_STEP, &stop_signal);
    if (met == 0 && gives_up)
        met = gradients_give_up(run->group.gradients, &run->fault);
    unsigned requests = run->requests;
    run->requests = 0;
    run->finishing = requests & ACCEL_REQUEST_FINISH;
    run->finished_early |= run->finishing;
    int recorded = after_step ? record_step(run) : 0;
    if (recorded < 0 || met < 0)
        return recorded < 0 ? recorded : met;
    if (run_service(run) != SERVICE_FULL)
        return 0;
    int result = requests & REQUEST_PATIENCE ? 0 : saver_collect(&run->saver, &run->fault);
    if (result == 0 && requests & REQUEST_PREPARE)
        result = saver_prepare(&run->saver, &run->fault);
    if (result < 0)
        return result;
    page_set(page->long_work_until_ns, 0);

    bool finished = run->finished_early || cursor_at_end(&run->recipe.order, &run->cursor);
    if (finished || stop_signal || (requests & ACCEL_REQUEST_STOP))
        return end_loop(run, finished, stop_signal);
    if (requests & REQUEST_PAUSE)
        return end_loop(run, false, LINK_PAUSED);
    return requests & ACCEL_REQUEST_SAVE ? run_save(run, KIND_REGULAR) : 0;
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
    if (run_settle(run, cross_boundary(run)) < 0 || run->state == RUN_ENDED)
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
