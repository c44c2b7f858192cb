/* A worker's part in accel-launch --verify; see runtime/protocol/trial.h. */
#include "runtime/protocol/trial.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "config/base/number.h"
#include "config/base/words.h"
#include "runtime/api/run.h"
#include "runtime/recovery/environment.h"
#include "runtime/recovery/replicas.h"

void run_read_trial(accel_run *run) {
    const char *text = getenv(TRIAL_VARIABLE), *colon = text ? strchr(text, ':') : NULL;
    int64_t steps = 0;
    if (run->link.fd >= 0 && colon && number_parse_count(colon + 1, &steps))
        run->checks.trial =
            (struct trial){(uint64_t)steps, .ends_in_kill = starts_with(text, TRIAL_KILL)};
}

bool run_is_trial(const accel_run *run) {
    return run->checks.trial.steps > 0;
}

/* Takes `line` over. */
static int trace(accel_run *run, json_t *line) {
    struct trace_name name = trace_name_of(run->link.rank);
    int fd =
        openat(run->link.folder.fd, name.text, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    char *text = json_dumps(line, JSON_COMPACT);
    int result = fd >= 0 && text && dprintf(fd, "%s\n", text) > 0
                     ? 0
                     : fail_as(ACCEL_ERROR_SYSTEM, &run->fault, "cannot write %s: %s", name.text,
                               strerror(errno));
    free(text);
    close_fd(&fd);
    json_decref(line);
    return result;
}

static json_t *describe_run(const accel_run *run) {
    const char *tied = run->recipe.exact ? NULL : "training.reduction is fast";
    for (size_t i = 0; i < run->registry.count; i++)
        if (run->registry.tensors[i]->per_worker)
            tied = "some state is per worker";
    return json_pack(
        "{si sO* sO* ss*}", "service", (int)run_service(run), "reference_workers",
        json_object_get(run->recipe.resolved, setting_table[TRAINING_REFERENCE_WORKERS].name),
        "data", json_object_get(run->environment, DATA_FINGERPRINT), "tied", tied);
}

static int trace_tensors(accel_run *run, uint64_t step) {
    struct digester *digester = &run->checks.digester;
    int result = replicas_digest_each(digester, run->gpu, &run->registry, &run->fault);
    if (result < 0)
        return result;
    json_t *tensors = json_object();
    for (size_t i = 0; i < run->registry.count; i++)
        if (tensor_has_replicas(run->registry.tensors[i]) ||
            (run->registry.tensors[i]->follows_rank_0 && run->link.rank == 0))
            json_object_set_new(tensors, run->registry.tensors[i]->name,
                                json_sprintf("%016" PRIx64, digester->sums[i]));
    return trace(run, json_pack("{sI so}", "step", (json_int_t)step, "tensors", tensors));
}

/* A script with a loop of its own makes a step's update only after it has begun the next. */
static uint64_t steps_behind(const accel_run *run) {
    return run_service(run) == SERVICE_SUMS;
}

int run_trace_trial(accel_run *run, bool after_step) {
    struct trial *trial = &run->checks.trial;
    if (!run_is_trial(run) || (trial->has_begun && !after_step))
        return 0;
    int result = trial->has_begun ? 0 : trace(run, describe_run(run));
    trial->has_begun = true;
    if (result == 0 && after_step)
        result = trace(run, json_pack("{sI ss}", "step", (json_int_t)run->cursor.step, "loss",
                                      number_format(run->step.facts.loss).text));
    return result < 0 ? result
                      : trace_tensors(run, run->cursor.step - (after_step ? steps_behind(run) : 0));
}

static _Noreturn void leave(accel_run *run) {
    page_set(run->link.page->stage, STAGE_ENDED);
    _exit(0);
}

int run_end_trial(accel_run *run) {
    const struct trial *trial = &run->checks.trial;
    if (!run_is_trial(run))
        return 0;
    bool is_due = page_get(run->link.page->steps_here) >= trial->steps + steps_behind(run);
    if (is_due && trial->ends_in_kill) {
        int result = saver_prepare(&run->saver, &run->fault);
        if (result == 0 && (result = run_save(run, KIND_STOP)) == 0)
            raise(SIGKILL);
        return result;
    }
    /* A script with a loop of its own counts its epochs itself. */
    bool is_over =
        run_service(run) == SERVICE_FULL && cursor_at_end(&run->recipe.order, &run->cursor);
    if (is_due || is_over || run->finished_early || run->requests & ACCEL_REQUEST_STOP)
        leave(run);
    return 0;
}

_Noreturn void run_decline_trial(accel_run *run) {
    trace(run, json_pack("{si}", "service", SERVICE_WATCH));
    leave(run);
}
