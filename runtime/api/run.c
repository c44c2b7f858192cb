/* A run's life: opening and closing. */
#include "runtime/api/run.h"

#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sysexits.h>

#include "runtime/api/managed.h"
#include "runtime/api/signals.h"
#include "runtime/api/wording.h"
#include "runtime/store/reader.h"
#include "runtime/store/term.h"

/* For the fork handler. Signals are process-wide, so there is one run at a time. */
static _Atomic(accel_run *) open_run;

/* A data loader's process must not keep the link or the lock alive, or ignore TERM. */
static void leave_run_after_fork(void) {
    accel_run *run = atomic_exchange(&open_run, NULL);
    if (!run)
        return;
    signals_release_stop();
    close_fd(&run->link.fd);
    run_folder_close(&run->link.folder);
    run->result = fail_as(ACCEL_ERROR_USAGE, &run->fault, "a forked process cannot use the run");
}

static void watch_forks(void) {
    pthread_atfork(NULL, NULL, leave_run_after_fork);
}

int read_sized(void *out, size_t size, const void *in, const char *type, struct fault *fault) {
    size_t given = in ? *(const size_t *)in : 0;
    if (given < size || given > 4096)
        return fail_as(ACCEL_ERROR_USAGE, fault, "`size` must be sizeof(%s), but is %zu", type,
                       given);
    for (size_t i = size; i < given; i++)
        if (((const char *)in)[i] != 0)
            return fail_as(ACCEL_ERROR_USAGE, fault,
                           "the program uses a field of %s that accel " ACCEL_RELEASE
                           " does not have; use a newer accel",
                           type);
    memcpy(out, in, size);
    return 0;
}

enum service run_service(const accel_run *run) {
    if (run->options.flags & ACCEL_WATCH_ONLY)
        return SERVICE_WATCH;
    return run->options.flags & ACCEL_SUMS_ONLY ? SERVICE_SUMS : SERVICE_FULL;
}

static int read_options(accel_run *run, const accel_options *options) {
    struct fault *fault = &run->fault;
    int result = read_sized(&run->options, sizeof run->options, options, "accel_options", fault);
    if (result < 0)
        return result;
    uint64_t samples = run->options.samples;
    if (samples == 0 || (samples > UINT64_C(1) << 62 && samples != ACCEL_STREAM))
        return fail_as(ACCEL_ERROR_USAGE, fault,
                       "`samples` is %" PRIu64 ", but must be from 1 to 2^62, or ACCEL_STREAM",
                       samples);
    if (run->options.flags &
        ~(ACCEL_OVERWRITES_GRADIENTS | ACCEL_ALLOWS_ROUNDS | ACCEL_ALLOWS_SHARDING |
          ACCEL_ALLOWS_RECOVERY | ACCEL_REPEATS_ITSELF | ACCEL_HANDS_OVER | ACCEL_SUMS_ONLY |
          ACCEL_WATCH_ONLY | ACCEL_SAVES_IN_FOREGROUND | ACCEL_DROPS_EXCESS_VALUES))
        return fail_as(ACCEL_ERROR_USAGE, fault, "accel_options has flags that this runtime lacks");
    return 0;
}

static bool spans_machines(const accel_run *run) {
    return run->link.local_workers < run->link.workers;
}

static int default_to_own_schedule(accel_run *run) {
    if (run->options.schedule &&
        settings_set(&run->settings, SCHEDULER_KIND, "custom", LAYER_PROGRAM,
                     "the program's schedule", &run->fault) < 0)
        return ACCEL_ERROR_MEMORY;
    return 0;
}

static void declare_service(accel_run *run) {
    page_set(run->link.page->service, run_service(run));
    if (run_service(run) != SERVICE_FULL)
        link_report(&run->link, LINK_STATELESS, 0, 0, NULL);
}

static int join_job(accel_run *run) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    accel_run *none = NULL;
    if (!atomic_compare_exchange_strong(&open_run, &none, run))
        return fail_as(ACCEL_ERROR_USAGE, &run->fault, "this process already has an open run");
    pthread_once(&once, watch_forks);
    bool keeps_state = run_service(run) == SERVICE_FULL;
    if (keeps_state)
        signals_catch_save(SIGUSR1);
    signals_set_agreed(0);
    if (settings_init(&run->settings, &run->fault) < 0 || default_to_own_schedule(run) < 0)
        return ACCEL_ERROR_MEMORY;
    int result = link_open(&run->link, &run->settings, &run->fault);
    if (result == 0)
        result = term_read(&run->link, &run->fault);
    if (result < 0)
        return result;
    run->recovery.present = run->link.members;
    run_read_trial(run);
    declare_service(run);
    if (run_service(run) == SERVICE_WATCH)
        return 0;
    if (run->link.warning_signal && keeps_state)
        signals_catch_save(run->link.warning_signal);
    result = group_init(&run->group, &run->link,
                        settings_real(&run->settings, TRAINING_EXCHANGE_TIMEOUT), &run->fault);
    if (result == 0 && !gathered_init(&run->recovery.last, run->link.workers))
        result = fail_memory(&run->fault);
    if (result < 0)
        return result;
    return run->link.briefing ? run_read_briefing(run) : group_open(&run->group, &run->fault);
}

accel_result accel_open(const accel_options *options, accel_run **opened) {
    if (!opened)
        return fail_as(ACCEL_ERROR_USAGE, last_error(), "accel_open needs a place for the run");
    accel_run *run = *opened = calloc(1, sizeof *run);
    if (!run)
        return fail_memory(last_error());
    run->state = RUN_OPENED;
    run->link = (struct link){
        .fd = -1, .arena_fd = -1, .workers = 1, .local_workers = 1, .folder = NO_RUN_FOLDER};
    journal_init(&run->journal, &run->link);
    int result = read_options(run, options);
    return run_settle(run, result < 0 ? result : join_job(run));
}

accel_result accel_reopen(accel_run *run, const accel_options *options) {
    int result = run_expect(run, RUN_OPENED, __func__);
    if (result < 0)
        return result;
    enum service before = run_service(run);
    result = read_options(run, options);
    if (result == 0 && before != SERVICE_FULL && run_service(run) < before)
        return run_refuse(
            run, "this process has begun a run that keeps no state, and a launch has only one");
    if (result == 0 && run_service(run) != before)
        declare_service(run);
    if (result == 0 && settings_forget(&run->settings, LAYER_PROGRAM, &run->fault) < 0)
        result = ACCEL_ERROR_MEMORY;
    return run_record(run, result < 0 ? result : default_to_own_schedule(run));
}

/* A rank that left MPI alone could cut off what it had sent to the others. */
static bool close_together(accel_run *run) {
    if (!spans_machines(run) || run->result < 0 || run->state != RUN_ENDED ||
        run->recovery.is_alone)
        return false;
    int result =
        collective_barrier(&run->group.collective, (struct call){.kind = CALL_CLOSE}, &run->fault);
    return result != ACCEL_ERROR_PEER && run_settle(run, result) == 0;
}

static void free_run(accel_run *run, bool together) {
    run_forget_start(run);
    saver_free(&run->saver);
    journal_free(&run->journal);
    logbook_free(&run->logbook);
    evaluation_free(&run->evaluation);
    gathered_free(&run->recovery.last);
    gradients_stop(run->group.gradients);
    if (group_disconnect(&run->group, together)) {
        gradients_free(run->group.gradients);
        group_close(&run->group);
    }
    /* Only now may the launcher take this worker to have stopped writing. */
    link_close(&run->link);
    registry_free(&run->registry);
    digester_free(&run->checks.digester);
    replay_free(&run->checks.replay);
    if (run->gpu)
        run->gpu->ops->close(run->gpu);
    recipe_free(&run->recipe);
    settings_free(&run->settings);
    json_decref(run->environment);
    json_decref(run->ignored_parts);
    step_free(&run->step);
    buffer_free(&run->gathered_bytes);
    buffer_free(&run->gathered_sizes);
    buffer_free(&run->user_metrics);
    free(run->group_factors);
    free(run->model_config);
    free(run);
}

accel_result accel_close(accel_run *run) {
    if (!run)
        return ACCEL_ERROR_USAGE;
    /* It has only looked at the run, or it has no state that could be lost. */
    if (run->result >= 0 && (run->state == RUN_BETWEEN_STEPS ||
                             (run->state != RUN_OPENED && run_service(run) == SERVICE_SUMS))) {
        run->state = RUN_ENDED;
        page_set(run->link.page->stage, STAGE_ENDED);
    }
    /* Not reported as the cause: a program that gives up has its own reason, and may be retried. */
    if (run->result >= 0 && !(run->state & (RUN_OPENED | RUN_ENDED)))
        run->result = fail_as(ACCEL_ERROR_USAGE, &run->fault,
                              "accel_close was called where %s was expected; to end early, call "
                              "accel_request and then accel_next_step",
                              run_expected_call(run));
    bool together = close_together(run);
    int result = run->result;
    reword(&run->fault);
    if (result < 0)
        run_note_error(run);
    accel_run *expected = run;
    bool current = atomic_compare_exchange_strong(&open_run, &expected, NULL);
    if (current)
        signals_release_stop();
    /* After a fork the threads and locks are the parent's. */
    if (current || !run->link.page)
        free_run(run, together);
    return result;
}

accel_result accel_status(const accel_run *run) {
    return run ? run->result : ACCEL_ERROR_USAGE;
}

int accel_exit_status(accel_result result) {
    if (result == ACCEL_STOPPED && signals_agreed() == LINK_PAUSED)
        return EX_TEMPFAIL;
    if (result == ACCEL_STOPPED)
        return signals_agreed() ? 128 + signals_agreed() : 0;
    if (result == ACCEL_ERROR_SETTINGS)
        return 2;
    return result == ACCEL_OK ? 0 : 1;
}

int accel_gpu(void) {
    return gpu_choose(last_error());
}

accel_result accel_verify(const char *path) {
    struct checkpoint checkpoint;
    if (checkpoint_open_verified(&checkpoint, path ? path : "", NULL, last_error()) < 0)
        return fail_as(ACCEL_ERROR_CHECKPOINT, last_error(), "%s: %s", path ? path : "",
                       last_error()->text);
    checkpoint_close(&checkpoint);
    return ACCEL_OK;
}

const char *accel_version(void) {
    return ACCEL_RELEASE;
}

int accel_rank(const accel_run *run) {
    return run ? run->link.rank : 0;
}

int accel_workers(const accel_run *run) {
    return run ? run->link.workers : 1;
}

const char *accel_run_dir(const accel_run *run) {
    return run ? run->link.folder.path.text : "";
}

uint64_t accel_steps_done(const accel_run *run) {
    return run ? run->cursor.step : 0;
}
