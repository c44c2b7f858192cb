/* The failures and checkpoints of a run, by step, for marking on its plots. */
#pragma once

#include <jansson.h>

#include "config/base/basics.h"

enum mark_kind { MARK_GONE_CHECKPOINT, MARK_CHECKPOINT, MARK_FAILURE, MARK_KINDS };

struct mark {
    uint64_t step;
    char *text; /* one line */
};

struct mark_list {
    struct mark *marks; /* in the order of their steps, once marks_finish has been called */
    size_t count, room;
};

/* A zeroed struct is empty. */
struct marks {
    struct mark_list of[MARK_KINDS];
};

/* Takes the lines of events.jsonl, in their order. */
void marks_add_event(struct marks *marks, const json_t *event);
/* Adds the checkpoints that are in the run folder now, of which a fork has no event. */
void marks_finish(struct marks *marks, const char *folder);
void marks_free(struct marks *marks);
