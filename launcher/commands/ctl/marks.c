/* The events outlast a rewind, so some of the checkpoints that they record belong to steps that the
 * run has abandoned. Those are not marked. Every failure is, since it happened all the same. */
#include "launcher/commands/ctl/marks.h"

#include <inttypes.h>
#include <string.h>

#include "launcher/commands/ctl/ctl.h"
#include "launcher/commands/ctl/series.h"
#include "runtime/store/listing.h"

/* No event has the step at which an attempt begins, but the runtime's note has it in words. */
#define RESUMING "resuming from step "

enum { LONGEST_FAILURE_TEXT = 200 };

/* Takes `text` over. */
static void add(struct mark_list *list, uint64_t step, char *text) {
    if (list->count == list->room) {
        list->room = max_u64(16, 2 * list->room);
        list->marks = must_have(reallocarray(list->marks, list->room, sizeof *list->marks));
    }
    list->marks[list->count++] = (struct mark){step, text};
}

static void drop_between(struct mark_list *list, uint64_t first, uint64_t last) {
    size_t kept = 0;
    for (size_t i = 0; i < list->count; i++) {
        if (list->marks[i].step >= first && list->marks[i].step <= last)
            free(list->marks[i].text);
        else
            list->marks[kept++] = list->marks[i];
    }
    list->count = kept;
}

void marks_add_event(struct marks *marks, const json_t *event) {
    const char *kind = text_at(event, "event"), *text = text_at(event, "text");
    struct mark_list *saved = &marks->of[MARK_GONE_CHECKPOINT];
    if (strcmp(kind, "note") == 0 && starts_with(text, RESUMING))
        drop_between(saved, strtoull(text + strlen(RESUMING), NULL, 10) + 1, UINT64_MAX);
    const json_t *number = json_object_get(event, "step");
    uint64_t step = (uint64_t)json_integer_value(number);
    if (!json_is_integer(number) || step > LAST_STEP)
        return;
    if (strcmp(kind, "checkpoint") == 0)
        add(saved, step,
            format_text("Checkpoint of step %" PRIu64 " (%.20s), no longer on disk", step,
                        text_at(event, "kind")));
    if (strcmp(kind, "failure") == 0)
        add(&marks->of[MARK_FAILURE], step,
            format_text("Failure at step %" PRIu64 ": %.*s", step,
                        (int)min_u64(strcspn(text, "\n"), LONGEST_FAILURE_TEXT), text));
}

static void add_listed(struct marks *marks, const struct listing *listing) {
    struct mark_list *gone = &marks->of[MARK_GONE_CHECKPOINT];
    uint64_t newest = 0;
    for (const struct entry *entry = listing->entries; entry < listing->entries + listing->count;
         entry++) {
        if (entry->state != ENTRY_READABLE || entry->renamed || entry->step > LAST_STEP)
            continue;
        newest = max_u64(newest, entry->step);
        drop_between(gone, entry->step, entry->step);
        add(&marks->of[MARK_CHECKPOINT], entry->step,
            format_text("Checkpoint of step %" PRIu64 " (%s%s)", entry->step,
                        checkpoint_kind_names[entry->kind], entry->is_suspect ? ", suspect" : ""));
    }
    /* Pruning never takes the newest, so later ones have been set aside. */
    if (newest > 0)
        drop_between(gone, newest, UINT64_MAX);
}

static int earliest_first(const void *left, const void *right) {
    const struct mark *a = left, *b = right;
    return a->step != b->step ? (a->step > b->step) - (a->step < b->step)
                              : strcmp(a->text, b->text);
}

void marks_finish(struct marks *marks, const char *folder) {
    struct listing listing;
    struct fault ignored;
    listing_read(&listing, path_join(folder, CHECKPOINTS_FOLDER).text, &ignored);
    if (listing.count > 0)
        add_listed(marks, &listing);
    listing_free(&listing);
    for (struct mark_list *list = marks->of; list < marks->of + MARK_KINDS; list++)
        if (list->count > 0)
            qsort(list->marks, list->count, sizeof *list->marks, earliest_first);
}

void marks_free(struct marks *marks) {
    for (struct mark_list *list = marks->of; list < marks->of + MARK_KINDS; list++) {
        drop_between(list, 0, UINT64_MAX);
        free(list->marks);
    }
}
