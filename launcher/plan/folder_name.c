/* The folder is accel-runs/slurm-JOB-KEY. The key joins two hashes: one of the command, which a
 * requeue repeats as it was, and one of the settings, whose file may be edited meanwhile.
 *
 * Within one start of the job, each key has its own folder. The command alone would not do, since a
 * sweep may rewrite one file between its runs. After a requeue, a key that has no folder takes over
 * the earlier start's folder that is most like it, and the runtime then announces or refuses what
 * has changed. A link .start-N in the folder holds the key that uses it in start N. That keeps the
 * next run of a sweep out, and gives the job's other launchers the same answer. */
#include "launcher/plan/folder_name.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "config/base/names.h"
#include "config/base/number.h"
#include "runtime/protocol/run_folder.h"
#include "runtime/store/checksum.h"

enum { HASH_DIGITS = 8, KEY_DIGITS = 2 * HASH_DIGITS };

struct key {
    char text[KEY_DIGITS + 1];
};

/* How surely a folder belongs to this run. */
enum likeness {
    UNLIKE,
    OLD_SAME_FLAGS,    /* an earlier release named it, and its records fit the command line */
    OLD_SAME_SETTINGS, /* they fit the file too */
    SAME_COMMAND,      /* the file has been edited */
    SAME_SETTINGS,     /* the file has another name, as one from mktemp does */
    SAME_KEY,
};

struct search {
    const struct plan *plan;
    int start; /* how often the job has been requeued */
    char prefix[64];
    struct key key, of_last_release, before_keys;
};

struct choice {
    struct path folder;
    enum likeness likeness;
    int equals;             /* how many folders have that likeness */
    struct buffer left_out; /* those with a checkpoint that this run might have been meant to use */
};

/* A user changes these between two starts of one run, even on the command line. */
static bool is_set_in_mid_run(enum setting_id id) {
    return id == TRAINING_SHARD || id == TRAINING_SHARD_COPIES || id == TRAINING_SKIP_STEPS ||
           id == CHECKPOINT_KEEP_EVERY;
}

/* The table calls the last two free, because a resume checks the values that they lead to. */
static bool bears_on_result(enum setting_id id) {
    return setting_table[id].on_resume != RESUME_FREE || id == TRAINING_ACCUMULATION_STEPS ||
           id == TRAINING_REFERENCE_WORKERS;
}

/* Slurm keeps a job's script and environment, so only a file can change while the job waits. */
static bool is_part_of_command(const struct setting *setting) {
    return setting->layer > LAYER_FILE;
}

/* The last two must stay as they are, since folders on disk have their names from them. */
enum hash_kind { OF_COMMAND, OF_SETTINGS, OF_LAST_RELEASE, BEFORE_KEYS };

static bool counts_in(enum hash_kind kind, const struct settings *settings, enum setting_id id) {
    const struct setting *setting = &settings->of[id];
    if (setting->layer == LAYER_DEFAULT || (kind != OF_LAST_RELEASE && is_set_in_mid_run(id)))
        return false;
    return kind >= OF_LAST_RELEASE || is_part_of_command(setting) ||
           (kind == OF_SETTINGS && bears_on_result(id));
}

/* The tasks of a step may each have a job of their own, with the same command. */
static int separate_task(const struct plan *plan) {
    return plan->placement.ignores_other_tasks
               ? count_variable("PMI_RANK", count_variable("SLURM_PROCID", 0))
               : 0;
}

/* Accelerate's answer is left out, since an upgrade between two starts may change it. */
static void append_accelerate(const struct request *request, enum hash_kind kind,
                              struct buffer *text) {
    const struct settings *settings = &request->settings;
    if (settings_has_number(settings, LAUNCH_ACCELERATE_CONFIG) &&
        (kind != OF_COMMAND || is_part_of_command(&settings->of[LAUNCH_ACCELERATE_CONFIG])))
        buffer_printf(text, "\n%s", settings_text(settings, LAUNCH_ACCELERATE_CONFIG));
    buffer_append(text, buffer_text(&request->accelerate.own), request->accelerate.own.size);
}

static struct key hash_of(const struct plan *plan, enum hash_kind kind) {
    const struct settings *settings = &plan->request->settings;
    struct buffer text = {0};
    append_command(&text, plan->program->argv, plan->program->argc);
    for (enum setting_id id = FIRST_RUNTIME_SETTING; id < SETTING_COUNT; id++)
        if (counts_in(kind, settings, id))
            buffer_printf(&text, "\n%s=%s", setting_table[id].name, settings_text(settings, id));
    for (size_t i = 0; i < settings->variable_count; i++)
        if (kind != OF_COMMAND || is_part_of_command(&settings->variables[i].setting))
            buffer_printf(&text, "\n%s=%s", settings->variables[i].name,
                          settings->variables[i].setting.value.text);
    if (separate_task(plan) > 0)
        buffer_printf(&text, "\ntask %d", separate_task(plan));
    if (kind != OF_LAST_RELEASE)
        append_accelerate(plan->request, kind, &text);
    /* A file that is only found does not count, since the user may create it during the wait. */
    const char *file =
        plan->request->config_file ? plan->request->config_file : getenv("ACCEL_CONFIG");
    if (kind == OF_COMMAND && file)
        buffer_printf(&text, "\nfile %s", file);
    struct key hash;
    snprintf(hash.text, sizeof hash.text, "%08" PRIx32,
             (uint32_t)XXH3_64bits(text.data, text.size));
    buffer_free(&text);
    return hash;
}

static struct path mark_of(const char *folder, int start) {
    char name[32];
    snprintf(name, sizeof name, ".start-%d", start);
    return path_join(folder, name);
}

/* Empty if that start has not marked the folder. */
static struct key read_mark(const char *folder, int start) {
    struct key key = {""};
    return readlink(mark_of(folder, start).text, key.text, KEY_DIGITS) == KEY_DIGITS
               ? key
               : (struct key){""};
}

/* False if another command got there first. Where no link can be made, the run goes on without. */
static bool mark(const struct search *search, const char *folder) {
    if (search->start == 0 || symlink(search->key.text, mark_of(folder, search->start).text) == 0 ||
        errno != EEXIST)
        return true;
    struct key found = read_mark(folder, search->start);
    return !found.text[0] || strcmp(found.text, search->key.text) == 0;
}

static bool ran_the_program(const char *folder, const struct program *program) {
    FILE *events = fopen(path_join(folder, EVENTS_FILE).text, "re");
    json_t *event = NULL;
    char *line = NULL;
    size_t room = 0;
    while (events && !json_object_get(event, "command") && getline(&line, &room, events) > 0) {
        json_decref(event);
        event = json_loads(line, 0, NULL);
    }
    const json_t *command = json_object_get(event, "command");
    bool same = json_array_size(command) == (size_t)program->argc;
    for (int i = 0; same && i < program->argc; i++) {
        json_t *word = json_text(program->argv[i], strlen(program->argv[i]));
        same = json_equal(word, json_array_get(command, (size_t)i));
        json_decref(word);
    }
    json_decref(event);
    free(line);
    if (events)
        fclose(events);
    return same;
}

/* An old name is one hash of everything, so after an edit only the folder's records can tell. */
static enum likeness compare_records(const struct plan *plan, const char *folder) {
    const struct settings *settings = &plan->request->settings;
    if (!ran_the_program(folder, plan->program))
        return UNLIKE;
    json_t *manifest =
        json_load_file(path_join(folder, LATEST_LINK "/manifest.json").text, 0, NULL);
    const json_t *saved = json_object_get(manifest, "settings");
    enum likeness likeness = saved ? OLD_SAME_SETTINGS : UNLIKE;
    for (enum setting_id id = FIRST_RUNTIME_SETTING; likeness != UNLIKE && id < SETTING_COUNT;
         id++) {
        const char *then = json_string_value(json_object_get(saved, setting_table[id].name));
        if (then && counts_in(OF_SETTINGS, settings, id) && !settings_is(settings, id, "auto") &&
            strcmp(then, settings_text(settings, id)) != 0)
            likeness = is_part_of_command(&settings->of[id]) ? UNLIKE : OLD_SAME_FLAGS;
    }
    json_decref(manifest);
    return likeness;
}

static enum likeness compare_keys(const char *one, const char *other) {
    bool command = strncmp(one, other, HASH_DIGITS) == 0,
         settings = strncmp(one + HASH_DIGITS, other + HASH_DIGITS, HASH_DIGITS) == 0;
    return command && settings ? SAME_KEY
           : settings          ? SAME_SETTINGS
           : command           ? SAME_COMMAND
                               : UNLIKE;
}

/* `ending` is what follows the job's id in the folder's name. */
static enum likeness compare(const struct search *search, const char *folder, const char *ending) {
    if (starts_with(ending, search->key.text) ||
        strcmp(ending, search->of_last_release.text) == 0 ||
        strcmp(ending, search->before_keys.text) == 0)
        return SAME_KEY;
    for (int start = search->start; start > 0; start--) {
        struct key user = read_mark(folder, start);
        if (user.text[0])
            return compare_keys(user.text, search->key.text);
    }
    return strlen(ending) == HASH_DIGITS ? compare_records(search->plan, folder)
                                         : compare_keys(ending, search->key.text);
}

/* Returns the start that made the folder, or -1 for a name that is not ours, such as a copy's. */
static int start_that_made(const char *ending) {
    size_t digits = strspn(ending, "0123456789abcdef");
    int64_t start = 0;
    bool ours = ending[digits] ? digits == KEY_DIGITS && ending[digits] == '-' &&
                                     number_parse_count(ending + digits + 1, &start)
                               : digits == KEY_DIGITS || digits == HASH_DIGITS;
    return ours && start <= INT32_MAX ? (int)start : -1;
}

static void consider(const struct search *search, const char *name, struct choice *choice) {
    const char *ending = name + strlen(search->prefix);
    int made_in = start_that_made(ending);
    if (made_in < 0)
        return;
    struct path folder = path_join(RUNS_FOLDER, name);
    enum likeness likeness = compare(search, folder.text, ending);
    if (likeness != SAME_KEY) {
        if (!run_folder_has_checkpoint(folder.text))
            return;
        bool is_free = made_in < search->start && !read_mark(folder.text, search->start).text[0];
        if (is_free || likeness == SAME_COMMAND)
            buffer_printf(&choice->left_out, "%s%s", choice->left_out.size ? ", " : "",
                          folder.text);
        if (!is_free)
            return;
    }
    if (likeness > choice->likeness) {
        choice->likeness = likeness;
        choice->equals = 0;
    }
    if (likeness == choice->likeness && choice->equals++ == 0)
        choice->folder = folder;
}

static int is_not_hidden(const struct dirent *entry) {
    return entry->d_name[0] != '.';
}

/* In the order of their names, which is the same on every machine. */
static void consider_all(const struct search *search, struct choice *choice) {
    struct names names = names_read(RUNS_FOLDER, is_not_hidden, alphasort);
    for (int i = 0; i < names.count; i++)
        if (starts_with(names.list[i]->d_name, search->prefix))
            consider(search, names.list[i]->d_name, choice);
    names_free(names);
}

/* A folder that does not exist yet cannot be marked, so its name says which start made it. */
static struct path new_folder(const struct search *search) {
    struct path folder;
    int size = snprintf(folder.text, sizeof folder.text, RUNS_FOLDER "/%s%s", search->prefix,
                        search->key.text);
    if (search->start > 0)
        snprintf(folder.text + size, sizeof folder.text - (size_t)size, "-%d", search->start);
    return folder;
}

struct path folder_name_for_slurm(const struct plan *plan) {
    struct search search = {.plan = plan,
                            .start = count_variable("SLURM_RESTART_COUNT", 0),
                            .key = hash_of(plan, OF_COMMAND),
                            .of_last_release = hash_of(plan, OF_LAST_RELEASE),
                            .before_keys = hash_of(plan, BEFORE_KEYS)};
    memcpy(search.key.text + HASH_DIGITS, hash_of(plan, OF_SETTINGS).text, HASH_DIGITS + 1);
    snprintf(search.prefix, sizeof search.prefix, "slurm-%s-", plan->placement.slurm.job);
    struct choice choice = {0};
    consider_all(&search, &choice);
    bool is_clear =
        choice.likeness == SAME_KEY || (choice.likeness != UNLIKE && choice.equals == 1);
    bool found = is_clear && (mark(&search, choice.folder.text) || choice.likeness == SAME_KEY);
    if (!found && choice.left_out.size > 0 && plan->placement.node_rank <= 0)
        complain("this run starts from step 0 in a new folder, although Slurm job %s has a "
                 "checkpoint in %s, from another command or other settings; to go on from there, "
                 "stop this run and name that folder with --run-dir",
                 plan->placement.slurm.job, buffer_text(&choice.left_out));
    buffer_free(&choice.left_out);
    return found ? choice.folder : new_folder(&search);
}
