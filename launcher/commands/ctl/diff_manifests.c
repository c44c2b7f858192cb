/* What two manifests say differently about how their runs were made. */
#include "launcher/commands/ctl/diff.h"

json_t *diff_entries(json_t *one, json_t *other) {
    json_t *differing = json_object(), *value = NULL;
    const char *name = NULL;
    json_object_foreach (one, name, value) {
        json_t *theirs = json_object_get(other, name);
        if (!json_equal(value, theirs))
            json_object_set_new(differing, name, json_pack("[OO?]", value, theirs));
    }
    json_object_foreach (other, name, value) {
        if (!json_object_get(one, name))
            json_object_set_new(differing, name, json_pack("[nO]", value));
    }
    return differing;
}

static json_t *samples_of(const struct manifest *manifest) {
    return manifest->samples == ACCEL_STREAM
               ? json_string("a stream")
               : json_sprintf("%llu", (unsigned long long)manifest->samples);
}

json_t *diff_settings(const struct manifest *manifest) {
    json_t *settings = json_object();
    json_object_update(settings, manifest->settings);
    /* A manifest leaves this one out while it is off. */
    if (!json_object_get(settings, "training.skip_steps"))
        json_object_set_new(settings, "training.skip_steps", json_string("off"));
    json_object_set_new(settings, "samples", samples_of(manifest));
    return settings;
}

json_t *diff_manifests(const struct manifest *one, const struct manifest *other) {
    json_t *ours = diff_settings(one), *theirs = diff_settings(other);
    json_t *settings = diff_entries(ours, theirs);
    json_decref(ours);
    json_decref(theirs);
    return json_pack("{so so so so}", "steps",
                     json_pair(json_count(one->cursor.step), json_count(other->cursor.step)),
                     "workers", json_pair(json_count(one->workers), json_count(other->workers)),
                     "settings", settings, "environment",
                     diff_entries(one->environment, other->environment));
}
