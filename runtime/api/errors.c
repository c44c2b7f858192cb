/* Recording errors, and refusing calls that come out of order. Nothing here waits or saves. */
#include "runtime/api/run.h"
#include "runtime/api/wording.h"

static _Thread_local struct fault latest;

struct fault *last_error(void) {
    return &latest;
}

const char *accel_error(void) {
    return latest.text;
}

void run_note_error(const accel_run *run) {
    latest = run->fault;
}

int run_record(accel_run *run, int result) {
    if (result >= 0)
        return result;
    reword(&run->fault);
    latest = run->fault;
    run->result = result;
    if (result != ACCEL_ERROR_PEER || !run->link.page)
        link_report(&run->link, LINK_FAILED, result, 0, run->fault.text);
    return result;
}

const char *run_expected_call(const accel_run *run) {
    switch (run->state) {
    case RUN_OPENED:
        return "accel_start";
    case RUN_IN_STEP:
        return step_has_batches_left(&run->step) ? "accel_next_batch" : "accel_sync";
    case RUN_IN_BATCH:
        return "accel_add";
    case RUN_IN_HOOKS:
        return "accel_hooks_end";
    case RUN_ENDED:
        return "accel_close";
    default:
        return "accel_next_step";
    }
}

int run_expect(accel_run *run, unsigned states, const char *call) {
    if (!run)
        return ACCEL_ERROR_USAGE;
    if (run->result < 0) {
        latest = run->fault;
        return run->result;
    }
    if (run->state & states)
        return 0;
    if (states == RUN_OPENED)
        return run_refuse(run, "%s cannot be called once accel_start has been", call);
    return run_refuse(run, "%s was called where %s was expected", call, run_expected_call(run));
}
