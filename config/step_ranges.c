#include "config/step_ranges.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* Moves past the number and the spaces around it. 0 if there is none; too large a one saturates. */
static uint64_t scan_step(const char **text) {
    *text += strspn(*text, " ");
    size_t digits = strspn(*text, "0123456789");
    uint64_t step = digits > 0 ? strtoull(*text, NULL, 10) : 0;
    *text += digits + strspn(*text + digits, " ");
    return step;
}

static int by_first(const void *left, const void *right) {
    const struct step_range *a = left, *b = right;
    return (a->first > b->first) - (a->first < b->first);
}

bool step_ranges_parse(struct step_ranges *ranges, const char *text, uint64_t last_allowed) {
    struct step_range given[MOST_STEP_RANGES];
    size_t count = 0;
    ranges->count = 0;
    do {
        struct step_range range;
        range.first = range.last = scan_step(&text);
        if (*text == '-') {
            text++;
            range.last = scan_step(&text);
        }
        if (range.first == 0 || range.last < range.first || range.last > last_allowed ||
            (*text && *text != ',') || count == MOST_STEP_RANGES)
            return false;
        given[count++] = range;
    } while (*text++);

    qsort(given, count, sizeof *given, by_first);
    ranges->of[ranges->count++] = given[0];
    for (size_t i = 1; i < count; i++) {
        struct step_range *before = &ranges->of[ranges->count - 1];
        if (given[i].first <= before->last + 1)
            before->last = max_u64(before->last, given[i].last);
        else
            ranges->of[ranges->count++] = given[i];
    }
    return true;
}

void step_ranges_format(const struct step_ranges *ranges, struct buffer *out) {
    for (size_t i = 0; i < ranges->count; i++) {
        buffer_printf(out, "%s%" PRIu64, i > 0 ? "," : "", ranges->of[i].first);
        if (ranges->of[i].last > ranges->of[i].first)
            buffer_printf(out, "-%" PRIu64, ranges->of[i].last);
    }
}

uint64_t step_ranges_run_from(const struct step_ranges *ranges, uint64_t step) {
    for (size_t i = 0; i < ranges->count && ranges->of[i].first <= step; i++)
        if (step <= ranges->of[i].last)
            return ranges->of[i].last - step + 1;
    return 0;
}

uint64_t step_ranges_first_difference(const struct step_ranges *a, const struct step_ranges *b) {
    static const struct step_range none = {UINT64_MAX, UINT64_MAX};
    for (size_t i = 0; i < a->count || i < b->count; i++) {
        struct step_range one = i < a->count ? a->of[i] : none;
        struct step_range other = i < b->count ? b->of[i] : none;
        if (one.first != other.first)
            return min_u64(one.first, other.first);
        if (one.last != other.last)
            return min_u64(one.last, other.last) + 1;
    }
    return UINT64_MAX;
}
