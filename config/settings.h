/* A set of resolved settings, each with the place it came from. Sources may be added in any
 * order: the highest layer wins. */
#pragma once

#include "config/base/clock.h"
#include "config/value.h"

enum { MOST_VARIABLES = 1024 };

enum layer {
    LAYER_DEFAULT,
    LAYER_PROGRAM,
    LAYER_FILE,
    LAYER_ENVIRONMENT,
    LAYER_FLAG,
    LAYER_PINNED, /* by the program, which refuses any other value */
};

struct setting {
    struct value value;
    char *origin; /* "accel.ini:7", "--grace", "ACCEL_TRAINING_SEED", "default" */
    enum layer layer;
};

/* A line of the [env] section. */
struct variable {
    char *name;
    struct setting setting;
};

struct settings {
    struct setting of[SETTING_COUNT];
    struct variable *variables;
    size_t variable_count;
    char *file; /* the configuration file that was read, if any */
};

/* Fills in our defaults. Call settings_free even if it fails. */
int settings_init(struct settings *settings, struct fault *fault);
void settings_free(struct settings *settings);

/* Every fault that these report starts with `origin`. */
int settings_set(struct settings *settings, enum setting_id id, const char *text, enum layer layer,
                 const char *origin, struct fault *fault);
int settings_set_named(struct settings *settings, const char *section, const char *key,
                       const char *text, enum layer layer, const char *origin, struct fault *fault);

/* Puts our default back. */
int settings_unset(struct settings *settings, enum setting_id id, struct fault *fault);
/* Puts our defaults back wherever `layer` has the last word. */
int settings_forget(struct settings *settings, enum layer layer, struct fault *fault);

/* Adds what `other` has above the defaults. */
int settings_merge(struct settings *settings, const struct settings *other, struct fault *fault);

/* Refuses combinations that are wrong whatever defaults a program brings. */
int settings_check(const struct settings *settings, struct fault *fault);

/* The runtime's settings with their origins, as the launcher hands them to a worker. */
void settings_pack(const struct settings *settings, struct buffer *out);
int settings_unpack(struct settings *settings, const char *data, size_t size, struct fault *fault);

/* False when it has no value, or when its rival overrides it. */
bool settings_has(const struct settings *settings, enum setting_id id);
/* Has a value that is not one of the setting's words. */
bool settings_has_number(const struct settings *settings, enum setting_id id);
bool settings_is(const struct settings *settings, enum setting_id id, const char *word);

static inline const char *settings_text(const struct settings *settings, enum setting_id id) {
    return settings->of[id].value.text;
}

static inline int settings_word(const struct settings *settings, enum setting_id id) {
    return settings->of[id].value.word;
}

/* These two give 0 for a word or no value. */
static inline uint64_t settings_count(const struct settings *settings, enum setting_id id) {
    return settings_has(settings, id) ? (uint64_t)settings->of[id].value.integer : 0;
}

static inline double settings_real(const struct settings *settings, enum setting_id id) {
    return settings_has(settings, id) ? settings->of[id].value.real : 0;
}

/* For a setting in seconds. */
static inline int64_t settings_ns(const struct settings *settings, enum setting_id id) {
    return ns_from_seconds(settings_real(settings, id));
}

static inline bool settings_have_hooks(const struct settings *settings) {
    return settings_has(settings, HOOKS_ON_FAILURE) ||
           settings_has(settings, HOOKS_ON_CHECKPOINT) || settings_has(settings, HOOKS_ON_END);
}

/* For messages: "training.seed = 3 (accel.ini:7)". */
struct citation {
    char text[320];
};
struct citation settings_cite(const struct settings *settings, enum setting_id id);
/* Its value in [env], or NULL. */
const char *settings_variable(const struct settings *settings, const char *name);
