#include "runtime/api/overrides.h"

#include <string.h>

static bool is_kept(enum setting_id id) {
    /* The recipe remembers the schedule's total by itself. */
    return id == CHECKPOINT_KEEP || id == CHECKPOINT_KEEP_EVERY ||
           (setting_table[id].on_resume == RESUME_ANNOUNCED && id != SCHEDULER_TOTAL);
}

bool overrides_include(const struct settings *settings, enum setting_id id) {
    enum layer layer = settings->of[id].layer;
    return settings_has(settings, id) && layer > LAYER_PROGRAM && layer < LAYER_PINNED;
}

static bool is_decided(const struct settings *settings, enum setting_id id) {
    return settings_has(settings, id) && settings->of[id].layer > LAYER_PROGRAM;
}

json_t *overrides_record(const struct settings *settings) {
    json_t *chosen = json_object();
    for (enum setting_id id = FIRST_RUNTIME_SETTING; id < SETTING_COUNT; id++)
        if (is_kept(id) && overrides_include(settings, id))
            json_object_set_new(chosen, setting_table[id].name,
                                json_string(settings_text(settings, id)));
    return chosen;
}

int overrides_restore(struct settings *settings, const json_t *chosen, struct buffer *kept,
                      struct fault *fault) {
    for (enum setting_id id = FIRST_RUNTIME_SETTING; id < SETTING_COUNT; id++) {
        const char *text = json_string_value(json_object_get(chosen, setting_table[id].name));
        if (!text || is_decided(settings, id) || is_decided(settings, setting_rival(id)))
            continue;
        if (!settings_has(settings, id) || strcmp(text, settings_text(settings, id)) != 0)
            buffer_printf(kept, "%s%s = %s", kept->size > 0 ? ", " : "", setting_table[id].name,
                          text);
        if (settings_set(settings, id, text, LAYER_FILE, "an earlier start", fault) < 0)
            return -1;
    }
    return 0;
}

int overrides_recall(struct settings *settings, const json_t *chosen, const char *workers,
                     struct buffer *kept, struct fault *fault) {
    enum setting_id id = TRAINING_REFERENCE_WORKERS;
    if (overrides_restore(settings, chosen, kept, fault) < 0)
        return -1;
    return workers && !settings_has_number(settings, id)
               ? settings_set(settings, id, workers, LAYER_PINNED, "an earlier start", fault)
               : 0;
}
