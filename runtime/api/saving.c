/* When the run is saved, and what its manifest says. */
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "config/base/clock.h"
#include "runtime/api/overrides.h"
#include "runtime/api/run.h"
#include "runtime/api/signals.h"
#include "runtime/recovery/rescuer.h"

static bool has_open_step(const accel_run *run) {
    return run->state & (RUN_UPDATING | RUN_IN_HOOKS) || run->hooks_due;
}

static bool is_multiple_of(const accel_run *run, uint64_t step, enum setting_id id) {
    uint64_t steps = settings_count(&run->settings, id);
    return steps > 0 && step % steps == 0;
}

static struct manifest make_manifest(accel_run *run, enum checkpoint_kind kind, bool writing) {
    struct manifest manifest = {.run_id = run->run_id,
                                .kind = kind,
                                .workers = (uint64_t)run->link.workers,
                                .attempt = run->generation,
                                .finished_early = run->finished_early,
                                .supersedes = run->finishing,
                                .cursor = has_open_step(run) ? run->step.next : run->cursor,
                                .samples = run->options.samples};
    manifest.is_kept = kind != KIND_RESCUE && kind != KIND_NAMED &&
                       is_multiple_of(run, manifest.cursor.step, CHECKPOINT_KEEP_EVERY);
    if (writing) {
        manifest.settings = json_deep_copy(run->recipe.resolved);
        manifest.environment = json_deep_copy(run->environment);
        manifest.chosen = overrides_record(&run->settings);
        manifest.hooks_due = has_open_step(run) ? run_describe_open_step(run) : NULL;
        journal_fill_manifest(&run->journal, &manifest);
        /* Without its open step the checkpoint would be wrong, so it is not written at all. */
        manifest.metrics_lines.failed |= has_open_step(run) && !manifest.hooks_due;
    }
    return manifest;
}

static bool step_is_due(const accel_run *run) {
    return is_multiple_of(run, run->cursor.step, CHECKPOINT_EVERY_STEPS) ||
           is_multiple_of(run, run->cursor.step, CHECKPOINT_KEEP_EVERY);
}

bool run_save_is_due(accel_run *run) {
    if (step_is_due(run))
        return true;
    /* Rank 0's clock decides, and never makes training wait for the save before. */
    double seconds = settings_real(&run->settings, CHECKPOINT_EVERY_TIME);
    return run->link.rank == 0 && seconds > 0 &&
           clock_now_ns() - run->last_save_ns >= ns_from_seconds(seconds) &&
           !saver_is_busy(&run->saver);
}

/* Not counting the coming step, since this is the last chance to prepare for a save at its end. */
static uint64_t steps_until_due(const accel_run *run, enum setting_id id) {
    uint64_t steps = settings_count(&run->settings, id);
    return steps > 0 ? steps - 1 - run->cursor.step % steps : UINT64_MAX;
}

void run_forecast_save(accel_run *run) {
    /* The time of the last change of phase will do, and spares a step a look at the clock. */
    int64_t now = run->link.phase_since_ns, wait = NEVER;
    int64_t step_ns = run->last_boundary_ns ? now - run->last_boundary_ns : 0;
    run->last_boundary_ns = now;
    if (step_ns <= 0)
        return;
    uint64_t steps = min_u64(steps_until_due(run, CHECKPOINT_EVERY_STEPS),
                             steps_until_due(run, CHECKPOINT_KEEP_EVERY));
    double seconds = settings_real(&run->settings, CHECKPOINT_EVERY_TIME);
    if (steps < UINT64_MAX)
        wait = ns_from_seconds(fmin((double)steps * seconds_from_ns(step_ns), 1e9));
    int64_t by_clock = run->last_save_ns + ns_from_seconds(seconds) - now - step_ns;
    saver_expect(&run->saver, now, seconds > 0 && by_clock < wait ? by_clock : wait);
}

bool run_take_save_signal(accel_run *run) {
    uint32_t count = atomic_load(&run->link.board->save_requests);
    bool from_launcher = count != run->save_requests_seen;
    run->save_requests_seen = count;
    return signals_take_save_request() || from_launcher;
}

int run_save(accel_run *run, enum checkpoint_kind kind) {
    link_enter(&run->link, PHASE_CHECKPOINT);
    if (kind != KIND_REGULAR)
        journal_stop(&run->journal);
    struct manifest manifest = make_manifest(run, kind, run->link.rank == 0);
    int result = saver_save(&run->saver, &manifest, &run->fault);
    /* One USR1 reaches the ranks at different moments; this save answers it for all. */
    run_take_save_signal(run);
    run->last_save_ns = run->last_boundary_ns = clock_now_ns();
    return result;
}

/* A rescue that takes the place of a save that was due is kept as that would have been. */
static enum checkpoint_kind kind_of_rescue(const accel_run *run) {
    if (has_open_step(run))
        return KIND_RESCUE;
    if (cursor_at_end(&run->recipe.order, &run->cursor))
        return KIND_FINAL;
    return step_is_due(run) ? KIND_REGULAR : KIND_RESCUE;
}

int run_leave_shards(accel_run *run, struct fault *fault) {
    link_enter(&run->link, PHASE_CHECKPOINT);
    struct manifest manifest = make_manifest(run, kind_of_rescue(run), true);
    int result = rescuer_leave_shards(&run->saver, &manifest, fault);
    link_enter(&run->link, PHASE_WAITING);
    return result;
}

int run_save_alone(accel_run *run, struct fault *fault) {
    link_enter(&run->link, PHASE_CHECKPOINT);
    struct manifest manifest = make_manifest(run, kind_of_rescue(run), true);
    if (manifest.kind == KIND_RESCUE)
        manifest.seconds_unsaved =
            divide_up((uint64_t)(clock_now_ns() - run->last_save_ns), NS_PER_S);
    return rescuer_save(&run->saver, &manifest, fault);
}

static int check_ranks_have_one_name(accel_run *run, const char *name) {
    buffer_append(
        collective_prepare(
            &run->group.collective,
            (struct call){CALL_SAVE_AS, {run->registry.count - run->registry.sharded_count}}),
        name, strlen(name) + 1);
    int result = collective_all_gather(&run->group.collective, &run->fault);
    for (int rank = 1; result == 0 && rank < run->link.workers; rank++) {
        const char *first = collective_part(&run->group.collective, 0, NULL);
        const char *other = collective_part(&run->group.collective, rank, NULL);
        if (strcmp(first, other) != 0)
            result = fail_as(ACCEL_ERROR_MISMATCH, &run->fault,
                             "rank 0 saves the checkpoint \"%s\", but rank %d saves \"%s\"", first,
                             rank, other);
    }
    return result;
}

bool accel_save_as(accel_run *run, const char *name) {
    if (run_expect(run, RUN_STARTED & ~RUN_IN_BATCH, __func__) < 0 ||
        run_expect_shared_update(run, __func__) < 0)
        return false;
    if (!name || !is_checkpoint_name(name)) {
        run_refuse(run,
                   "\"%.80s\" is no name for a checkpoint: use 1 to %d letters, digits, - and _, "
                   "but not latest, step-... or aside-...",
                   name ? name : "", LONGEST_CHECKPOINT_NAME);
        return false;
    }
    int result = check_ranks_have_one_name(run, name);
    enum phase interrupted = link_enter(&run->link, PHASE_CHECKPOINT);
    struct manifest manifest = make_manifest(run, KIND_NAMED, run->link.rank == 0);
    uint64_t step = manifest.cursor.step;
    if (result == 0)
        result = saver_save_named(&run->saver, &manifest, name, &run->fault);
    manifest_free(&manifest);
    link_enter(&run->link, interrupted);
    if (result == SAVER_NOT_WRITTEN)
        run_note_error(run);
    if (result == 0 && run->link.rank == 0)
        link_say(&run->link, "saved step %" PRIu64 " as " CHECKPOINTS_FOLDER "/%s", step, name);
    return run_settle(run, result) == 0;
}
