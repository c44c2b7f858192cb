/* The failures and checkpoints of a run, by step, for marking on its plots. */
#pragma once

#include <jansson.h>

#include "config/base/buffer.h"
#include "runtime/store/listing.h"

/* They are drawn in this order, so that a graver mark is not covered by a lesser one. */
enum mark_kind {
    MARK_GONE_CHECKPOINT,
    MARK_CHECKPOINT,
    MARK_SUSPECT_CHECKPOINT,
    MARK_UNUSABLE_CHECKPOINT,
    MARK_FAILURE,
    MARK_KINDS
};

/* A run may save at every step, so a checkpoint's mark holds no text. */
struct mark {
    uint64_t step;
    enum checkpoint_kind saved_as; /* of any checkpoint but an unusable one */
    enum entry_state state;        /* of an unusable checkpoint */
    char *failure;                 /* one line, or NULL for a checkpoint */
};

struct mark_list {
    struct mark *marks; /* in the order of their steps, once marks_finish has been called */
    size_t count, room;
};

/* A zeroed struct is empty. */
struct marks {
    struct mark_list of[MARK_KINDS];
    /* The rest is what the events have said so far. */
    struct mark_list unplaced; /* failures after the last step, whose number is not known yet */
    uint64_t saved_step;       /* that was last saved or resumed from, or 0 */
    bool has_left_loop;        /* in the current attempt */
};

/* Takes the lines of events.jsonl, in their order. */
void marks_add_event(struct marks *marks, const json_t *event);
/* Adds the checkpoints that are in the run folder now, of which a fork has no event. `last_step` is
 * that of the metrics. */
void marks_finish(struct marks *marks, const char *folder, uint64_t last_step);
void marks_free(struct marks *marks);

/* Appends one line of plain text. */
void mark_describe(enum mark_kind kind, const struct mark *mark, struct buffer *out);
