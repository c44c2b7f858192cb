/* Comparing what people type: names in any spelling, near misses, and text encodings. */
#pragma once

#include "config/base/buffer.h"

bool starts_with(const char *text, const char *prefix);
bool ends_with(const char *text, const char *suffix);

/* Equal but for letter case, and dashes in place of underscores. */
bool same_name(const char *a, const char *b);
/* Begins with `prefix`, in the sense of same_name. */
bool starts_with_name(const char *text, const char *prefix);
/* Whether `word`, in any letter case, is in a list such as " yes no ". */
bool is_among(const char *word, const char *list);

/* Finds the candidate that `typed` is most likely a slip for. Set `typed` and zero the rest. */
struct suggestion {
    const char *typed;
    const char *best; /* NULL while nothing is near */
    size_t distance;
};

/* True if `candidate` is the new best. */
bool suggestion_consider(struct suggestion *suggestion, const char *candidate);

bool utf8_valid(const char *text, size_t size);
/* Appends `text` with U+FFFD in place of each byte that is not UTF-8. */
void utf8_append_repaired(struct buffer *out, const char *text, size_t size);
