#include "launcher/report/excerpt.h"

#include <string.h>

#include "config/base/words.h"

enum { MOST_LINES = 15, MOST_FRAMES = 30, LONGEST_SHOWN = 400 };

/* As a terminal would leave it: after its last redraw, and without escape sequences. */
static void append_plain_line(struct buffer *out, const char *line, size_t size) {
    while (size > 0 && line[size - 1] == '\r')
        size--;
    const char *turn = memrchr(line, '\r', size), *end = line + size;
    size_t start = out->size;
    for (const char *next = turn ? turn + 1 : line; next < end; next++) {
        if (out->size - start == LONGEST_SHOWN) {
            buffer_puts(out, "...");
            break;
        }
        if (*next == '\033' && next + 1 < end && next[1] == '[')
            for (next += 2; next + 1 < end && *next < '@';)
                next++;
        else if ((unsigned char)*next >= ' ' || *next == '\t')
            buffer_append(out, next, 1);
    }
    if (out->size > start)
        buffer_puts(out, "\n");
}

static void keep_last_lines(struct buffer *lines) {
    const char *text = buffer_text(lines);
    size_t count = 0, at = lines->size;
    while (at > 0 && (text[at - 1] != '\n' || count++ < MOST_LINES))
        at--;
    buffer_drop_front(lines, at);
}

/* The frames of the thread that took the signal, or else of the last, which is the main one. */
static void extract_frames(char *dump, struct buffer *stack) {
    bool settled = false;
    for (int frames = 0; dump;) {
        const char *line = strsep(&dump, "\n");
        bool current = starts_with(line, "Current thread");
        if (current || starts_with(line, "Thread 0x") || starts_with(line, "Stack (")) {
            if (settled)
                return;
            settled = current;
            frames = 0;
            buffer_truncate(stack, 0);
        } else if (starts_with(line, "  File ") && frames++ < MOST_FRAMES) {
            buffer_printf(stack, "%s\n", line + 2);
        }
    }
}

struct excerpt excerpt_make(const struct buffer *tail) {
    struct excerpt excerpt = {0};
    struct buffer *lines = &excerpt.last_lines;
    for (size_t at = 0; at < tail->size;) {
        const char *end = memchr(tail->data + at, '\n', tail->size - at);
        size_t size = end ? (size_t)(end - tail->data) - at : tail->size - at;
        append_plain_line(lines, tail->data + at, size);
        at += size + 1;
    }
    char *dump = lines->data ? strstr(lines->data, "Fatal Python error: ") : NULL;
    if (dump) {
        struct buffer copy = {0};
        buffer_puts(&copy, dump);
        extract_frames(copy.data, &excerpt.python_stack);
        buffer_free(&copy);
        if (excerpt.python_stack.size > 0)
            buffer_truncate(lines, (size_t)(dump - lines->data));
    }
    keep_last_lines(lines);
    return excerpt;
}

void excerpt_free(struct excerpt *excerpt) {
    buffer_free(&excerpt->last_lines);
    buffer_free(&excerpt->python_stack);
}

static bool mentions(const struct buffer *text, const char *const *phrases) {
    for (; *phrases; phrases++)
        if (memmem(buffer_text(text), text->size, *phrases, strlen(*phrases)))
            return true;
    return false;
}

/* The whole tail is searched, since a long C++ stack may follow the exception. */
bool excerpt_lost_store(const struct buffer *tail) {
    static const char *const errors[] = {"DistNetworkError", "via c10d key-value store", NULL};
    static const char *const closures[] = {"Broken pipe", "Connection reset by peer",
                                           "Connection was likely closed", "got 0 bytes", NULL};
    return mentions(tail, errors) && mentions(tail, closures);
}

bool excerpt_blames_peer(const struct buffer *tail) {
    static const char *const complaints[] = {"Connection closed by peer",
                                             "Connection reset by peer", "remote process exited",
                                             "Connection was likely closed", NULL};
    struct excerpt excerpt = excerpt_make(tail);
    bool found = mentions(&excerpt.last_lines, complaints);
    excerpt_free(&excerpt);
    return found || excerpt_lost_store(tail);
}
