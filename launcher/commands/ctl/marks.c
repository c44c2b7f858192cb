/* The events outlast a rewind, so some of the checkpoints that they record belong to steps that the
 * run has abandoned. Those are not marked, but the failures in such steps are, since they happened
 * all the same.
 *
 * A failure's event has no step if it came before the first step or after the last, or if the step
 * is not known. Such a failure is marked only if the events show that it came after the last step.
 *
 * Only a checkpoint's manifest is read, so damage to its other files does not show here. */
#include "launcher/commands/ctl/marks.h"

#include <inttypes.h>
#include <string.h>

#include "launcher/commands/ctl/ctl.h"
#include "launcher/commands/ctl/series.h"
#include "launcher/commands/ctl/suspicion.h"
#include "runtime/protocol/board.h"

/* No event has the step at which an attempt begins, but the runtime's note has it in words. */
#define RESUMING "resuming from step "
/* Until the final checkpoint is written, only these words of a failure's summary tell it from one
 * at start-up. A worker can be waiting or evaluating at either time. */
#define AFTER_LAST_STEP " after the last step in \""

enum { LONGEST_FAILURE_TEXT = 200 };

static void add(struct mark_list *list, struct mark mark) {
    if (list->count == list->room) {
        list->room = max_u64(16, 2 * list->room);
        list->marks = must_have(reallocarray(list->marks, list->room, sizeof *list->marks));
    }
    list->marks[list->count++] = mark;
}

static void drop_after(struct mark_list *checkpoints, uint64_t step) {
    size_t kept = 0;
    for (size_t i = 0; i < checkpoints->count; i++)
        if (checkpoints->marks[i].step <= step)
            checkpoints->marks[kept++] = checkpoints->marks[i];
    checkpoints->count = kept;
}

static void place_failures(struct marks *marks, uint64_t last_step) {
    for (size_t i = 0; i < marks->unplaced.count; i++)
        add(&marks->of[MARK_FAILURE],
            (struct mark){.step = last_step, .failure = marks->unplaced.marks[i].failure});
    marks->unplaced.count = 0;
}

static bool read_step(const json_t *event, uint64_t *step) {
    const json_t *number = json_object_get(event, "step");
    *step = (uint64_t)json_integer_value(number);
    return json_is_integer(number) && *step <= LAST_STEP;
}

/* A kind that only a newer release knows is taken as a regular one. */
static enum checkpoint_kind kind_named(const char *name) {
    for (enum checkpoint_kind kind = 0; kind < KIND_COUNT; kind++)
        if (strcmp(name, checkpoint_kind_names[kind]) == 0)
            return kind;
    return KIND_REGULAR;
}

static void add_checkpoint(struct marks *marks, const json_t *event) {
    struct mark mark = {.saved_as = kind_named(text_at(event, "kind"))};
    if (!read_step(event, &mark.step))
        return;
    add(&marks->of[MARK_GONE_CHECKPOINT], mark);
    marks->saved_step = mark.step;
    marks->has_left_loop = mark.saved_as == KIND_FINAL || mark.saved_as == KIND_STOP;
    if (mark.saved_as == KIND_FINAL)
        place_failures(marks, mark.step);
}

static void add_failure(struct marks *marks, const json_t *event) {
    const char *text = text_at(event, "text");
    int length = (int)min_u64(strcspn(text, "\n"), LONGEST_FAILURE_TEXT);
    struct mark mark = {0};
    if (read_step(event, &mark.step)) {
        mark.failure = format_text("Failure at step %" PRIu64 ": %.*s", mark.step, length, text);
        add(&marks->of[MARK_FAILURE], mark);
        return;
    }
    bool is_after_loop =
        marks->has_left_loop || strcmp(text_at(event, "phase"), phase_name(PHASE_AFTER_LOOP)) == 0;
    if (!is_after_loop && !strstr(text, AFTER_LAST_STEP))
        return;
    mark.failure = format_text("Failure after the last step: %.*s", length, text);
    /* A loop ends with a save. Its step is still right if the run is made longer afterwards. */
    mark.step = is_after_loop ? marks->saved_step : 0;
    add(mark.step > 0 ? &marks->of[MARK_FAILURE] : &marks->unplaced, mark);
}

void marks_add_event(struct marks *marks, const json_t *event) {
    const char *kind = text_at(event, "event"), *text = text_at(event, "text");
    if (strcmp(kind, "start") == 0) {
        marks->has_left_loop = false;
    } else if (strcmp(kind, "note") == 0 && starts_with(text, RESUMING)) {
        marks->saved_step = min_u64(strtoull(text + strlen(RESUMING), NULL, 10), LAST_STEP);
        drop_after(&marks->of[MARK_GONE_CHECKPOINT], marks->saved_step);
    } else if (strcmp(kind, "checkpoint") == 0) {
        add_checkpoint(marks, event);
    } else if (strcmp(kind, "failure") == 0) {
        add_failure(marks, event);
    }
}

static void add_listed(struct marks *marks, const struct listing *listing, uint64_t doubt) {
    uint64_t newest = 0;
    for (size_t i = 0; i < listing->count; i++) {
        const struct entry *entry = &listing->entries[i];
        if (entry->renamed || entry->step > LAST_STEP)
            continue;
        newest = max_u64(newest, entry->step);
        enum mark_kind kind = entry->state != ENTRY_READABLE             ? MARK_UNUSABLE_CHECKPOINT
                              : entry->is_suspect || entry->step > doubt ? MARK_SUSPECT_CHECKPOINT
                                                                         : MARK_CHECKPOINT;
        add(&marks->of[kind],
            (struct mark){.step = entry->step, .saved_as = entry->kind, .state = entry->state});
    }
    /* Pruning never takes the newest, so later ones have been set aside. */
    if (newest > 0)
        drop_after(&marks->of[MARK_GONE_CHECKPOINT], newest);
}

static int by_step(const void *left, const void *right) {
    const struct mark *a = left, *b = right;
    return (a->step > b->step) - (a->step < b->step);
}

/* Ties are broken so that the page does not depend on how qsort treats them. */
static int earliest_first(const void *left, const void *right) {
    const struct mark *a = left, *b = right;
    if (a->step != b->step)
        return by_step(a, b);
    return a->failure ? strcmp(a->failure, b->failure) : (int)a->saved_as - (int)b->saved_as;
}

static bool is_on_disk(const struct marks *marks, const struct mark *mark) {
    for (enum mark_kind kind = MARK_CHECKPOINT; kind <= MARK_UNUSABLE_CHECKPOINT; kind++) {
        const struct mark_list *list = &marks->of[kind];
        if (list->count > 0 && bsearch(mark, list->marks, list->count, sizeof *mark, by_step))
            return true;
    }
    return false;
}

void marks_finish(struct marks *marks, const char *folder, uint64_t last_step) {
    place_failures(marks, last_step);
    struct listing listing;
    struct fault ignored;
    listing_read(&listing, path_join(folder, CHECKPOINTS_FOLDER).text, &ignored);
    add_listed(marks, &listing, suspicion_doubt(folder));
    listing_free(&listing);
    for (struct mark_list *list = marks->of; list < marks->of + MARK_KINDS; list++)
        if (list->count > 0)
            qsort(list->marks, list->count, sizeof *list->marks, earliest_first);

    struct mark_list *gone = &marks->of[MARK_GONE_CHECKPOINT];
    size_t kept = 0;
    for (size_t i = 0; i < gone->count; i++)
        if (!is_on_disk(marks, &gone->marks[i]))
            gone->marks[kept++] = gone->marks[i];
    gone->count = kept;
}

static void free_list(struct mark_list *list) {
    for (size_t i = 0; i < list->count; i++)
        free(list->marks[i].failure);
    free(list->marks);
}

void marks_free(struct marks *marks) {
    for (struct mark_list *list = marks->of; list < marks->of + MARK_KINDS; list++)
        free_list(list);
    free_list(&marks->unplaced);
}

void mark_describe(enum mark_kind kind, const struct mark *mark, struct buffer *out) {
    if (kind == MARK_FAILURE) {
        buffer_puts(out, mark->failure);
        return;
    }
    buffer_printf(out, "Checkpoint of step %" PRIu64, mark->step);
    if (kind == MARK_UNUSABLE_CHECKPOINT)
        buffer_puts(out, mark->state == ENTRY_UNREADABLE ? ", which cannot be read"
                         : mark->state == ENTRY_TOO_NEW  ? ", which needs a newer release"
                                                         : ", which is damaged");
    else
        buffer_printf(out, " (%s%s)%s", checkpoint_kind_names[mark->saved_as],
                      kind == MARK_SUSPECT_CHECKPOINT ? ", suspect" : "",
                      kind == MARK_GONE_CHECKPOINT ? ", no longer on disk" : "");
}
