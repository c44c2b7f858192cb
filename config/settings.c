#include "config/settings.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/words.h"

static void clear(struct setting *setting) {
    free(setting->value.text);
    free(setting->origin);
    *setting = (struct setting){.value.word = NOT_A_WORD};
}

int settings_init(struct settings *settings, struct fault *fault) {
    *settings = (struct settings){0};
    return settings_forget(settings, LAYER_DEFAULT, fault);
}

int settings_unset(struct settings *settings, enum setting_id id, struct fault *fault) {
    const char *fallback = setting_table[id].fallback;
    clear(&settings->of[id]);
    return fallback ? settings_set(settings, id, fallback, LAYER_DEFAULT, "default", fault) : 0;
}

int settings_forget(struct settings *settings, enum layer layer, struct fault *fault) {
    for (enum setting_id id = 0; id < SETTING_COUNT; id++)
        if (settings->of[id].layer == layer && settings_unset(settings, id, fault) < 0)
            return -1;
    return 0;
}

void settings_free(struct settings *settings) {
    for (enum setting_id id = 0; id < SETTING_COUNT; id++)
        clear(&settings->of[id]);
    for (size_t i = 0; i < settings->variable_count; i++) {
        free(settings->variables[i].name);
        clear(&settings->variables[i].setting);
    }
    free(settings->variables);
    free(settings->file);
    *settings = (struct settings){0};
}

/* Takes `value` over, whether or not it is kept. */
static int store(struct setting *setting, const char *name, struct value value, enum layer layer,
                 const char *origin, struct fault *fault) {
    struct setting candidate = {.value = value, .layer = layer, .origin = strdup(origin)};
    int result = 0;
    if (!value.text || !candidate.origin) {
        result = fail(fault, "%s: out of memory", origin);
    } else if (setting->value.text && layer == LAYER_FILE && setting->layer == LAYER_FILE) {
        result = fail(fault, "%s: %s is already set at %s; remove one of the two", origin, name,
                      setting->origin);
    } else if (layer >= setting->layer) {
        clear(setting);
        *setting = candidate;
        return 0;
    }
    clear(&candidate);
    return result;
}

int settings_set(struct settings *settings, enum setting_id id, const char *text, enum layer layer,
                 const char *origin, struct fault *fault) {
    enum setting_id rival = setting_rival(id);
    if (rival != id && settings_text(settings, rival) && settings->of[rival].layer == layer)
        return fail(fault, "%s: %s conflicts with %s; keep only one of the two", origin,
                    setting_table[id].name, settings_cite(settings, rival).text);
    struct value value;
    if (value_parse(id, text, &value, fault) < 0)
        return fail(fault, "%s: %s", origin, fault->text);
    return store(&settings->of[id], setting_table[id].name, value, layer, origin, fault);
}

static bool is_variable_name(const char *name) {
    static const char allowed[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_";
    return *name && name[strspn(name, allowed)] == '\0' && !(*name >= '0' && *name <= '9');
}

static struct variable *find_or_add_variable(struct settings *settings, const char *name) {
    for (size_t i = 0; i < settings->variable_count; i++)
        if (strcmp(settings->variables[i].name, name) == 0)
            return &settings->variables[i];
    if (!settings->variables)
        settings->variables = calloc(MOST_VARIABLES, sizeof *settings->variables);
    if (!settings->variables || settings->variable_count == MOST_VARIABLES)
        return NULL;
    struct variable *added = &settings->variables[settings->variable_count];
    added->name = strdup(name);
    if (!added->name)
        return NULL;
    settings->variable_count++;
    return added;
}

static int set_variable(struct settings *settings, const char *name, const char *text,
                        enum layer layer, const char *origin, struct fault *fault) {
    if (!is_variable_name(name))
        return fail(fault, "%s: \"%.80s\" is no name for a variable; use letters, digits and _",
                    origin, name);
    struct variable *variable = find_or_add_variable(settings, name);
    if (!variable)
        return fail(fault, "%s: [env] has room for %d variables", origin, MOST_VARIABLES);
    struct value value = {.text = strdup(text), .word = NOT_A_WORD};
    return store(&variable->setting, name, value, layer, origin, fault);
}

int settings_set_named(struct settings *settings, const char *section, const char *key,
                       const char *text, enum layer layer, const char *origin,
                       struct fault *fault) {
    if (strlen(text) > LONGEST_VALUE)
        return fail(fault, "%s: the value of %.80s has %zu bytes; the limit is %d", origin, key,
                    strlen(text), LONGEST_VALUE);
    if (same_name(section, ENV_SECTION))
        return set_variable(settings, key, text, layer, origin, fault);
    int id = setting_find(section, key, fault);
    if (id < 0)
        return fail(fault, "%s: %s", origin, fault->text);
    return settings_set(settings, (enum setting_id)id, text, layer, origin, fault);
}

int settings_merge(struct settings *settings, const struct settings *other, struct fault *fault) {
    int result = 0;
    for (enum setting_id id = 0; result == 0 && id < SETTING_COUNT; id++) {
        const struct setting *from = &other->of[id];
        if (from->layer != LAYER_DEFAULT)
            result = settings_set(settings, id, from->value.text, from->layer, from->origin, fault);
    }
    for (size_t i = 0; result == 0 && i < other->variable_count; i++) {
        const struct setting *from = &other->variables[i].setting;
        result = set_variable(settings, other->variables[i].name, from->value.text, from->layer,
                              from->origin, fault);
    }
    return result;
}

bool settings_has(const struct settings *settings, enum setting_id id) {
    const struct setting *own = &settings->of[id], *rival = &settings->of[setting_rival(id)];
    return own->value.text && !(rival->value.text && rival->layer > own->layer);
}

bool settings_has_number(const struct settings *settings, enum setting_id id) {
    return settings_has(settings, id) && settings_word(settings, id) == NOT_A_WORD;
}

bool settings_is(const struct settings *settings, enum setting_id id, const char *word) {
    return settings_word(settings, id) != NOT_A_WORD &&
           strcmp(settings_text(settings, id), word) == 0;
}

struct citation settings_cite(const struct settings *settings, enum setting_id id) {
    const struct setting *setting = &settings->of[id];
    struct citation citation;
    if (setting->value.text)
        snprintf(citation.text, sizeof citation.text, "%s = %.80s (%s)", setting_table[id].name,
                 setting->value.text, setting->origin);
    else
        snprintf(citation.text, sizeof citation.text, "%s (not set)", setting_table[id].name);
    return citation;
}

int settings_check(const struct settings *settings, struct fault *fault) {
    static const struct {
        enum setting_id part, whole;
    } limits[] = {
        {TRAINING_MICRO_BATCH, TRAINING_GLOBAL_BATCH},
        {SCHEDULER_WARMUP, SCHEDULER_TOTAL},
        {SCHEDULER_DECAY, SCHEDULER_TOTAL},
    };
    for (size_t i = 0; i < COUNT_OF(limits); i++) {
        enum setting_id part = limits[i].part, whole = limits[i].whole;
        if (settings_has_number(settings, whole) &&
            settings_count(settings, part) > settings_count(settings, whole))
            return fail(fault, "%s is more than %s; lower the first or raise the second",
                        settings_cite(settings, part).text, settings_cite(settings, whole).text);
    }
    return 0;
}

/* Each setting is a byte for its layer, then its name, value and origin, each ending in NUL. */
void settings_pack(const struct settings *settings, struct buffer *out) {
    for (enum setting_id id = FIRST_PACKED_SETTING; id < SETTING_COUNT; id++) {
        const struct setting *setting = &settings->of[id];
        if (setting->layer != LAYER_DEFAULT)
            buffer_printf(out, "%c%s%c%s%c%.200s%c", (int)setting->layer, setting_table[id].name, 0,
                          setting->value.text, 0, setting->origin, 0);
    }
}

int settings_unpack(struct settings *settings, const char *data, size_t size, struct fault *fault) {
    for (const char *end = data + size; data < end;) {
        enum layer layer = (enum layer)(unsigned char)*data++;
        const char *fields[3];
        for (size_t i = 0; i < COUNT_OF(fields); i++) {
            const char *stop = memchr(data, '\0', (size_t)(end - data));
            if (!stop)
                return fail(fault, "the launcher's settings are cut short");
            fields[i] = data;
            data = stop + 1;
        }
        int id = setting_find_dotted(fields[0], fault);
        if (id < 0 ||
            settings_set(settings, (enum setting_id)id, fields[1], layer, fields[2], fault) < 0)
            return -1;
    }
    return 0;
}

const char *settings_variable(const struct settings *settings, const char *name) {
    for (size_t i = 0; i < settings->variable_count; i++)
        if (strcmp(settings->variables[i].name, name) == 0)
            return settings->variables[i].setting.value.text;
    return NULL;
}
