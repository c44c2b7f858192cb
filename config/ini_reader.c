#include "config/ini_reader.h"

#include <stdio.h>
#include <string.h>

#include "config/base/words.h"
#include "config/encoding.h"

enum { LONGEST_CITED_PATH = 180, LONGEST_KEY = 198 };

struct reader {
    struct settings *settings;
    const char *name;
    const char *section;
    int line;
    char origin[256];
    struct fault *fault;
};

/* Besides ASCII: the no-break space, zero-width space and byte-order mark that pasting leaves. */
static const char *const blanks[] = {" ",        "\t",           "\f",          "\v",
                                     "\xC2\xA0", "\xE2\x80\x8B", "\xEF\xBB\xBF"};

static const struct {
    const char *open, *close;
} quotes[] = {{"\"", "\""}, {"'", "'"}, {"\u201C", "\u201D"}, {"\u2018", "\u2019"}};

static size_t blank_at(const char *text) {
    for (size_t i = 0; i < COUNT_OF(blanks); i++)
        if (starts_with(text, blanks[i]))
            return strlen(blanks[i]);
    return 0;
}

static char *skip_blanks(char *text) {
    while (blank_at(text))
        text += blank_at(text);
    return text;
}

static char *trim(char *text) {
    text = skip_blanks(text);
    char *end = text;
    for (char *next = text; *next; next = skip_blanks(next))
        end = ++next;
    *end = '\0';
    return text;
}

static bool is_comment_or_end(const char *text) {
    return *text == '\0' || *text == '#' || *text == ';';
}

/* Or else the end. A comment needs a blank before it, so that "a#b" and "x;y" stay whole. */
static char *find_comment(char *text) {
    while (*text && !(blank_at(text) > 0 && is_comment_or_end(text + blank_at(text))))
        text++;
    return text;
}

/* NULL if its quotes are wrong, and then `*problem` says how. */
static char *extract_value(char *raw, const char **problem) {
    char *start = skip_blanks(raw);
    for (size_t i = 0; i < COUNT_OF(quotes); i++) {
        if (!starts_with(start, quotes[i].open))
            continue;
        char *inside = start + strlen(quotes[i].open), *close = strstr(inside, quotes[i].close);
        if (close && is_comment_or_end(skip_blanks(close + strlen(quotes[i].close)))) {
            *close = '\0';
            return inside;
        }
        *problem = close ? "goes on after its closing quote; start a comment with #, or put the "
                           "whole value in the other kind of quotes"
                         : "lacks its closing quote";
        return NULL;
    }
    *find_comment(raw) = '\0';
    return trim(raw);
}

const char *ini_trailing_comment(char *line) {
    char *value = strpbrk(line, "=:") + 1, *start = skip_blanks(value);
    for (size_t i = 0; i < COUNT_OF(quotes); i++)
        if (starts_with(start, quotes[i].open))
            value = strstr(start + 1, quotes[i].close);
    char *comment = find_comment(value);
    while (*comment && comment > value && comment[-1] == ' ')
        comment--;
    return comment;
}

static int take_section(struct reader *reader, char *line) {
    char *close = strchr(line, ']');
    if (!close)
        return fail(reader->fault, "%s: \"%.80s\" lacks its closing ]", reader->origin, line);
    if (!is_comment_or_end(skip_blanks(close + 1)))
        return fail(reader->fault,
                    "%s: \"%.80s\" follows the section's name; give it a line of its own",
                    reader->origin, skip_blanks(close + 1));
    *close = '\0';
    reader->section = trim(line + 1);
    if (setting_check_section(reader->section, reader->fault) < 0)
        return fail(reader->fault, "%s: %s", reader->origin, reader->fault->text);
    return 0;
}

static int take_key(struct reader *reader, char *line) {
    char *separator = strpbrk(line, "=:");
    if (!separator || separator == line || separator > find_comment(line))
        return fail(reader->fault,
                    "%s: expected \"key = value\" or \"[section]\", but found \"%.80s\"; a comment "
                    "starts with #",
                    reader->origin, line);
    *separator = '\0';
    const char *key = trim(line), *problem = NULL, *value = extract_value(separator + 1, &problem);
    if (strlen(key) > LONGEST_KEY)
        return fail(reader->fault, "%s: the key \"%.40s...\" is longer than %d bytes",
                    reader->origin, key, LONGEST_KEY);
    if (!value)
        return fail(reader->fault, "%s: the value of %s %s", reader->origin, key, problem);
    if (!utf8_valid(value, strlen(value)))
        return fail(reader->fault, "%s: the value of %s is not UTF-8; save the file as UTF-8",
                    reader->origin, key);
    return settings_set_named(reader->settings, reader->section, key, value, LAYER_FILE,
                              reader->origin, reader->fault);
}

/* A long path loses its start, since the file's name and the line say more. */
static void advance_origin(struct reader *reader) {
    size_t size = strlen(reader->name), cut = size - min_u64(size, LONGEST_CITED_PATH);
    snprintf(reader->origin, sizeof reader->origin, "%s%s:%d", cut > 0 ? "..." : "",
             reader->name + cut, ++reader->line);
}

int ini_read(struct settings *settings, const char *name, const char *data, size_t size,
             struct fault *fault) {
    struct reader reader = {.settings = settings, .name = name, .section = "", .fault = fault};
    struct buffer text = {0};
    int result = encoding_normalise(data, size, &text, fault);
    if (result < 0)
        fault_set(fault, "%s: %s", name, fault->text);
    for (char *rest = text.data; rest && result >= 0;) {
        char *line = trim(strsep(&rest, "\n"));
        advance_origin(&reader);
        if (!is_comment_or_end(line))
            result = *line == '[' ? take_section(&reader, line) : take_key(&reader, line);
    }
    buffer_free(&text);
    return result < 0 ? -1 : 0;
}
