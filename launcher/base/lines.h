/* Turns the workers' bytes into whole, labelled lines. No input or output happens here.
 *
 * An unfinished line is held back, unless it is worth seeing now: a progress bar or a prompt. If
 * another line then comes between, the unfinished one is shown again from its start. */
#pragma once

#include "config/base/buffer.h"

/* A longer line is passed on in parts, so memory stays bounded. */
enum { LONGEST_LINE = 256 * 1024 };

/* Where lines go: a terminal, pipe or file, which stdout and stderr may share. */
struct screen {
    const struct line_source *owner; /* whose unfinished line it ends in, or NULL */
};

struct line_source {
    struct screen *screen;
    char label[20]; /* empty for a lone worker, whose bytes pass through as they come */
    struct buffer line;
    size_t shown; /* how much of `line` the screen ends in, if this source owns it */
    bool needs_label;
};

/* Each appends to `out` what is to be written. */
void lines_feed(struct line_source *source, const char *data, size_t size, struct buffer *out);
void lines_show_unfinished(struct line_source *source, struct buffer *out);
/* At the end of the source. Frees what it holds. */
void lines_finish(struct line_source *source, struct buffer *out);
/* Ends any unfinished line, for the launcher to speak. */
void screen_interrupt(struct screen *screen, struct buffer *out);

/* Whether the unfinished line ends like "(Pdb) " or "Continue? ". */
bool lines_at_prompt(const struct line_source *source);
