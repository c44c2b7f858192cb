/* accel_start. It first completes or clears away what a failure has left in the run folder. Beyond
 * that no checkpoint and no line of the metrics changes until every check has passed, so a refused
 * resume loses nothing. An error on one rank is shared where that is cheap, so that all return the
 * same one; otherwise the launcher ends the others' waits. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "config/base/clock.h"
#include "runtime/api/managed.h"
#include "runtime/api/overrides.h"
#include "runtime/api/run.h"
#include "runtime/api/signals.h"
#include "runtime/recovery/environment.h"
#include "runtime/recovery/matching.h"
#include "runtime/recovery/restore.h"
#include "runtime/store/aside.h"
#include "runtime/store/cleanup.h"
#include "runtime/store/fence.h"
#include "runtime/store/receipts.h"
#include "runtime/store/resume_point.h"
#include "runtime/store/term.h"

struct start {
    struct resume_point point;    /* rank 0's */
    struct checkpoint checkpoint; /* everyone's copy */
    const struct manifest *saved; /* that copy's, or NULL for a fresh start */
    struct buffer changes, kept;
    bool has_looked; /* for a checkpoint */
};

static int agree(accel_run *run, int result) {
    return collective_agree(&run->group.collective, CALL_START, result, &run->fault);
}

/* `result` is that of rank 0's choosing. */
static int share_choice(accel_run *run, struct start *start, int result) {
    checkpoint_close(&start->checkpoint);
    result = agree(run, result);
    if (result == 0)
        result = restore_share(start->point.found ? &start->point.checkpoint : NULL,
                               run->saver.store.checkpoints.text, &start->checkpoint,
                               &run->group.collective, &run->fault);
    start->saved =
        result == 0 && start->checkpoint.manifest.files ? &start->checkpoint.manifest : NULL;
    return result;
}

static const struct checkpoint *chosen(const struct start *start) {
    return start->saved ? &start->checkpoint : NULL;
}

/* A job on several machines that was killed has left its last term open, perhaps with a whole save
 * in it. A finished run must open even where nothing can be written, so a failure is only said. */
static void end_open_terms(const accel_run *run) {
    struct path folder;
    struct fault fault;
    if (run->link.term == 0 && run_folder_locate(&run->link.folder, &folder, &fault) == 0 &&
        fence_end_all_terms(folder.text, &fault) < 0)
        link_say(&run->link, "%s", fault.text);
}

static int find_checkpoint(accel_run *run, struct start *start) {
    if (start->has_looked || run_service(run) != SERVICE_FULL)
        return 0;
    start->has_looked = true;
    struct store *store = &run->saver.store;
    store->link = &run->link;
    int result = store_locate(store, 0, &run->fault) < 0 ? ACCEL_ERROR_SYSTEM : 0;
    if (result == 0 && run->link.rank == 0) {
        end_open_terms(run);
        receipts_salvage(store);
        store_recover(store);
        store_forget_shards(store);
        aside_adopt(store);
        result = resume_point_make(&start->point, store, &run->settings, &run->fault);
    }
    return share_choice(run, start, result);
}

static int read_saved_names(accel_run *run, struct start *start) {
    return start->saved
               ? matching_ignore_in_names(&start->checkpoint, run->ignored_parts, &run->fault)
               : 0;
}

void run_adopt(accel_run *run, const char *name, const struct layout *layout) {
    accel_tensor_spec saved =
        ACCEL_TENSOR(.name = name, .dimensions = layout->dimensions, .type = layout->type,
                     .flags = layout->dimensions == 0 ? ACCEL_SCALAR : 0);
    memcpy(saved.shape, layout->shape, sizeof saved.shape);
    if (run->options.adopt && run->result >= 0)
        run->options.adopt(run->options.adopt_context, &saved);
}

static int adopt_saved_state(accel_run *run, struct start *start) {
    json_t *catalog = start->saved ? start->checkpoint.catalogs[PART_STATE] : NULL, *entry = NULL;
    const char *name = NULL;
    json_object_foreach (catalog, name, entry) {
        struct stored_tensor stored;
        if (!registry_find(&run->registry, name) && catalog_find(catalog, name, &stored))
            run_adopt(run, name, &stored.layout);
    }
    return run->result;
}

int run_resolve_recipe(accel_run *run, const struct manifest *saved) {
    int result = recipe_resolve(&run->recipe, &run->settings, &run->options, run->link.workers,
                                saved, &run->fault);
    return result < 0 ? result : recipe_add_groups(&run->recipe, run->group_factors, &run->fault);
}

static int resolve_recipe(accel_run *run, struct start *start) {
    int result = 0;
    if (start->saved &&
        overrides_restore(&run->settings, start->saved->chosen, &start->kept, &run->fault) < 0)
        result = ACCEL_ERROR_SETTINGS;
    if (result == 0)
        result = run_resolve_recipe(run, start->saved);
    if (result == 0 && start->saved) {
        result = recipe_compare(&run->recipe, &run->settings, start->saved, &start->changes,
                                &run->fault);
        if (result < 0)
            fault_set(&run->fault, "cannot resume in %s: %s", run->link.folder.path.text,
                      run->fault.text);
    }
    return agree(run, result);
}

static int check_tensors(accel_run *run, struct start *start) {
    return restore_check(chosen(start), &run->registry, &run->group.collective, &run->fault);
}

/* Such a run is only looked at, so it may lie where nothing can be written. */
static bool is_finished(const accel_run *run, const struct start *start) {
    const struct manifest *saved = start->saved;
    return saved && !saved->hooks_due &&
           (cursor_at_end(&run->recipe.order, &saved->cursor) ||
            (saved->finished_early && recipe_has_same_length(&run->recipe, saved)));
}

static int choose_owners(accel_run *run, struct start *start) {
    (void)start;
    return agree(run, run_choose_owners(run));
}

static int begin_checks(accel_run *run, struct start *start) {
    int result = run_begin_checks(run, start->saved, start->point.doubt);
    return result < 0 ? result : run_compare_data(run);
}

static int check_audits(accel_run *run, struct start *start) {
    (void)start;
    return agree(run, run_check_audits(run));
}

static int check_ranks_agree(accel_run *run, struct start *start) {
    (void)start;
    return run_check_agreement(run);
}

int run_allocate(accel_run *run) {
    json_t *declared = run->environment;
    run->environment = environment_record();
    json_object_update(run->environment, declared);
    json_decref(declared);
    if (run->gpu)
        json_object_set_new(run->environment, "the GPU", json_string(run->gpu->model));
    if (!step_init(&run->step, &run->recipe.order, &run->group.whole) || !run->environment)
        return fail_memory(&run->fault);
    run->group.timeout_s = settings_real(&run->settings, TRAINING_EXCHANGE_TIMEOUT);
    run->saver.snapshots =
        (struct snapshots){.group = &run->group,
                           .registry = &run->registry,
                           .config = run->model_config,
                           .never_stages = run->options.flags & ACCEL_SAVES_IN_FOREGROUND,
                           .replicas_differ = &run->checks.shared.replicas_differ};
    run->logbook.drops_excess = run->options.flags & ACCEL_DROPS_EXCESS_VALUES;
    run->saver.store.keep = settings_count(&run->settings, CHECKPOINT_KEEP);
    run->saver.store.keep_every = settings_count(&run->settings, CHECKPOINT_KEEP_EVERY);
    return 0;
}

static int allocate(accel_run *run, struct start *start) {
    int result = run_allocate(run);
    if (result == 0)
        result = run_begin_dealing(run);
    if (result < 0 || run_service(run) != SERVICE_FULL)
        return result;
    result = run_decide_recovery(run);
    return result < 0 ? result : saver_open(&run->saver, is_finished(run, start), &run->fault);
}

/* Within a machine the workers are alike, so each machine's first speaks for it. */
static int compare_machines(accel_run *run, struct start *start) {
    (void)start;
    const struct link *link = &run->link;
    if (link->local_workers == link->workers)
        return 0;
    struct buffer first = {0}, differences = {0};
    char *own = json_dumps(run->environment, JSON_COMPACT);
    buffer_puts(&first, own ? own : "");
    free(own);
    int result = collective_broadcast(&run->group.collective, &first, 0, &run->fault);
    json_t *theirs = json_loadb(buffer_text(&first), first.size, 0, NULL);
    json_object_del(theirs, DATA_FINGERPRINT); /* That is compared rank by rank. */
    if (result == 0 && link->rank == link->first_local && link->attempt == 0)
        environment_compare(theirs, run->environment, &differences);
    if (differences.size > 0)
        link_say(link,
                 "rank %d's machine differs from rank 0's, so the result may depend on which "
                 "of them computes what: %s",
                 link->rank, differences.data);
    json_decref(theirs);
    buffer_free(&first);
    buffer_free(&differences);
    return result;
}

static int fall_back(accel_run *run, struct start *start) {
    int result = run->link.rank == 0
                     ? resume_point_fall_back(&start->point, &run->saver.store, &run->fault)
                     : 0;
    result = share_choice(run, start, result);
    if (result == 0)
        result = read_saved_names(run, start);
    return result < 0 ? result : check_tensors(run, start);
}

static int load_tensors(accel_run *run, struct start *start) {
    int result = 0;
    do
        result = restore_tensors(chosen(start), &run->registry, &run->group,
                                 run->saver.snapshots.shares_storage, &run->fault);
    while (result == RESTORE_DAMAGED && (result = fall_back(run, start)) == 0);
    if (result < 0 || run_service(run) != SERVICE_FULL)
        return result;
    return saver_start(&run->saver, start->saved, is_finished(run, start), &run->fault);
}

static int take_place(accel_run *run, struct start *start) {
    const struct manifest *saved = start->saved;
    if (saved) {
        run->cursor = recipe_place(&run->recipe, saved);
        run->run_id = saved->run_id;
        run->generation = saved->attempt + 1;
        run->finished_early = saved->finished_early && recipe_has_same_length(&run->recipe, saved);
        return agree(run, saved->hooks_due ? run_reopen_step(run, saved->hooks_due) : 0);
    }
    run->cursor = (struct cursor){.loss_scale = run->recipe.first_loss_scale};
    if (getrandom(&run->run_id, sizeof run->run_id, 0) < 0)
        run->run_id = (uint64_t)clock_now_ns();
    return run->group.channel->ops->broadcast(run->group.channel, &run->run_id, sizeof run->run_id,
                                              0, &run->fault);
}

static void announce_recipe(const accel_run *run) {
    const struct link *link = &run->link;
    static const char *const sections[] = {"training", "scheduler"};
    /* A program with a scheduler of its own pins the runtime's to one that does nothing. */
    bool has_schedule = run->settings.of[SCHEDULER_KIND].layer != LAYER_PINNED ||
                        run->recipe.schedule.kind != SCHEDULE_CONSTANT;
    for (size_t i = 0; i < COUNT_OF(sections) - !has_schedule; i++) {
        struct buffer line = {0};
        recipe_describe(&run->recipe, sections[i], &line);
        link_say(link, "[%s]%s", sections[i], buffer_text(&line));
        buffer_free(&line);
    }
    run_announce_dealing(run);
    run_announce_sharding(run);
    const struct schedule *schedule = &run->recipe.schedule;
    if (schedule->total > 0 && schedule->warmup > schedule->total)
        link_say(link, "%s is longer than the schedule's %" PRIu64 ", so the rate never peaks",
                 settings_cite(&run->settings, SCHEDULER_WARMUP).text, schedule->total);
}

static void announce_resume(const accel_run *run, const struct start *start) {
    const struct link *link = &run->link;
    if (run->hooks_due)
        link_say(link, "resuming from step %" PRIu64 ", whose hooks were cut short and run again",
                 run->cursor.step);
    else if (run->finished_early || cursor_at_end(&run->recipe.order, &run->cursor))
        link_say(link,
                 "this run has already finished, at step %" PRIu64
                 "; it trains no further unless it is made longer",
                 run->cursor.step);
    else
        link_say(link, "resuming from step %" PRIu64, run->cursor.step);
    if (start->kept.size > 0 && link->attempt == 0)
        link_say(link, "kept from an earlier start: %s", start->kept.data);
    if (start->changes.size > 0)
        link_say(link, "changed since the checkpoint: %s", start->changes.data);

    struct buffer differences = {0};
    environment_compare(start->saved->environment, run->environment, &differences);
    if (!run->recipe.exact && start->saved->workers != (uint64_t)link->workers)
        buffer_printf(&differences, "%sthe reduction is fast, on %d workers instead of %" PRIu64,
                      differences.size > 0 ? "; " : "", link->workers, start->saved->workers);
    if (differences.size > 0)
        link_warn(link, WARNING_OF_ANY_KIND, "the result may differ from an unbroken run's: %s",
                  differences.data);
    buffer_free(&differences);
    if (*run->checks.shared.suspicion && (link->attempt == 0 || !start->saved->suspicion))
        link_warn(link, WARNING_OF_ANY_KIND,
                  "this checkpoint is suspect, and so will all later ones be: %s; accel-ctl "
                  "checkpoints shows whether there is a sound one to rewind to",
                  run->checks.shared.suspicion);
}

/* Whether the steps in the metrics that follow the checkpoint must come out as they did. They may
 * be wrong if the run has gone back for a failed check. */
static bool expects_same_steps(const accel_run *run, const struct start *start) {
    const struct findings *findings = &run->checks.shared;
    const struct manifest *saved = start->saved;
    if (run_service(run) != SERVICE_FULL || findings->earlier.times > 0 || *findings->suspicion ||
        start->point.doubt != NO_DOUBT)
        return false;
    if (!saved)
        return run->link.attempt > 0 && run->recipe.exact;
    return start->changes.size == 0 &&
           (run->recipe.exact || saved->workers == (uint64_t)run->link.workers);
}

/* Before the metrics are cut back to the checkpoint. */
static void expect_replay(accel_run *run, const struct start *start) {
    int folder = run->link.folder.fd;
    if (change_follows(folder, run->cursor.step))
        change_forget(folder);
    else if (expects_same_steps(run, start))
        replay_remember(&run->checks.replay, &run->link, start->saved);
    if (start->saved && start->changes.size > 0)
        change_write(folder, run->cursor.step);
}

static int take_over_folder(accel_run *run, struct start *start) {
    int result = 0;
    if (run->link.rank == 0) {
        if (run->link.attempt == 0 && run_service(run) == SERVICE_FULL)
            announce_recipe(run);
        expect_replay(run, start);
        result = resume_point_apply(&start->point, &run->saver.store, &run->fault);
        if (result == 0)
            result = journal_start(&run->journal, start->saved,
                                   settings_word(&run->settings, METRICS_TENSORBOARD) == WORD_ON,
                                   &run->fault);
        if (result == 0 && start->saved)
            announce_resume(run, start);
        if (result == 0)
            link_report(&run->link, LINK_STARTED, start->saved != NULL, run->cursor.step, NULL);
    }
    /* Before the last collective, so that no rank trains while another can still die of a stop. */
    if (run_service(run) == SERVICE_FULL)
        signals_catch_stop(run->link.fd < 0);
    return agree(run, result);
}

static int open_start(accel_run *run) {
    if (!run->start && (run->start = calloc(1, sizeof *run->start)))
        run->start->point.doubt = NO_DOUBT;
    return agree(run, run->start ? 0 : fail_memory(&run->fault));
}

void run_forget_start(accel_run *run) {
    struct start *start = run->start;
    if (!start)
        return;
    resume_point_free(&start->point);
    checkpoint_close(&start->checkpoint);
    buffer_free(&start->changes);
    buffer_free(&start->kept);
    free(start);
    run->start = NULL;
}

static int take_on_settings(accel_run *run, struct start *start) {
    const json_t *workers =
        json_object_get(start->saved->settings, setting_table[TRAINING_REFERENCE_WORKERS].name);
    return overrides_recall(&run->settings, start->saved->chosen, json_string_value(workers),
                            &start->kept, &run->fault) < 0
               ? ACCEL_ERROR_SETTINGS
               : 0;
}

bool accel_recall(accel_run *run) {
    if (run_expect(run, RUN_OPENED, __func__) < 0)
        return false;
    if (run->link.briefing)
        return run_settle(run, run_recall_briefing(run)) == 0;
    int result = open_start(run);
    if (result == 0)
        result = find_checkpoint(run, run->start);
    if (result == 0 && run->start->saved)
        result = take_on_settings(run, run->start);
    return run_settle(run, result) == 0 && run->start->saved;
}

static int start_together(accel_run *run) {
    static int (*const stages[])(accel_run *, struct start *) = {
        choose_owners,  find_checkpoint, read_saved_names, adopt_saved_state, check_ranks_agree,
        resolve_recipe, check_tensors,   check_audits,     allocate,          compare_machines,
        load_tensors,   take_place,      begin_checks,     take_over_folder};
    int result = open_start(run);
    for (size_t i = 0; result == 0 && i < COUNT_OF(stages); i++)
        result = stages[i](run, run->start);
    /* A rescue does not put the next regular save off, or frequent crashes would leave none. */
    uint64_t seconds_unsaved =
        result < 0 ? 0 : min_u64(run->start->checkpoint.manifest.seconds_unsaved, INT32_MAX);
    run_forget_start(run);
    if (result < 0 && run->link.rank == 0)
        term_has_ended(&run->link, &run->fault);
    run->last_save_ns = clock_now_ns() - (int64_t)seconds_unsaved * NS_PER_S;
    return result;
}

accel_result accel_start(accel_run *run) {
    int result = run_expect(run, RUN_OPENED, __func__);
    if (result < 0)
        return result;
    result = run->link.briefing ? run_join(run) : start_together(run);
    if (result < 0)
        return run_settle(run, result);

    run->state = RUN_BETWEEN_STEPS;
    page_set(run->link.page->step, run->cursor.step - run->hooks_due);
    page_set(run->link.page->total_steps, cursor_total_steps(&run->recipe.order, &run->cursor));
    for (size_t i = 0; i < run->registry.count; i++)
        if (run->registry.tensors[i]->per_worker)
            page_set(run->link.page->has_own_state, true);
    page_set(run->link.page->stage, STAGE_TRAINING);
    return ACCEL_OK;
}
