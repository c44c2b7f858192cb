/* The lines are scanned in place, as the runtime writes them. Parsing each with jansson would take
 * ten times as long, so jansson only decodes a name when that first comes. */
#include "launcher/commands/ctl/logged.h"

#include <math.h>
#include <string.h>

#include "config/base/number.h"
#include "launcher/base/support.h"
#include "runtime/store/metrics_lines.h"

#define USER_KEY ",\"user\":{"

/* This is enough for the longest name, even if each of its bytes is escaped in six. */
enum { QUOTED_NAME_BYTES = 512 };

/* The size of the JSON string at the start of `text`, with its quotes, or 0 if there is none. */
static size_t quoted_size(const char *text) {
    if (*text != '"')
        return 0;
    size_t size = 1;
    while (text[size] && text[size] != '"')
        size += text[size] == '\\' && text[size + 1] ? 2 : 1;
    return text[size] ? size + 1 : 0;
}

/* NULL if the name is malformed, or if it is new and there is no room. */
static struct series *series_named(struct logged_values *values, const char *quoted) {
    const json_t *index = json_object_get(values->indices, quoted);
    if (index)
        return &values->named[json_integer_value(index)].series;
    if (values->count == MOST_NAMES) {
        values->has_more = true;
        return NULL;
    }
    json_t *name = json_loads(quoted, JSON_DECODE_ANY, NULL);
    if (!name)
        return NULL;
    if (!values->indices)
        values->indices = must_have(json_object());
    json_object_set_new(values->indices, quoted, json_integer((json_int_t)values->count));
    struct named_series *named = &values->named[values->count++];
    named->name = format_text("%s", json_string_value(name));
    json_decref(name);
    return &named->series;
}

/* Adds one member, and returns the next, or NULL if there is none. */
static const char *add_member(struct logged_values *values, uint64_t step, const char *member) {
    char quoted[QUOTED_NAME_BYTES];
    size_t size = quoted_size(member);
    if (size == 0 || size >= sizeof quoted || member[size] != ':')
        return NULL;
    memcpy(quoted, member, size);
    quoted[size] = '\0';
    const char *figure = member + size + 1;
    double value = NAN;
    const char *end =
        starts_with(figure, "null") ? figure + strlen("null") : number_scan(figure, &value);
    struct series *series = end ? series_named(values, quoted) : NULL;
    if (series)
        series_add(series, step, value);
    return end && *end == ',' ? end + 1 : NULL;
}

void logged_add_line(struct logged_values *values, const char *line) {
    const char *member = starts_with(line, METRICS_STEP_KEY) ? strstr(line, USER_KEY) : NULL;
    uint64_t step = member ? strtoull(line + strlen(METRICS_STEP_KEY), NULL, 10) : 0;
    if (!member || step > LAST_STEP)
        return;
    for (member += strlen(USER_KEY); member;)
        member = add_member(values, step, member);
}

const struct series *logged_find(const struct logged_values *values, const char *name) {
    for (size_t i = 0; i < values->count; i++)
        if (strcmp(values->named[i].name, name) == 0)
            return &values->named[i].series;
    return NULL;
}

void logged_free(struct logged_values *values) {
    for (size_t i = 0; i < values->count; i++) {
        free(values->named[i].name);
        series_free(&values->named[i].series);
    }
    json_decref(values->indices);
}
