#include "config/base/words.h"

#include <string.h>

enum { LONGEST_NAME = 64 };

bool starts_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

bool ends_with(const char *text, const char *suffix) {
    size_t size = strlen(text), suffix_size = strlen(suffix);
    return size >= suffix_size && strcmp(text + size - suffix_size, suffix) == 0;
}

/* Not tolower(), which a Turkish locale changes. */
static int fold(char letter) {
    if (letter == '-')
        return '_';
    return letter >= 'A' && letter <= 'Z' ? letter - 'A' + 'a' : letter;
}

bool same_name(const char *a, const char *b) {
    return strlen(a) == strlen(b) && starts_with_name(a, b);
}

bool starts_with_name(const char *text, const char *prefix) {
    while (*prefix && fold(*text) == fold(*prefix)) {
        text++;
        prefix++;
    }
    return !*prefix;
}

bool is_among(const char *word, const char *list) {
    size_t size = strlen(word);
    if (size == 0 || strchr(word, ' '))
        return false;
    for (; (list = strchr(list, ' ')); list++)
        if (starts_with_name(list + 1, word) && list[1 + size] == ' ')
            return true;
    return false;
}

/* Edits from `a` to `b`, where swapping two neighbours counts as one. */
static size_t edit_distance(const char *a, size_t a_size, const char *b, size_t b_size) {
    size_t cost[LONGEST_NAME + 1][LONGEST_NAME + 1] = {{0}};
    for (size_t i = 0; i <= a_size; i++) {
        for (size_t j = 0; j <= b_size; j++) {
            if (i == 0 || j == 0) {
                cost[i][j] = i + j;
                continue;
            }
            size_t best = cost[i - 1][j - 1] + (fold(a[i - 1]) != fold(b[j - 1]));
            best = min_u64(best, min_u64(cost[i - 1][j], cost[i][j - 1]) + 1);
            if (i > 1 && j > 1 && fold(a[i - 1]) == fold(b[j - 2]) &&
                fold(a[i - 2]) == fold(b[j - 1]))
                best = min_u64(best, cost[i - 2][j - 2] + 1);
            cost[i][j] = best;
        }
    }
    return cost[a_size][b_size];
}

bool suggestion_consider(struct suggestion *suggestion, const char *candidate) {
    const char *typed = suggestion->typed;
    size_t typed_size = strlen(typed), size = strlen(candidate);
    if (typed_size > LONGEST_NAME || size > LONGEST_NAME)
        return false;
    size_t distance = edit_distance(typed, typed_size, candidate, size);
    bool contained = min_u64(typed_size, size) >= 4 &&
                     (strcasestr(typed, candidate) || strcasestr(candidate, typed));
    if (distance > max_u64(1, size / 3) && !contained)
        return false;
    if (suggestion->best && distance >= suggestion->distance)
        return false;
    suggestion->best = candidate;
    suggestion->distance = distance;
    return true;
}

/* The size of the character that starts `text`, or 0 if it is malformed. */
static size_t character_size(const unsigned char *text, size_t available) {
    static const uint32_t smallest[] = {0, 0, 0x80, 0x800, 0x10000};
    if (text[0] < 0x80)
        return 1;
    if (text[0] < 0xC0 || text[0] > 0xF4)
        return 0;
    size_t size = 2U + (text[0] >= 0xE0) + (text[0] >= 0xF0);
    if (size > available)
        return 0;
    uint32_t code = text[0] & (0x7FU >> size);
    for (size_t i = 1; i < size; i++) {
        if ((text[i] & 0xC0) != 0x80)
            return 0;
        code = code << 6 | (text[i] & 0x3FU);
    }
    bool surrogate = code >= 0xD800 && code <= 0xDFFF;
    return code < smallest[size] || code > 0x10FFFF || surrogate ? 0 : size;
}

bool utf8_valid(const char *text, size_t size) {
    for (size_t at = 0; at < size;) {
        size_t step = character_size((const unsigned char *)text + at, size - at);
        if (step == 0)
            return false;
        at += step;
    }
    return true;
}

void utf8_append_repaired(struct buffer *out, const char *text, size_t size) {
    for (size_t at = 0; at < size;) {
        size_t step = character_size((const unsigned char *)text + at, size - at);
        if (step == 0)
            buffer_puts(out, "\xEF\xBF\xBD");
        else
            buffer_append(out, text + at, step);
        at += max_u64(step, 1);
    }
}
