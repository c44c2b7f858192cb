/* When the run is saved, and what its manifest says. */
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "config/base/clock.h"
#include "config/base/words.h"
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
        manifest.is_audited = run_is_audited(run);
        manifest.last_audit = run->checks.shared.last_audit;
        const char *why = run->checks.shared.suspicion;
        if (*why)
            manifest.suspicion =
                json_string(utf8_valid(why, strlen(why)) ? why : "a check has failed");
        journal_fill_manifest(&run->journal, &manifest);
        /* Without its open step the checkpoint would be wrong, so it is not written at all. */
        manifest.metrics_lines.failed |= has_open_step(run) && !manifest.hooks_due;
    }
    return manifest;
}

struct manifest run_describe_state(accel_run *run, enum checkpoint_kind kind) {
    struct manifest manifest = make_manifest(run, kind, true);
    if (kind == KIND_RESCUE)
        manifest.seconds_unsaved =
            divide_up((uint64_t)(clock_now_ns() - run->last_save_ns), NS_PER_S);
    return manifest;
}

/* False from a loss until all ranks are back and have reopened it. */
static bool has_saver(const accel_run *run) {
    return run->recovery.saver_group == run->recovery.present.group && !run->recovery.is_alone;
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
    return run->link.rank == 0 && seconds > 0 && has_saver(run) &&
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
    if (step_ns <= 0 || !has_saver(run))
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
    struct manifest manifest = run_describe_state(run, kind_of_rescue(run));
    return rescuer_save(&run->saver, &manifest, NULL, fault);
}

/* Collective, and gives NOT_CONFIRMED if the members are no longer those of `group`. */
static int pass_barrier_in(accel_run *run, uint32_t group) {
    int result = run_barrier(run, (struct call){.kind = CALL_SAVE});
    return result == 0 && run->recovery.present.group != group ? NOT_CONFIRMED : result;
}

/* A shard that cannot be written shows when rank 0 looks for it. */
static int leave_shards_for(accel_run *run, enum checkpoint_kind kind, uint32_t group) {
    struct manifest manifest = make_manifest(run, kind, true);
    struct fault ignored;
    rescuer_leave_shards(&run->saver, &manifest, &ignored);
    return pass_barrier_in(run, group);
}

static int write_on_rank_0(accel_run *run, enum checkpoint_kind kind, const char *name) {
    struct fault fault = {""};
    if (run->link.rank == 0) {
        struct manifest manifest = run_describe_state(run, kind);
        if (rescuer_save(&run->saver, &manifest, name, &fault) == 0)
            fault.text[0] = '\0';
        else if (!name)
            link_say(&run->link, "%s; earlier checkpoints stay, and training goes on", fault.text);
    }
    buffer_append(collective_prepare(&run->group.collective, (struct call){.kind = CALL_SAVE}),
                  fault.text, strlen(fault.text) + 1);
    int result = run_gather(run);
    if (result < 0 || !members_include(&run->recovery.present, 0))
        return result < 0 ? result : NOT_CONFIRMED;
    const char *failure = run_gathered(run, 0, NULL);
    return *failure ? fail_as(ACCEL_ERROR_CHECKPOINT, &run->fault, "%s", failure) : 0;
}

int run_save_shorthanded(accel_run *run, enum checkpoint_kind kind, const char *name) {
    uint32_t group = run->recovery.present.group;
    if (kind == KIND_RESCUE && !run_state_is_unchanged(run, true, &run->fault))
        return run_give_up(run);
    int result = run_compare_replicas(run);
    if (result != 0)
        return result;
    enum phase interrupted = link_enter(&run->link, PHASE_CHECKPOINT);
    saver_stop(&run->saver);
    if (run->link.rank == 0)
        rescuer_forget_shards(&run->saver);
    result = pass_barrier_in(run, group);
    if (result == 0 && registry_is_sharded(&run->registry))
        result = leave_shards_for(run, kind, group);
    if (result == 0)
        result = write_on_rank_0(run, kind, name);
    link_enter(&run->link, interrupted);
    if (kind == KIND_REGULAR)
        run->last_save_ns = clock_now_ns();
    return result;
}

static int check_ranks_have_one_name(accel_run *run, const char *name) {
    buffer_append(
        collective_prepare(
            &run->group.collective,
            (struct call){CALL_SAVE_AS, {run->registry.count - run->registry.sharded_count}}),
        name, strlen(name) + 1);
    int result = run_gather(run);
    for (int rank = 1; result == 0 && rank < run->recovery.present.count; rank++) {
        const char *first = run_gathered(run, 0, NULL), *other = run_gathered(run, rank, NULL);
        if (strcmp(first, other) != 0)
            result = fail_as(ACCEL_ERROR_MISMATCH, &run->fault,
                             "rank 0 saves the checkpoint \"%s\", but rank %d saves \"%s\"", first,
                             rank, other);
    }
    return result;
}

/* Returns ACCEL_ERROR_CHECKPOINT only for what the run cannot outlive. `*is_written` otherwise
 * tells, with the reason in the run's fault. */
static int save_named(accel_run *run, const char *name, bool *is_written) {
    int result = has_saver(run) ? run_compare_replicas(run) : NOT_CONFIRMED;
    if (result == 0) {
        enum phase interrupted = link_enter(&run->link, PHASE_CHECKPOINT);
        struct manifest manifest = make_manifest(run, KIND_NAMED, run->link.rank == 0);
        result = run_group_is_intact(run)
                     ? saver_save_named(&run->saver, &manifest, name, &run->fault)
                     : fail_aborted(&run->fault);
        manifest_free(&manifest);
        link_enter(&run->link, interrupted);
        *is_written = result == 0;
        result = run_confirm(run, result == SAVER_NOT_WRITTEN ? 0 : result);
    }
    while (result == NOT_CONFIRMED) {
        if (!members_include(&run->recovery.present, 0) ||
            (registry_is_sharded(&run->registry) && !run->saver.snapshots.shares_storage))
            return run_give_up_because(run, "a lost rank was to write the checkpoint \"%s\"", name);
        result = run_save_shorthanded(run, KIND_NAMED, name);
        *is_written = result == 0;
        result = result == ACCEL_ERROR_CHECKPOINT ? 0 : result;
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
    if (run->recovery.is_alone) /* The others have passed this point, and written it. */
        return true;
    bool is_written = false;
    int result = check_ranks_have_one_name(run, name);
    if (result == 0)
        result = save_named(run, name, &is_written);
    if (result == 0 && !is_written)
        run_note_error(run);
    if (result == 0 && is_written && run->link.rank == 0)
        link_say(&run->link, "saved step %" PRIu64 " as " CHECKPOINTS_FOLDER "/%s",
                 (has_open_step(run) ? run->step.next : run->cursor).step, name);
    return run_settle(run, result) == 0 && is_written;
}
