#include "runtime/metrics/logbook.h"

#include <jansson.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/number.h"
#include "config/base/words.h"
#include "runtime/math/tree.h"
#include "runtime/protocol/result.h"

static size_t count_of(const struct buffer *list) {
    return list->size / sizeof(struct logged);
}

static struct logged *entry_at(const struct buffer *list, size_t index) {
    return (struct logged *)list->data + index;
}

/* A micro-batch's sums and means are the last of their kinds in the list. Leaves `*entry`
 * NULL for a value that is dropped. */
static int find_or_add(struct logbook *logbook, struct buffer *list, const char *name,
                       enum logged_kind kind, uint64_t place, struct logged **entry,
                       struct fault *fault) {
    if (!name || !*name || strlen(name) > LONGEST_METRIC_NAME || !utf8_valid(name, strlen(name)))
        return fail_as(ACCEL_ERROR_USAGE, fault,
                       "\"%.80s\" is no name for a logged value: use 1 to %d bytes of UTF-8",
                       name ? name : "", LONGEST_METRIC_NAME);
    size_t others = 0;
    for (size_t i = count_of(list); i-- > 0;) {
        *entry = entry_at(list, i);
        if (kind != LOGGED_AS_IS && (*entry)->kind != LOGGED_AS_IS && (*entry)->place != place)
            break;
        if ((*entry)->kind != kind)
            continue;
        if (strcmp((*entry)->name, name) == 0)
            return 0;
        others++;
    }
    if (others == MOST_METRICS && logbook->drops_excess) {
        logbook->has_dropped = true;
        *entry = NULL;
        return 0;
    }
    if (others == MOST_METRICS)
        return fail_as(ACCEL_ERROR_USAGE, fault,
                       "\"%s\" is over the limit of %d logged names a step", name, MOST_METRICS);
    *entry = buffer_extend(list, sizeof **entry);
    if (!*entry)
        return fail_memory(fault);
    **entry = (struct logged){.kind = kind};
    memcpy((*entry)->name, name, strlen(name));
    return 0;
}

int logbook_add(struct logbook *logbook, const char *name, enum logged_kind kind, uint64_t place,
                double value, struct fault *fault) {
    struct logged *entry = NULL;
    int result = find_or_add(logbook, &logbook->unsent, name, kind, place, &entry, fault);
    if (result < 0 || !entry)
        return result;
    entry->place = place;
    entry->value = kind == LOGGED_AS_IS ? value : entry->value + value;
    entry->times++;
    return 0;
}

int logbook_set(struct logbook *logbook, const char *name, double value, struct fault *fault) {
    struct logged *entry = NULL;
    int result = find_or_add(logbook, &logbook->values, name, LOGGED_AS_IS, 0, &entry, fault);
    if (result == 0 && entry)
        entry->value = value;
    return result;
}

static int by_name(const void *left, const void *right) {
    const struct logged *a = left, *b = right;
    int order = strcmp(a->name, b->name);
    return order ? order : (a->arrival > b->arrival) - (a->arrival < b->arrival);
}

/* The micro-batches' weights, and room for two numbers for each. */
struct totalling {
    const double *weights;
    uint64_t micro_batches;
    double *sums, *counted;
};

static double weighted_mean(const struct logged *entries, size_t count, struct totalling step) {
    memset(step.sums, 0, step.micro_batches * sizeof *step.sums);
    memset(step.counted, 0, step.micro_batches * sizeof *step.counted);
    for (const struct logged *entry = entries; entry < entries + count; entry++) {
        uint64_t number = entry->place - 1;
        double weight = step.counted[number] = step.weights[number];
        if (entry->kind == LOGGED_SUM)
            step.sums[number] = entry->value;
        else if (weight > 0) /* A mean over nothing is NaN. */
            step.sums[number] = entry->value / entry->times * weight;
    }
    return tree_total(step.sums, step.micro_batches) /
           tree_total(entries->kind == LOGGED_SUM ? step.weights : step.counted,
                      step.micro_batches);
}

/* The entries share a name. A value that was recorded as it is wins over sums and means. */
static int combine(struct logbook *logbook, const struct logged *entries, size_t count,
                   struct totalling step, struct fault *fault) {
    const struct logged *last = NULL;
    bool mixed = false;
    for (const struct logged *entry = entries; entry < entries + count; entry++) {
        if (entry->kind == LOGGED_AS_IS && (!last || entry->place > last->place))
            last = entry;
        mixed |= entry->kind != entries->kind;
    }
    if (mixed && !last)
        return fail_as(ACCEL_ERROR_USAGE, fault,
                       "\"%s\" is logged both as a sum and as a mean; give the two their own names",
                       entries->name);
    return logbook_set(logbook, entries->name,
                       last ? last->value : weighted_mean(entries, count, step), fault);
}

int logbook_settle(struct logbook *logbook, const double *weights, uint64_t micro_batches,
                   struct fault *fault) {
    struct buffer *received = &logbook->received;
    size_t count = count_of(received);
    if (count == 0 && !received->failed)
        return 0;
    double *room = received->failed ? NULL : calloc(2 * micro_batches + 1, sizeof *room);
    if (!room)
        return fail_memory(fault);
    for (size_t i = 0; i < count; i++)
        entry_at(received, i)->arrival = i;
    qsort(received->data, count, sizeof(struct logged), by_name);

    struct totalling step = {weights, micro_batches, room, room + micro_batches};
    int result = 0;
    for (size_t first = 0, end = 0; result == 0 && first < count; first = end) {
        const char *name = entry_at(received, first)->name;
        while (end < count && strcmp(entry_at(received, end)->name, name) == 0)
            end++;
        result = combine(logbook, entry_at(received, first), end - first, step, fault);
    }
    free(room);
    buffer_truncate(received, 0);
    return result;
}

void append_json_number(struct buffer *out, double value) {
    if (isfinite(value))
        buffer_puts(out, number_format(value).text);
    else
        buffer_puts(out, "null");
}

void logbook_format(struct logbook *logbook, struct buffer *members) {
    size_t count = count_of(&logbook->values);
    if (count > 0)
        qsort(logbook->values.data, count, sizeof(struct logged), by_name);
    for (size_t i = 0; i < count; i++) {
        const struct logged *entry = entry_at(&logbook->values, i);
        json_t *name = json_string(entry->name);
        char *quoted = json_dumps(name, JSON_ENCODE_ANY);
        members->failed |= !quoted;
        buffer_printf(members, "%s%s:", i > 0 ? "," : "", quoted ? quoted : "");
        append_json_number(members, entry->value);
        free(quoted);
        json_decref(name);
    }
}

void logbook_clear(struct logbook *logbook) {
    buffer_truncate(&logbook->values, 0);
}

void logbook_free(struct logbook *logbook) {
    buffer_free(&logbook->unsent);
    buffer_free(&logbook->received);
    buffer_free(&logbook->values);
}
