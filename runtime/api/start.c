/* accel_start. But for bringing in a checkpoint that was left aside, nothing on disk changes until
 * every check has passed, so a refused resume loses nothing. An error on one rank is shared where
 * that is cheap, so that all return the same one; otherwise the launcher ends the others' waits. */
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
#include "runtime/recovery/restore.h"
#include "runtime/store/aside.h"
#include "runtime/store/resume_point.h"
#include "runtime/store/store.h"

struct start {
    struct resume_point point;    /* rank 0's */
    struct manifest manifest;     /* everyone's copy */
    const struct manifest *saved; /* that copy, or NULL for a fresh start */
    struct buffer changes, kept;
    bool has_looked; /* for a checkpoint */
};

static int agree(accel_run *run, int result) {
    return collective_agree(&run->group.collective, CALL_START, result, &run->fault);
}

static int find_checkpoint(accel_run *run, struct start *start) {
    if (start->has_looked || run_service(run) != SERVICE_FULL)
        return 0;
    start->has_looked = true;
    struct buffer text = {0};
    int result = 0;
    if (run->link.rank == 0) {
        store_recover(&run->link);
        aside_adopt(&run->link);
        result = resume_point_make(&start->point, &run->link, &run->settings, &run->fault);
    }
    if (result == 0 && start->point.found &&
        manifest_encode(&start->point.checkpoint.manifest, &text, &run->fault) < 0)
        result = ACCEL_ERROR_MEMORY;
    result = agree(run, result);
    if (result == 0)
        result = collective_broadcast(&run->group.collective, &text, 0, &run->fault);
    if (result == 0 && text.size > 0) {
        start->saved = &start->manifest;
        if (manifest_decode(&start->manifest, text.data, text.size, &run->fault) < 0)
            result = ACCEL_ERROR_MEMORY;
    }
    buffer_free(&text);
    return result;
}

static int read_saved_names(accel_run *run, struct start *start) {
    return agree(run, start->point.found ? restore_ignore_in_names(&start->point.checkpoint,
                                                                   run->ignored_parts, &run->fault)
                                         : 0);
}

static int adopt_saved_state(accel_run *run, struct start *start) {
    if (!run->options.adopt || !start->saved)
        return 0;
    struct buffer list = {0};
    if (start->point.found)
        restore_list_unknown(&start->point.checkpoint, &run->registry, &list);
    int result = collective_broadcast(&run->group.collective, &list, 0, &run->fault);
    const struct unknown_tensor *unknown = (const struct unknown_tensor *)list.data;
    for (size_t i = 0; result == 0 && i < list.size / sizeof *unknown; i++) {
        const struct layout *layout = &unknown[i].layout;
        accel_tensor_spec saved =
            ACCEL_TENSOR(.name = unknown[i].name, .dimensions = layout->dimensions,
                         .type = layout->type, .flags = layout->dimensions == 0 ? ACCEL_SCALAR : 0);
        memcpy(saved.shape, layout->shape, sizeof saved.shape);
        run->options.adopt(run->options.adopt_context, &saved);
        result = run->result;
    }
    buffer_free(&list);
    return result;
}

static int resolve_recipe(accel_run *run, struct start *start) {
    int result = 0;
    if (start->saved &&
        overrides_restore(&run->settings, start->saved->chosen, &start->kept, &run->fault) < 0)
        result = ACCEL_ERROR_SETTINGS;
    if (result == 0)
        result = recipe_resolve(&run->recipe, &run->settings, &run->options, run->link.workers,
                                start->saved, &run->fault);
    if (result == 0)
        result = recipe_add_groups(&run->recipe, run->group_factors, &run->fault);
    if (result == 0 && start->saved) {
        result = recipe_compare(&run->recipe, &run->settings, start->saved, &start->changes,
                                &run->fault);
        if (result < 0)
            fault_set(&run->fault, "cannot resume in %s: %s", run->link.folder.path.text,
                      run->fault.text);
    }
    if (result == 0 && start->point.found)
        result =
            restore_check(&start->point.checkpoint, &run->registry, run->link.workers, &run->fault);
    return agree(run, result);
}

static int choose_owners(accel_run *run, struct start *start) {
    (void)start;
    return agree(run, run_choose_owners(run));
}

static int check_ranks_agree(accel_run *run, struct start *start) {
    (void)start;
    return run_check_agreement(run);
}

static int allocate(accel_run *run, struct start *start) {
    (void)start;
    const struct order *order = &run->recipe.order;
    json_t *declared = run->environment;
    run->environment = environment_record();
    json_object_update(run->environment, declared);
    json_decref(declared);
    if (run->gpu)
        json_object_set_new(run->environment, "the GPU", json_string(run->gpu->model));
    if (!step_init(&run->step, order) || !run->environment)
        return fail_memory(&run->fault);

    int result = run_open_gradients(run);
    if (result < 0 || run_service(run) != SERVICE_FULL)
        return result;
    run->saver.machine = &run->group.machine;
    run->saver.collective = &run->group.collective;
    run->saver.registry = &run->registry;
    run->saver.reads_gpu = run->gpu != NULL;
    run->saver.keep = settings_count(&run->settings, CHECKPOINT_KEEP);
    return saver_prepare(&run->saver, &run->fault);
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

static int load_state(accel_run *run, struct start *start) {
    const struct manifest *saved = start->saved;
    int result = restore_tensors(&start->point.checkpoint, saved != NULL, &run->registry,
                                 &run->group.collective, &run->fault);
    if (result < 0)
        return result;
    if (saved) {
        run->cursor = saved->cursor;
        cursor_pass_dropped_window(&run->recipe.order, &run->cursor);
        run->run_id = saved->run_id;
        run->saver.last_commit = saved->commit;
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
        link_say(link, "this run has already finished, at step %" PRIu64 "; it trains no further",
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
        link_say(link, "the result may differ from an unbroken run's: %s", differences.data);
    buffer_free(&differences);
}

static int take_over_folder(accel_run *run, struct start *start) {
    int result = 0;
    if (run->link.rank == 0) {
        if (run->link.attempt == 0 && run_service(run) == SERVICE_FULL)
            announce_recipe(run);
        result = resume_point_apply(&start->point, &run->link, &run->fault);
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
    run->start = run->start ? run->start : calloc(1, sizeof *run->start);
    return agree(run, run->start ? 0 : fail_memory(&run->fault));
}

void run_forget_start(accel_run *run) {
    struct start *start = run->start;
    if (!start)
        return;
    resume_point_free(&start->point);
    manifest_free(&start->manifest);
    buffer_free(&start->changes);
    buffer_free(&start->kept);
    free(start);
    run->start = NULL;
}

static int take_on_settings(accel_run *run, struct start *start) {
    struct settings *settings = &run->settings;
    enum setting_id id = TRAINING_REFERENCE_WORKERS;
    const char *workers =
        json_string_value(json_object_get(start->saved->settings, setting_table[id].name));
    if (overrides_restore(settings, start->saved->chosen, &start->kept, &run->fault) < 0 ||
        (workers && !settings_has_number(settings, id) &&
         settings_set(settings, id, workers, LAYER_PINNED, "an earlier start", &run->fault) < 0))
        return ACCEL_ERROR_SETTINGS;
    return 0;
}

bool accel_recall(accel_run *run) {
    if (run_expect(run, RUN_OPENED, __func__) < 0)
        return false;
    int result = open_start(run);
    if (result == 0)
        result = find_checkpoint(run, run->start);
    if (result == 0 && run->start->saved)
        result = take_on_settings(run, run->start);
    return run_settle(run, result) == 0 && run->start->saved;
}

accel_result accel_start(accel_run *run) {
    static int (*const stages[])(accel_run *, struct start *) = {
        choose_owners,  find_checkpoint, read_saved_names, adopt_saved_state, check_ranks_agree,
        resolve_recipe, allocate,        compare_machines, load_state,        take_over_folder};
    int result = run_expect(run, RUN_OPENED, __func__);
    if (result < 0)
        return result;
    result = open_start(run);
    for (size_t i = 0; result == 0 && i < COUNT_OF(stages); i++)
        result = stages[i](run, run->start);
    /* A rescue does not put the next regular save off, or frequent crashes would leave none. */
    uint64_t seconds_unsaved =
        result < 0 ? 0 : min_u64(run->start->manifest.seconds_unsaved, INT32_MAX);
    run_forget_start(run);
    if (result < 0)
        return run_settle(run, result);

    run->state = RUN_BETWEEN_STEPS;
    run->last_save_ns = clock_now_ns() - (int64_t)seconds_unsaved * NS_PER_S;
    page_set(run->link.page->step, run->cursor.step - run->hooks_due);
    page_set(run->link.page->total_steps, cursor_total_steps(&run->recipe.order, &run->cursor));
    for (size_t i = 0; i < run->registry.count; i++)
        if (run->registry.tensors[i]->per_worker)
            page_set(run->link.page->has_own_state, true);
    page_set(run->link.page->stage, STAGE_TRAINING);
    return ACCEL_OK;
}
