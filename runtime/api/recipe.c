#include "runtime/api/recipe.h"

#include <inttypes.h>
#include <string.h>

#include "config/base/number.h"
#include "config/base/words.h"
#include "runtime/api/managed.h"
#include "runtime/protocol/result.h"

#define refuse(...) fail_as(ACCEL_ERROR_SETTINGS, __VA_ARGS__)

#define GROUP_FACTORS "group_factors"

static const char *text_in(const json_t *resolved, enum setting_id id) {
    return json_string_value(json_object_get(resolved, setting_table[id].name));
}

static uint64_t saved_count(const struct manifest *saved, enum setting_id id) {
    const char *text = text_in(saved->settings, id);
    int64_t count = 0;
    return text && number_parse_count(text, &count) ? (uint64_t)count : 0;
}

/* The user's number, else the one that the run began with, else `otherwise`. */
static uint64_t remembered(const struct settings *settings, const struct manifest *saved,
                           enum setting_id id, uint64_t otherwise) {
    if (settings_has_number(settings, id))
        return settings_count(settings, id);
    return saved && saved_count(saved, id) > 0 ? saved_count(saved, id) : otherwise;
}

static int resolve_order(struct order *order, const struct settings *settings,
                         uint64_t reference_workers, struct fault *fault) {
    order->micro_batch = settings_count(settings, TRAINING_MICRO_BATCH);
    if (order->micro_batch == 0)
        return refuse(fault, "training.micro_batch has no value; set it, or give the program a "
                             "default in accel_default");
    uint64_t accumulated =
        settings_count(settings, TRAINING_ACCUMULATION_STEPS) * reference_workers;
    order->global_batch = max_u64(settings_count(settings, TRAINING_GLOBAL_BATCH),
                                  max_u64(accumulated, 1) * order->micro_batch);
    order->steps = settings_count(settings, TRAINING_STEPS);
    order->epochs = order->steps > 0 ? 0 : max_u64(settings_count(settings, TRAINING_EPOCHS), 1);
    order->seed = settings_count(settings, TRAINING_SEED);
    order->shuffle = settings_word(settings, TRAINING_SHUFFLE) == WORD_ON;
    order->drop_last = settings_word(settings, TRAINING_LAST_WINDOW) == LAST_WINDOW_DROP;

    enum setting_id batch = accumulated > 0 ? TRAINING_ACCUMULATION_STEPS : TRAINING_GLOBAL_BATCH;
    uint64_t micro_batches = divide_up(order->global_batch, order->micro_batch);
    if (micro_batches > MOST_MICRO_BATCHES)
        return refuse(fault, "%s with %s makes %" PRIu64 " micro-batches a step; the limit is %d",
                      settings_cite(settings, batch).text,
                      settings_cite(settings, TRAINING_MICRO_BATCH).text, micro_batches,
                      MOST_MICRO_BATCHES);
    if (order->drop_last && order->samples < order->global_batch)
        return refuse(fault, "%s would drop all %" PRIu64 " samples, since a step needs %" PRIu64,
                      settings_cite(settings, TRAINING_LAST_WINDOW).text, order->samples,
                      order->global_batch);
    return 0;
}

/* Whether a fork's start cuts the data into other windows than its parent did. */
static bool changes_windows(const struct order *order, const struct manifest *saved) {
    return saved && saved->forked_from &&
           (saved->samples != order->samples ||
            saved_count(saved, TRAINING_GLOBAL_BATCH) != order->global_batch);
}

struct cursor recipe_place(const struct recipe *recipe, const struct manifest *saved) {
    struct cursor cursor = saved->cursor;
    if (changes_windows(&recipe->order, saved)) {
        /* The place in other data means nothing, so the epoch begins again. */
        if (saved->samples != recipe->order.samples)
            cursor.position = 0;
        cursor_align(&recipe->order, &cursor);
    }
    cursor_pass_dropped_window(&recipe->order, &cursor);
    return cursor;
}

static int record_parents(struct recipe *recipe, const struct manifest *saved,
                          struct fault *fault) {
    recipe->parents = json_deep_copy(saved->settings);
    json_t *samples = json_sprintf("%" PRIu64, saved->samples);
    return json_object_set_new(recipe->parents, "samples", samples) < 0 ? fail_memory(fault) : 0;
}

static struct step_ranges skipped_in(const char *text) {
    struct step_ranges ranges = {0};
    if (text)
        step_ranges_parse(&ranges, text, INT64_MAX);
    return ranges;
}

static int resolve_skipped(struct recipe *recipe, const struct settings *settings,
                           const accel_options *options, struct fault *fault) {
    recipe->skipped = skipped_in(settings_text(settings, TRAINING_SKIP_STEPS));
    if (recipe->skipped.count > 0 && options->flags & ACCEL_SUMS_ONLY)
        return refuse(fault,
                      "%s does not work in an Accelerate loop, where the script counts the steps "
                      "and makes the updates; leave those batches out in the script",
                      settings_cite(settings, TRAINING_SKIP_STEPS).text);
    return 0;
}

/* As seen from the cursor, in the schedule's unit; 0 if unknown. */
static uint64_t length_from(const struct order *order, const struct cursor *cursor,
                            const struct schedule *schedule) {
    uint64_t steps = cursor_total_steps(order, cursor), each = schedule->reference_workers;
    if (schedule->unit == UNIT_SAMPLES)
        return cursor_total_samples(order, cursor);
    return schedule->unit == UNIT_STEPS ? steps : min_u64(steps, INT64_MAX / each) * each;
}

static uint64_t run_length(const struct recipe *recipe, const struct manifest *saved) {
    struct cursor place = saved ? recipe_place(recipe, saved) : (struct cursor){0};
    return length_from(&recipe->order, &place, &recipe->schedule);
}

/* A schedule that ended with the parent's run ends with the fork's, whose length follows from its
 * own batch and data. One that the user gave another end keeps that. */
static bool schedule_follows_fork(const struct recipe *recipe, const struct manifest *saved) {
    if (!changes_windows(&recipe->order, saved) || run_length(recipe, saved) == 0)
        return false;
    const char *last_window = text_in(saved->settings, TRAINING_LAST_WINDOW);
    struct order parents = {.samples = saved->samples,
                            .global_batch = saved_count(saved, TRAINING_GLOBAL_BATCH),
                            .epochs = saved_count(saved, TRAINING_EPOCHS),
                            .steps = saved_count(saved, TRAINING_STEPS),
                            .drop_last = last_window && strcmp(last_window, "drop") == 0};
    uint64_t total = saved_count(saved, SCHEDULER_TOTAL);
    return parents.global_batch > 0 &&
           (total == length_from(&parents, &(struct cursor){0}, &recipe->schedule) ||
            total == length_from(&parents, &saved->cursor, &recipe->schedule));
}

static int resolve_peak(struct recipe *recipe, const struct settings *settings,
                        struct fault *fault) {
    int scale = settings_word(settings, SCHEDULER_SCALE);
    recipe->schedule.peak = settings_real(settings, SCHEDULER_LEARNING_RATE);
    if (scale == SCALE_NONE)
        return 0;
    if (!settings_has(settings, SCHEDULER_REFERENCE_BATCH))
        return refuse(fault, "%s needs scheduler.reference_batch, the batch that the rate suits",
                      settings_cite(settings, SCHEDULER_SCALE).text);
    double ratio =
        (double)recipe->order.global_batch / settings_real(settings, SCHEDULER_REFERENCE_BATCH);
    recipe->schedule.peak *= scale == SCALE_SQRT ? sqrt(ratio) : ratio;
    return 0;
}

static int check_schedule(const struct schedule *schedule, const struct settings *settings,
                          struct fault *fault) {
    struct citation kind = settings_cite(settings, SCHEDULER_KIND);
    if (schedule->kind == SCHEDULE_CUSTOM)
        return schedule->custom
                   ? 0
                   : refuse(fault, "%s, but the program has no schedule function", kind.text);
    if (schedule_uses_total(schedule->kind) && schedule->total == 0)
        return refuse(fault,
                      "%s needs scheduler.total or training.steps, since the stream's length "
                      "is unknown",
                      kind.text);
    if (schedule->kind != SCHEDULE_WARMUP_STABLE_DECAY)
        return 0;
    if (schedule->decay == 0)
        return refuse(fault, "%s needs scheduler.decay", kind.text);
    if (schedule->warmup + schedule->decay > schedule->total)
        return refuse(fault, "%s and %s do not fit in the schedule's total of %" PRIu64,
                      settings_cite(settings, SCHEDULER_WARMUP).text,
                      settings_cite(settings, SCHEDULER_DECAY).text, schedule->total);
    return 0;
}

static int resolve_schedule(struct recipe *recipe, const struct settings *settings,
                            const struct manifest *saved, struct fault *fault) {
    struct schedule *schedule = &recipe->schedule;
    schedule->kind = (enum schedule_kind)settings_word(settings, SCHEDULER_KIND);
    schedule->unit = (enum schedule_unit)settings_word(settings, SCHEDULER_UNIT);
    schedule->final_ratio = settings_real(settings, SCHEDULER_FINAL_RATIO);
    schedule->power = settings_real(settings, SCHEDULER_POWER);
    schedule->warmup = settings_count(settings, SCHEDULER_WARMUP);
    schedule->cycles = settings_count(settings, SCHEDULER_CYCLES);
    schedule->decay = settings_count(settings, SCHEDULER_DECAY);
    schedule->timescale = remembered(settings, NULL, SCHEDULER_TIMESCALE,
                                     schedule->warmup > 0 ? schedule->warmup : 10000);
    schedule->total = remembered(settings, schedule_follows_fork(recipe, saved) ? NULL : saved,
                                 SCHEDULER_TOTAL, run_length(recipe, saved));
    int result = resolve_peak(recipe, settings, fault);
    return result < 0 ? result : check_schedule(schedule, settings, fault);
}

static bool bears_on_result(const struct recipe *recipe, const struct settings *settings,
                            enum setting_id id) {
    enum schedule_kind kind = recipe->schedule.kind;
    switch (id) {
    case TRAINING_REFERENCE_WORKERS:
        return true;
    case TRAINING_SKIP_STEPS:
        return recipe->skipped.count > 0;
    case SCHEDULER_TOTAL:
        return schedule_uses_total(kind);
    case SCHEDULER_FINAL_RATIO:
        return kind != SCHEDULE_CONSTANT && kind != SCHEDULE_CUSTOM;
    case SCHEDULER_REFERENCE_BATCH:
        return settings_word(settings, SCHEDULER_SCALE) != SCALE_NONE;
    case SCHEDULER_POWER:
        return kind == SCHEDULE_POLYNOMIAL;
    case SCHEDULER_CYCLES:
        return kind == SCHEDULE_COSINE_RESTARTS;
    case SCHEDULER_TIMESCALE:
        return kind == SCHEDULE_INVERSE_SQRT;
    case SCHEDULER_DECAY:
        return kind == SCHEDULE_WARMUP_STABLE_DECAY;
    default:
        return setting_table[id].on_resume != RESUME_FREE;
    }
}

static int record_resolved(struct recipe *recipe, const struct settings *settings,
                           struct fault *fault) {
    const uint64_t derived[SETTING_COUNT] = {[TRAINING_GLOBAL_BATCH] = recipe->order.global_batch,
                                             [TRAINING_EPOCHS] = recipe->order.epochs,
                                             [TRAINING_REFERENCE_WORKERS] =
                                                 recipe->schedule.reference_workers,
                                             [SCHEDULER_TOTAL] = recipe->schedule.total,
                                             [SCHEDULER_TIMESCALE] = recipe->schedule.timescale};
    recipe->resolved = json_object();
    for (enum setting_id id = FIRST_RUNTIME_SETTING; id < SETTING_COUNT; id++) {
        if (!bears_on_result(recipe, settings, id) || !(derived[id] || settings_has(settings, id)))
            continue;
        json_t *text = derived[id] ? json_sprintf("%" PRIu64, derived[id])
                                   : json_string(settings_text(settings, id));
        if (json_object_set_new(recipe->resolved, setting_table[id].name, text) < 0)
            return fail_memory(fault);
    }
    return 0;
}

int recipe_resolve(struct recipe *recipe, const struct settings *settings,
                   const accel_options *options, int workers, const struct manifest *saved,
                   struct fault *fault) {
    *recipe = (struct recipe){
        .order.samples = options->samples,
        .schedule = {.custom = options->schedule,
                     .custom_context = options->schedule_context,
                     .reference_workers = remembered(settings, saved, TRAINING_REFERENCE_WORKERS,
                                                     (uint64_t)workers)},
        .clip_norm = settings_real(settings, TRAINING_CLIP_NORM),
        .exact = settings_word(settings, TRAINING_REDUCTION) == REDUCTION_EXACT,
        .skips_non_finite = settings_word(settings, TRAINING_NON_FINITE) == NON_FINITE_SKIP,
        .first_loss_scale = 1};
    if (settings_is(settings, TRAINING_LOSS_SCALE, "dynamic")) {
        recipe->scaling = LOSS_SCALING_DYNAMIC;
        recipe->first_loss_scale = FIRST_DYNAMIC_LOSS_SCALE;
    } else if (settings_has_number(settings, TRAINING_LOSS_SCALE)) {
        recipe->scaling = LOSS_SCALING_FIXED;
        recipe->first_loss_scale = settings_real(settings, TRAINING_LOSS_SCALE);
    }
    if (settings_check(settings, fault) < 0)
        return ACCEL_ERROR_SETTINGS;
    int result = resolve_order(&recipe->order, settings, recipe->schedule.reference_workers, fault);
    if (result == 0 && saved && saved->forked_from)
        result = record_parents(recipe, saved, fault);
    if (result == 0)
        result = resolve_skipped(recipe, settings, options, fault);
    if (result == 0)
        result = resolve_schedule(recipe, settings, saved, fault);
    return result < 0 ? result : record_resolved(recipe, settings, fault);
}

int recipe_add_groups(struct recipe *recipe, const double *factors, struct fault *fault) {
    struct buffer text = {0};
    for (int group = 0; factors && group < ACCEL_MAX_GROUPS; group++)
        if (factors[group] != 1)
            buffer_printf(&text, "%s%d:%s", text.size > 0 ? "," : "", group,
                          number_format(factors[group]).text);
    bool failed =
        text.failed || (text.size > 0 && json_object_set_new(recipe->resolved, GROUP_FACTORS,
                                                             json_string(text.data)) < 0);
    buffer_free(&text);
    return failed ? fail_memory(fault) : 0;
}

void recipe_free(struct recipe *recipe) {
    json_decref(recipe->resolved);
    json_decref(recipe->parents);
    recipe->resolved = recipe->parents = NULL;
}

/* A setting that is newer than the checkpoint had its default. */
static const char *saved_text(const struct recipe *recipe, const struct manifest *saved,
                              enum setting_id id) {
    const char *text = text_in(saved->settings, id);
    return text || !text_in(recipe->resolved, id) ? text : setting_table[id].fallback;
}

static bool has_changed(const struct recipe *recipe, const struct manifest *saved,
                        enum setting_id id) {
    const char *then = saved_text(recipe, saved, id), *now = text_in(recipe->resolved, id);
    return then && now ? strcmp(then, now) != 0 : then != now;
}

bool recipe_has_same_length(const struct recipe *recipe, const struct manifest *saved) {
    return !has_changed(recipe, saved, TRAINING_EPOCHS) &&
           !has_changed(recipe, saved, TRAINING_STEPS);
}

static struct number_text describe_samples(uint64_t samples) {
    return samples == ACCEL_STREAM ? (struct number_text){"a stream of"}
                                   : number_format((double)samples);
}

static int check_extension(const struct recipe *recipe, const struct settings *settings,
                           const struct manifest *saved, struct fault *fault) {
    const struct schedule *schedule = &recipe->schedule;
    enum setting_id length = recipe->order.steps > 0 ? TRAINING_STEPS : TRAINING_EPOCHS;
    if (recipe_has_same_length(recipe, saved))
        length = TRAINING_LAST_WINDOW;
    if (!schedule_uses_total(schedule->kind) || settings_has_number(settings, SCHEDULER_TOTAL) ||
        !has_changed(recipe, saved, length) || run_length(recipe, saved) <= schedule->total)
        return 0;
    return refuse(fault,
                  "%s goes beyond the schedule's end at %" PRIu64 "; set scheduler.total = %" PRIu64
                  " to stretch the schedule, or %" PRIu64 " to stay at its last rate",
                  settings_cite(settings, length).text, schedule->total, run_length(recipe, saved),
                  schedule->total);
}

static void compare_groups(const struct recipe *recipe, const struct manifest *saved,
                           struct buffer *changes) {
    const json_t *then = json_object_get(saved->settings, GROUP_FACTORS);
    const json_t *now = json_object_get(recipe->resolved, GROUP_FACTORS);
    if ((then || now) && !json_equal(then, now))
        buffer_printf(changes, "%sthe groups' factors were %.200s and are now %.200s",
                      changes->size > 0 ? "; " : "", then ? json_string_value(then) : "all 1",
                      now ? json_string_value(now) : "all 1");
}

static int check_not_past_end(const struct order *order, const struct settings *settings,
                              const struct cursor *cursor, struct fault *fault) {
    if (order->steps > 0 ? cursor->step <= order->steps
                         : cursor->epoch + (cursor->position > 0) <= order->epochs)
        return 0;
    return refuse(fault,
                  "%s ends before step %" PRIu64 " (epoch %" PRIu64
                  "), which the run has reached; raise it",
                  settings_cite(settings, order->steps > 0 ? TRAINING_STEPS : TRAINING_EPOCHS).text,
                  cursor->step, cursor->epoch);
}

static int check_skipped(const struct recipe *recipe, const struct settings *settings,
                         const struct manifest *saved, struct fault *fault) {
    const char *text = text_in(saved->settings, TRAINING_SKIP_STEPS);
    struct step_ranges before = skipped_in(text);
    uint64_t step = step_ranges_first_difference(&before, &recipe->skipped);
    if (step > saved->cursor.step)
        return 0;
    bool was_skipped = step_ranges_run_from(&before, step) > 0;
    return refuse(fault,
                  "%s %s step %" PRIu64 ", which the checkpoint of step %" PRIu64
                  " has %s; go back to before it with accel-ctl rewind, or keep the steps up to "
                  "%" PRIu64 " as they were (%.400s)",
                  settings_cite(settings, TRAINING_SKIP_STEPS).text, was_skipped ? "lacks" : "has",
                  step, saved->cursor.step, was_skipped ? "skipped" : "passed already",
                  saved->cursor.step, text ? text : "off");
}

static int compare_samples(const struct recipe *recipe, const struct manifest *saved,
                           struct buffer *changes, struct fault *fault) {
    struct number_text then = describe_samples(saved->samples);
    struct number_text now = describe_samples(recipe->order.samples);
    if (saved->samples == recipe->order.samples)
        return 0;
    if (!saved->forked_from)
        return refuse(fault, "the run began with %s samples, but the program now has %s samples",
                      then.text, now.text);
    buffer_printf(changes, "the data had %s samples and now has %s samples", then.text, now.text);
    return 0;
}

static enum resume_rule rule_for(const struct recipe *recipe, const struct manifest *saved,
                                 enum setting_id id) {
    switch (id) {
    case TRAINING_REFERENCE_WORKERS:
        return recipe->schedule.unit == UNIT_WORKER_STEPS ? RESUME_FIXED : RESUME_FREE;
    case TRAINING_MICRO_BATCH:
    case TRAINING_GLOBAL_BATCH:
    case TRAINING_SEED:
    case TRAINING_SHUFFLE:
        return saved->forked_from ? RESUME_ANNOUNCED : RESUME_FIXED;
    default:
        return setting_table[id].on_resume;
    }
}

static void describe_new_place(const struct recipe *recipe, const struct manifest *saved,
                               const struct cursor *start, struct buffer *changes) {
    uint64_t steps = cursor_total_steps(&recipe->order, start);
    buffer_printf(changes, "; epoch %" PRIu64 " goes on from sample %" PRIu64, start->epoch,
                  start->position);
    if (start->position != saved->cursor.position)
        buffer_printf(changes, " instead of %" PRIu64, saved->cursor.position);
    if (steps > 0)
        buffer_printf(changes, ", and the run ends at step %" PRIu64, steps);
}

int recipe_compare(const struct recipe *recipe, const struct settings *settings,
                   const struct manifest *saved, struct buffer *changes, struct fault *fault) {
    int result = compare_samples(recipe, saved, changes, fault);
    if (result == 0)
        result = check_skipped(recipe, settings, saved, fault);
    if (result < 0)
        return result;
    for (enum setting_id id = FIRST_RUNTIME_SETTING; id < SETTING_COUNT; id++) {
        enum resume_rule rule = rule_for(recipe, saved, id);
        if (rule == RESUME_FREE || !has_changed(recipe, saved, id))
            continue;
        const char *then = saved_text(recipe, saved, id), *now = text_in(recipe->resolved, id);
        const char *origin =
            settings->of[settings_has(settings, id) ? id : setting_rival(id)].origin;
        fault_set(fault, "%s was %s and is now %s (%s)", setting_table[id].name,
                  then ? then : "not set", now ? now : "not set", origin ? origin : "default");
        if (rule == RESUME_FIXED)
            return refuse(fault,
                          "%s, but it cannot change on resume; restore it, or choose another "
                          "run folder",
                          fault->text);
        buffer_printf(changes, "%s%s", changes->size > 0 ? "; " : "", fault->text);
    }
    struct cursor place = recipe_place(recipe, saved);
    if (changes_windows(&recipe->order, saved))
        describe_new_place(recipe, saved, &place, changes);
    else if (recipe->order.drop_last && has_changed(recipe, saved, TRAINING_LAST_WINDOW) &&
             cursor_used_short_window(&recipe->order, &saved->cursor))
        return refuse(fault,
                      "training.last_window was keep and is now drop (%s), but the run has trained "
                      "on an epoch's short last step; restore it, or choose another run folder",
                      settings->of[TRAINING_LAST_WINDOW].origin);
    /* Only a manifest that was made by hand can fail this. */
    if (place.position % recipe->order.global_batch != 0)
        return fail_as(ACCEL_ERROR_CHECKPOINT, fault, "its place in the data is impossible");
    const struct schedule *schedule = &recipe->schedule;
    if (has_changed(recipe, saved, TRAINING_LAST_WINDOW) && schedule_uses_total(schedule->kind) &&
        run_length(recipe, saved) > 0 && run_length(recipe, saved) < schedule->total)
        buffer_printf(changes,
                      "; the run now ends before the schedule's %" PRIu64
                      ", unless you set scheduler.total = %" PRIu64,
                      schedule->total, run_length(recipe, saved));
    compare_groups(recipe, saved, changes);
    result = check_not_past_end(&recipe->order, settings, &place, fault);
    return result < 0 ? result : check_extension(recipe, settings, saved, fault);
}

void recipe_describe(const struct recipe *recipe, const char *section, struct buffer *out) {
    for (enum setting_id id = FIRST_RUNTIME_SETTING; id < SETTING_COUNT; id++)
        if (starts_with(setting_table[id].name, section) && text_in(recipe->resolved, id))
            buffer_printf(out, " %s=%s", setting_key(id), text_in(recipe->resolved, id));
}
