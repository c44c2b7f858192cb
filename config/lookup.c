/* Finding a setting by what the user typed, or else what they probably meant. */
#include "config/table.h"

#include <stdio.h>
#include <string.h>

#include "config/base/words.h"

static const char *const sections[] = {"launch",     "hooks",    "cluster",   "slurm",
                                       "supervisor", "training", "scheduler", "checkpoint",
                                       "metrics",    ENV_SECTION};

/* What other tools call our settings. */
static const struct {
    const char *key;
    enum setting_id id;
} foreign_names[] = {
    {"num_processes", LAUNCH_WORKERS},
    {"nproc_per_node", LAUNCH_WORKERS},
    {"gpu_ids", LAUNCH_GPUS},
    {"output_dir", LAUNCH_RUN_DIR},
    {"batch_size", TRAINING_GLOBAL_BATCH},
    {"max_grad_norm", TRAINING_CLIP_NORM},
    {"lr", SCHEDULER_LEARNING_RATE},
    {"warmup_steps", SCHEDULER_WARMUP},
    {"save_steps", CHECKPOINT_EVERY_STEPS},
};

const char *setting_key(enum setting_id id) {
    return strchr(setting_table[id].name, '.') + 1;
}

static int section_size(enum setting_id id) {
    return (int)strcspn(setting_table[id].name, ".");
}

static bool in_section(enum setting_id id, const char *section) {
    char own[32];
    snprintf(own, sizeof own, "%.*s", section_size(id), setting_table[id].name);
    return same_name(own, section);
}

int setting_check_section(const char *section, struct fault *fault) {
    struct suggestion near = {.typed = section};
    for (size_t i = 0; i < COUNT_OF(sections); i++) {
        if (same_name(section, sections[i]))
            return 0;
        suggestion_consider(&near, sections[i]);
    }
    if (near.best)
        return fail(fault, "unknown section [%.80s]; did you mean [%s]?", section, near.best);
    fault_set(fault, "unknown section [%.80s]; the sections are", section);
    for (size_t i = 0; i < COUNT_OF(sections); i++)
        fault_set(fault, "%s [%s]", fault->text, sections[i]);
    return -1;
}

static int likely_setting(const char *section, const char *key) {
    for (size_t i = 0; i < COUNT_OF(foreign_names); i++)
        if (same_name(key, foreign_names[i].key))
            return (int)foreign_names[i].id;
    struct suggestion near = {.typed = key};
    int best = -1;
    /* The named section goes first, and so wins a tie. */
    for (int own = 1; own >= 0; own--)
        for (enum setting_id id = 0; id < SETTING_COUNT; id++)
            if (in_section(id, section) == own && suggestion_consider(&near, setting_key(id)))
                best = (int)id;
    return best;
}

int setting_find(const char *section, const char *key, struct fault *fault) {
    if (*section && setting_check_section(section, fault) < 0)
        return -1;
    for (enum setting_id id = 0; id < SETTING_COUNT; id++)
        if (in_section(id, section) && same_name(key, setting_key(id)))
            return (int)id;

    if (*section)
        fault_set(fault, "unknown key \"%.80s\" in [%s]", key, section);
    else
        fault_set(fault, "\"%.80s\" is in no section", key);
    int likely = likely_setting(section, key);
    if (likely < 0)
        return fail(fault, "%s; `accel-launch --help-settings` lists the settings", fault->text);
    enum setting_id id = (enum setting_id)likely;
    if (in_section(id, section))
        return fail(fault, "%s; did you mean \"%s\"?", fault->text, setting_key(id));
    return fail(fault, "%s; did you mean \"%s\" in [%.*s]?", fault->text, setting_key(id),
                section_size(id), setting_table[id].name);
}

int setting_find_dotted(const char *name, struct fault *fault) {
    const char *dot = strchr(name, '.');
    char section[96];
    snprintf(section, sizeof section, "%.*s", dot ? (int)(dot - name) : 0, name);
    return setting_find(section, dot ? dot + 1 : name, fault);
}
