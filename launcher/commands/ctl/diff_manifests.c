/* What two manifests say differently about how their runs were made. */
#include "launcher/commands/ctl/diff.h"

/* Each name whose values differ, with both. An entry that one of the two lacks is null there. */
static json_t *compare_entries(json_t *one, json_t *other) {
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

json_t *diff_manifests(const struct manifest *one, const struct manifest *other) {
    json_t *settings = compare_entries(one->settings, other->settings);
    if (one->samples != other->samples)
        json_object_set_new(settings, "samples", json_pair(samples_of(one), samples_of(other)));
    return json_pack("{so so so so}", "steps",
                     json_pair(json_count(one->cursor.step), json_count(other->cursor.step)),
                     "workers", json_pair(json_count(one->workers), json_count(other->workers)),
                     "settings", settings, "environment",
                     compare_entries(one->environment, other->environment));
}
