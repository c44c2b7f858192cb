#include "launcher/base/lines.h"

#include <string.h>

void screen_interrupt(struct screen *screen, struct buffer *out) {
    if (screen->owner)
        buffer_puts(out, "\n");
    screen->owner = NULL;
}

static void take_screen(struct line_source *source, struct buffer *out) {
    if (source->screen->owner == source)
        return;
    screen_interrupt(source->screen, out);
    source->screen->owner = source;
    source->shown = 0;
    source->needs_label = true;
}

/* A carriage return starts the line over, label and all. */
static void put(struct line_source *source, const char *text, size_t size, struct buffer *out) {
    while (size > 0) {
        const char *turn = memchr(text, '\r', size);
        size_t part = turn ? (size_t)(turn - text) + 1 : size;
        if (source->needs_label && text != turn)
            buffer_puts(out, source->label);
        buffer_append(out, text, part);
        source->needs_label = turn != NULL;
        text += part;
        size -= part;
    }
}

static void show_line(struct line_source *source, struct buffer *out) {
    take_screen(source, out);
    put(source, buffer_text(&source->line) + source->shown, source->line.size - source->shown, out);
    source->shown = source->line.size;
}

static void forget(struct line_source *source, size_t size) {
    buffer_drop_front(&source->line, size);
    source->shown -= size;
}

static void end_line(struct line_source *source, struct buffer *out) {
    bool blank = source->line.size == 0 && source->screen->owner != source;
    show_line(source, out);
    buffer_puts(out, blank ? source->label : "");
    buffer_puts(out, "\n");
    forget(source, source->line.size);
    source->screen->owner = NULL;
}

void lines_show_unfinished(struct line_source *source, struct buffer *out) {
    if (source->line.size > source->shown)
        show_line(source, out);
}

void lines_feed(struct line_source *source, const char *data, size_t size, struct buffer *out) {
    if (!source->label[0]) {
        buffer_append(out, data, size);
        if (size > 0)
            source->screen->owner = data[size - 1] == '\n' ? NULL : source;
        return;
    }
    for (const char *end = NULL; (end = memchr(data, '\n', size)); data = end + 1) {
        buffer_append(&source->line, data, (size_t)(end - data));
        end_line(source, out);
        size -= (size_t)(end - data) + 1;
    }
    struct buffer *line = &source->line;
    buffer_append(line, data, size);
    /* A carriage return at the very end may be half of a CRLF. */
    const char *turn = line->size > 0 ? memrchr(line->data, '\r', line->size - 1) : NULL;
    if (turn || line->size >= LONGEST_LINE) {
        lines_show_unfinished(source, out);
        forget(source, line->size >= LONGEST_LINE ? line->size : (size_t)(turn - line->data));
    }
}

void lines_finish(struct line_source *source, struct buffer *out) {
    static const struct line_source finished;
    bool owns_screen = source->screen->owner == source;
    if (source->label[0] && (source->line.size > source->shown || owns_screen))
        end_line(source, out);
    else if (owns_screen)
        source->screen->owner = &finished;
    buffer_free(&source->line);
}

bool lines_at_prompt(const struct line_source *source) {
    const struct buffer *line = &source->line;
    return line->size >= 2 && line->data[line->size - 1] == ' ' && line->data[line->size - 2] &&
           strchr(")>:?]", line->data[line->size - 2]);
}
