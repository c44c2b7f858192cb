#include "config/value.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "config/base/number.h"
#include "config/base/words.h"
#include "config/step_ranges.h"

/* Other ways to say a word, tried when a setting has that word and the text is not yet valid. */
static const struct {
    const char *word;
    const char *spellings[9];
} synonyms[] = {
    {"on", {"yes", "true", "y", "1", "enabled"}},
    {"off", {"no", "false", "n", "0", "0.0", "none", "never", "disabled"}},
    {"never", {"no", "false", "off", "n", "0"}},
    {"none", {"no", "false", "off"}},
};

static int find_word(const struct setting_spec *spec, const char *text) {
    for (int i = 0; spec->words && spec->words[i]; i++)
        if (same_name(text, spec->words[i]))
            return i;
    return NOT_A_WORD;
}

static bool is_synonym(const char *text, const char *word) {
    for (size_t i = 0; i < COUNT_OF(synonyms); i++)
        for (const char *const *other = synonyms[i].spellings; *other; other++)
            if (strcmp(synonyms[i].word, word) == 0 && same_name(text, *other))
                return true;
    return false;
}

static int find_synonym(enum setting_id id, const char *text) {
    const struct setting_spec *spec = &setting_table[id];
    for (int i = 0; spec->words && spec->words[i]; i++)
        if (is_synonym(text, spec->words[i]))
            return i;
    return id == CHECKPOINT_RESUME && is_synonym(text, "on") ? RESUME_AUTO : NOT_A_WORD;
}

/* Takes 1000, +1000, 1_000 and 1e3, but not 1.000, which half the world reads as one. */
static bool parse_integer(const char *text, struct value *value) {
    char digits[64] = "";
    size_t size = 0;
    for (const char *next = text + (*text == '+'); *next; next++) {
        if (size + 1 == sizeof digits)
            return false;
        if (*next != '_' || size == 0)
            digits[size++] = *next;
    }
    if (number_parse_count(digits, &value->integer)) {
        value->real = (double)value->integer;
        return true;
    }
    /* A double would round more digits than DBL_DIG, and so give another number in silence. */
    const char *end = number_scan(digits, &value->real), *exponent = strpbrk(digits, "eE");
    if (!end || *end || !exponent || exponent - digits > DBL_DIG ||
        value->real != floor(value->real) || fabs(value->real) > 1e18)
        return false;
    value->integer = (int64_t)value->real;
    return true;
}

static bool parse_time(const char *text, double *seconds) {
    static const struct {
        double seconds;
        const char *names[6];
    } units[] = {
        {0.001, {"ms"}},
        {1, {"", "s", "sec", "second", "seconds"}},
        {60, {"m", "min", "minute", "minutes"}},
        {3600, {"h", "hour", "hours"}},
        {86400, {"d", "day", "days"}},
    };
    const char *unit = number_scan(text, seconds);
    if (!unit)
        return false;
    unit += strspn(unit, " ");
    for (size_t i = 0; i < COUNT_OF(units); i++) {
        for (const char *const *name = units[i].names; *name; name++) {
            if (same_name(unit, *name)) {
                *seconds *= units[i].seconds;
                return true;
            }
        }
    }
    return false;
}

static void append_number(struct buffer *out, enum setting_type type, double number) {
    number += 0.0; /* turns -0 into 0 */
    if (type != TYPE_TIME)
        buffer_puts(out, number_format(number).text);
    else if (number > 0 && fmod(number, 3600) == 0)
        buffer_printf(out, "%sh", number_format(number / 3600).text);
    else if (number > 0 && fmod(number, 60) == 0)
        buffer_printf(out, "%sm", number_format(number / 60).text);
    else
        buffer_printf(out, "%ss", number_format(number).text);
}

static void append_steps(struct buffer *out, const struct setting_spec *spec, const char *text) {
    struct step_ranges ranges;
    step_ranges_parse(&ranges, text, (uint64_t)spec->most);
    step_ranges_format(&ranges, out);
}

static bool parse_by_type(const struct setting_spec *spec, const char *text, struct value *value) {
    bool parsed = false;
    switch (spec->type) {
    case TYPE_WORD:
        return false;
    case TYPE_TEXT:
        return *text != '\0';
    case TYPE_STEPS:
        return step_ranges_parse(&(struct step_ranges){0}, text, (uint64_t)spec->most);
    case TYPE_INTEGER:
        parsed = parse_integer(text, value);
        break;
    case TYPE_REAL: {
        const char *end = number_scan(text, &value->real);
        parsed = end && !*end;
        break;
    }
    case TYPE_TIME:
        parsed = parse_time(text, &value->real);
        break;
    }
    return parsed && value->real >= spec->least && value->real <= spec->most;
}

void value_describe(enum setting_id id, struct buffer *out) {
    static const char *const kinds[] = {
        [TYPE_WORD] = "",         [TYPE_INTEGER] = "a whole number",
        [TYPE_REAL] = "a number", [TYPE_TIME] = "a time (90, 90s, 10m, 2h)",
        [TYPE_TEXT] = "text",     [TYPE_STEPS] = "steps"};
    const struct setting_spec *spec = &setting_table[id];
    buffer_puts(out, kinds[spec->type]);
    if (spec->type != TYPE_WORD && spec->type != TYPE_TEXT) {
        buffer_puts(out, " from ");
        append_number(out, spec->type, spec->least);
        buffer_puts(out, " to ");
        if (spec->most >= (double)INT64_MAX)
            buffer_printf(out, "%" PRId64, INT64_MAX);
        else
            append_number(out, spec->type, spec->most);
    }
    if (spec->type == TYPE_STEPS)
        buffer_printf(out, " in up to %d ranges (120-135,300)", MOST_STEP_RANGES);
    for (size_t i = 0; spec->words && spec->words[i]; i++) {
        if (i > 0 || spec->type != TYPE_WORD)
            buffer_puts(out, spec->words[i + 1] ? ", " : " or ");
        buffer_puts(out, spec->words[i]);
    }
}

static int explain(enum setting_id id, const char *text, struct fault *fault) {
    const struct setting_spec *spec = &setting_table[id];
    struct buffer accepted = {0};
    value_describe(id, &accepted);
    if (*text)
        fault_set(fault, "%s is \"%.80s\", but must be %s", spec->name, text,
                  buffer_text(&accepted));
    else
        fault_set(fault, "%s has no value; give it %s, or leave it out", spec->name,
                  buffer_text(&accepted));
    buffer_free(&accepted);

    if (strpbrk(text, "#;"))
        return fail(fault, "%s; a comment needs a space before it", fault->text);
    struct suggestion near = {.typed = text};
    for (size_t i = 0; spec->words && spec->words[i]; i++)
        suggestion_consider(&near, spec->words[i]);
    if (near.best)
        return fail(fault, "%s; did you mean \"%s\"?", fault->text, near.best);
    if (spec->type != TYPE_WORD && spec->type != TYPE_STEPS && strchr(text, ','))
        return fail(fault, "%s; write numbers without commas, as in 10000 or 0.5", fault->text);
    return -1;
}

int value_parse(enum setting_id id, const char *text, struct value *value, struct fault *fault) {
    const struct setting_spec *spec = &setting_table[id];
    *value = (struct value){.word = find_word(spec, text)};
    /* It would make a folder named "~", which invites an `rm -r ~`. */
    if (spec->is_path && *text == '~')
        return fail(fault, "%s is \"%.80s\", but ~ is not expanded here; write the full path",
                    spec->name, text);
    if (value->word == NOT_A_WORD && !parse_by_type(spec, text, value)) {
        *value = (struct value){.word = find_synonym(id, text)};
        if (value->word == NOT_A_WORD)
            return explain(id, text, fault);
    }

    struct buffer canonical = {0};
    if (value->word != NOT_A_WORD)
        buffer_puts(&canonical, spec->words[value->word]);
    else if (spec->type == TYPE_TEXT)
        buffer_puts(&canonical, text);
    else if (spec->type == TYPE_STEPS)
        append_steps(&canonical, spec, text);
    else if (spec->type == TYPE_INTEGER)
        buffer_printf(&canonical, "%" PRId64, value->integer);
    else
        append_number(&canonical, spec->type, value->real);
    if (canonical.failed) {
        buffer_free(&canonical);
        return fail(fault, "out of memory");
    }
    value->text = canonical.data;
    return 0;
}
