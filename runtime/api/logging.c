/* The calls that log a program's own values. */
#include <inttypes.h>

#include "runtime/api/run.h"

static int add(accel_run *run, const char *name, enum logged_kind kind, double value) {
    if (run->step.place == PLACE_IN_AUDIT)
        return ACCEL_OK;
    return run_record(run,
                      logbook_add(&run->logbook, name, kind, run->step.place, value, &run->fault));
}

static int print(const accel_run *run, const char *name, double value) {
    if (run->link.rank == 0)
        link_say(&run->link, "after step %" PRIu64 ": %.80s = %g", run->cursor.step,
                 name ? name : "", value);
    return ACCEL_OK;
}

static int add_after_loop(accel_run *run, const char *name, double value) {
    int result = run_record(run, logbook_set(&run->logbook, name, value, &run->fault));
    if (result < 0 || run->link.rank > 0)
        return result;
    buffer_truncate(&run->user_metrics, 0);
    logbook_format(&run->logbook, &run->user_metrics);
    journal_close_with(&run->journal, run->cursor.step, &run->user_metrics);
    tensorboard_add_late(&run->journal.tensorboard, run->cursor.step, name, value);
    return ACCEL_OK;
}

static int log_value(accel_run *run, const char *name, double value, const char *call) {
    int result = run_expect(run, RUN_STARTED, call);
    if (result < 0)
        return result;
    if (run->state & RUN_STEP_OPEN)
        return add(run, name, LOGGED_AS_IS, value);
    print(run, name, value);
    if (run->state == RUN_ENDED)
        return run->result == ACCEL_OK ? add_after_loop(run, name, value) : ACCEL_OK;
    /* An unbroken run has no value from the start of a resume, so the metrics must not. */
    return run->cursor.step == 0 ? add(run, name, LOGGED_AS_IS, value) : ACCEL_OK;
}

accel_result accel_log(accel_run *run, const char *name, double value) {
    int result = run_expect(run, RUN_STEP_OPEN | RUN_ENDED, __func__);
    if (result < 0)
        return result;
    if (run->state == RUN_ENDED)
        return print(run, name, value);
    return add(run, name, run->state == RUN_IN_BATCH ? LOGGED_SUM : LOGGED_AS_IS, value);
}

accel_result accel_log_mean(accel_run *run, const char *name, double value) {
    int result = run_expect(run, RUN_STARTED, __func__);
    if (result < 0)
        return result;
    if (run->step.place == PLACE_BEFORE_BATCHES || run->step.place == PLACE_AFTER_BATCHES)
        return log_value(run, name, value, __func__);
    return add(run, name, LOGGED_MEAN, value);
}

accel_result accel_log_value(accel_run *run, const char *name, double value) {
    return log_value(run, name, value, __func__);
}
