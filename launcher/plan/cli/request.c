#include "launcher/plan/cli/request.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/words.h"
#include "config/sources.h"
#include "launcher/base/support.h"
#include "launcher/plan/cli/accelerate.h"
#include "launcher/plan/cli/torchrun.h"

enum { LONGEST_FLAG = 96 };

static int set_any(const struct flag_use *use) {
    const char *equals = strchr(use->value, '=');
    if (!equals)
        return fail(use->fault, "%s needs SECTION.KEY=VALUE, not \"%.80s\"", use->typed,
                    use->value);
    char *name = format_text("%.*s", (int)(equals - use->value), use->value);
    int result = flag_set(use, name, equals + 1);
    free(name);
    return result;
}

static int choose_config(const struct flag_use *use) {
    use->request->config_file = use->value;
    return 0;
}

static int hide_gpus(const struct flag_use *use) {
    return flag_set(use, "launch.gpus", "none");
}

static int host_mpi(const struct flag_use *use) {
    return flag_set(use, "launch.mode", "mpi");
}

static int manage(const struct flag_use *use) {
    return flag_set(use, "launch.managed", "on");
}

static int run_module(const struct flag_use *use) {
    use->request->as_module = true;
    return 0;
}

static int verify(const struct flag_use *use) {
    use->request->verifies = true;
    return 0;
}

static int choose_kind(const struct flag_use *use) {
    static const char *const names[] = {[REQUEST_DRY_RUN] = "dry-run",
                                        [REQUEST_HELP] = "help",
                                        [REQUEST_HELP_SETTINGS] = "help-settings",
                                        [REQUEST_VERSION] = "version"};
    for (enum request_kind kind = REQUEST_DRY_RUN; kind < COUNT_OF(names); kind++)
        if (strcmp(use->flag->name, names[kind]) == 0)
            use->request->kind = kind;
    return 0;
}

const struct flag own_flags[] = {
    {"config", 'c', "FILE", choose_config,
     .help = "The INI file. Without it: $ACCEL_CONFIG, ./accel.ini, then "
             "$XDG_CONFIG_HOME/accel/config.ini."},
    {"set", 0, "SECTION.KEY=VALUE", set_any, .help = "Any setting; may be repeated."},
    {"managed", 0, NULL, manage,
     .help = "Run an unchanged Trainer or Accelerate script on the runtime."},
    {"cpu", 0, NULL, hide_gpus, .help = "Use no GPU."},
    {"mpi", 0, NULL, host_mpi, .help = "The workers are MPI ranks."},
    {"module", 'm', NULL, run_module, .help = "PROGRAM is a Python module."},
    {"verify", 0, NULL, verify,
     .help =
         "Run the first steps several times in scratch folders, and tell whether the bits repeat."},
    {"dry-run", 0, NULL, choose_kind,
     .help = "Show the plan and where each value came from, and start nothing."},
    {"help", 'h', NULL, choose_kind, .help = "Show this."},
    {"help-settings", 0, NULL, choose_kind, .help = "List every setting."},
    {"version", 0, NULL, choose_kind, .help = "Show the version."},
    {0},
};

static bool is_called(const struct flag *flag, const char *name) {
    char stem[48];
    snprintf(stem, sizeof stem, "%.*s", (int)strcspn(flag->name, "*"), flag->name);
    return ends_with(flag->name, "*") ? starts_with_name(name, stem) : same_name(name, stem);
}

/* With `letter` set, `name` is ignored. Near misses go to `near`. */
static bool find_flag(const char *name, char letter, struct flag *found, struct suggestion *near) {
    for (enum setting_id id = 0; id < SETTING_COUNT; id++) {
        const struct setting_spec *spec = &setting_table[id];
        if (!spec->flag)
            continue;
        *found =
            (struct flag){spec->flag, 0, spec->placeholder, flag_set_target, .target = spec->name};
        if (id == LAUNCH_MASTER_PORT)
            found->apply = flag_set_port;
        if (letter ? letter == 'n' && id == LAUNCH_WORKERS : same_name(name, spec->flag))
            return true;
        suggestion_consider(near, spec->flag);
    }
    const struct flag *const tables[] = {own_flags, foreign_flags};
    for (size_t table = 0; table < COUNT_OF(tables); table++) {
        for (const struct flag *flag = tables[table]; flag->name; flag++) {
            *found = *flag;
            if (letter ? letter == flag->letter : is_called(flag, name))
                return true;
            suggestion_consider(near, flag->name);
        }
    }
    return false;
}

bool flag_exists(const char *name) {
    return find_flag(name, 0, &(struct flag){0}, &(struct suggestion){.typed = name});
}

static int refuse_unknown(const char *typed, const struct suggestion *near, struct fault *fault) {
    const char *reason = foreign_refusal(near->typed);
    if (reason)
        return fail(fault, "%s is not supported: %s", typed, reason);
    for (enum setting_id id = 0; id < SETTING_COUNT; id++)
        if (same_name(near->typed, setting_key(id)))
            return fail(fault, "unknown option %s; did you mean --set %s=VALUE?", typed,
                        setting_table[id].name);
    if (near->best)
        return fail(fault, "unknown option %s; did you mean --%s?", typed, near->best);
    return fail(fault, "unknown option %s; the program's own options go after its name", typed);
}

static int check_choice(const struct flag_use *use) {
    const struct flag *flag = use->flag;
    if (!flag->choices || !use->value || is_among(use->value, flag->choices))
        return 0;
    return fail(use->fault, "%s %.80s is not supported; it may be:%.*s", use->typed, use->value,
                (int)strlen(flag->choices) - 1, flag->choices);
}

static int apply_flag(const struct flag_use *use) {
    buffer_printf(&use->request->flag_names, " %s ", use->flag->name);
    accelerate_note_flag(use);
    return check_choice(use) < 0 ? -1 : use->flag->apply(use);
}

/* A whole name comes before an abbreviation, and only torchrun's flags have those. */
static int identify(char typed[LONGEST_FLAG], struct flag *flag, struct fault *fault) {
    bool is_long = typed[1] == '-';
    struct suggestion near = {.typed = is_long ? typed + 2 : ""};
    if (find_flag(near.typed, (char)(is_long ? 0 : typed[1]), flag, &near))
        return 0;
    const char *whole = NULL;
    if (is_long && torchrun_expand(typed, &whole, fault) < 0)
        return -1;
    if (whole && !same_name(near.typed, whole))
        snprintf(typed, LONGEST_FLAG, "--%s", whole);
    return whole && find_flag(whole, 0, flag, &near) ? 0 : refuse_unknown(typed, &near, fault);
}

/* A variable whose flag was typed is not even looked at. --standalone replaces all that describe
 * the other machines. */
static bool is_replaced(const struct request *typed, const char *name) {
    return is_among(name, buffer_text(&typed->flag_names)) ||
           (same_name(name, "nproc-per-node") &&
            typed->settings.of[LAUNCH_WORKERS].layer == LAYER_FLAG) ||
           (typed->standalone && (is_among(name, " nnodes node-rank ") ||
                                  starts_with(name, "master-") || starts_with(name, "rdzv-")));
}

/* Returns how many it has applied, or -1. `typed` holds the command line's flags alone. */
static int read_torchruns_variables(struct request *request, const struct request *typed,
                                    struct fault *fault) {
    int count = 0;
    for (const struct torchrun_flag *theirs = torchrun_flags; theirs->name; theirs++) {
        struct pet_variable variable;
        struct flag flag;
        struct suggestion near = {.typed = theirs->name};
        int given =
            is_replaced(typed, theirs->name) ? 0 : torchrun_read_variable(theirs, &variable, fault);
        if (given > 0 && !find_flag(theirs->name, 0, &flag, &near))
            return refuse_unknown(variable.name, &near, fault);
        if (given < 0 || (given && apply_flag(&(struct flag_use){request, &flag, variable.name,
                                                                 variable.value, fault}) < 0))
            return -1;
        count += given;
    }
    return count;
}

/* Moves `*at` past the flag and its value. */
static int parse_flag(struct request *request, int *at, struct fault *fault) {
    const char *word = request->argv[(*at)++];
    bool is_long = word[1] == '-';
    size_t size = is_long ? strcspn(word, "=") : 2;
    char typed[LONGEST_FLAG];
    snprintf(typed, sizeof typed, "%.*s", (int)size, word);
    const char *attached = word[size] ? word + size + (word[size] == '=') : NULL;

    struct flag flag;
    if (identify(typed, &flag, fault) < 0)
        return -1;
    if (!flag.placeholder && attached)
        return fail(fault, "%s takes no value", typed);
    if (flag.placeholder && !attached) {
        if (*at == request->argc || starts_with(request->argv[*at], "--"))
            return fail(fault, "%s needs a value: %s %s", typed, typed, flag.placeholder);
        attached = request->argv[(*at)++];
    }
    return apply_flag(&(struct flag_use){request, &flag, typed, attached, fault});
}

static int parse_flags(struct request *request, struct fault *fault) {
    char **argv = request->argv;
    int argc = request->argc;
    int at = 1;
    while (at < argc && argv[at][0] == '-' && argv[at][1] && strcmp(argv[at], "--") != 0) {
        if (parse_flag(request, &at, fault) < 0)
            return -1;
        if (request->kind > REQUEST_DRY_RUN)
            return 0;
    }
    request->options_end = at;
    request->program_at = at + (at < argc && strcmp(argv[at], "--") == 0);
    if (request->program_at >= argc)
        return fail(fault, "no program given; usage: accel-launch [OPTIONS] PROGRAM [ARGS...]");
    if (request->as_module && request->without_python)
        return fail(fault, "--module and --no-python conflict; keep only one of the two");
    return 0;
}

int request_parse(struct request *request, int argc, char **argv, const struct hardware *hardware,
                  struct fault *fault) {
    *request = (struct request){.argv = argv, .argc = argc, .hardware = hardware};
    struct request with_variables = *request;
    if (settings_init(&request->settings, fault) < 0 || parse_flags(request, fault) < 0)
        return -1;
    if (request->kind > REQUEST_DRY_RUN)
        return 0;
    /* The variables come before the flags, but which of them count depends on the flags. */
    int count = settings_init(&with_variables.settings, fault) < 0
                    ? -1
                    : read_torchruns_variables(&with_variables, request, fault);
    if (count <= 0) {
        request_free(&with_variables);
        return count;
    }
    request_free(request);
    *request = with_variables;
    return parse_flags(request, fault);
}

int request_resolve(struct request *request, const char *file, struct fault *fault) {
    struct fault warning;
    int result = sources_read(&request->settings, file, &warning, fault);
    if (warning.text[0])
        complain("%s", warning.text);
    if (result < 0 && file && (ends_with(file, ".yaml") || ends_with(file, ".yml")))
        return fail(fault, "%s; a file of Accelerate's is named with --config_file", fault->text);
    if (result < 0 || settings_check(&request->settings, fault) < 0)
        return -1;
    accelerate_mention_default_file(request);
    return accelerate_resolve(request, fault);
}

void request_free(struct request *request) {
    settings_free(&request->settings);
    buffer_free(&request->accelerate.shared);
    buffer_free(&request->accelerate.own);
    buffer_free(&request->accelerate.variables);
    buffer_free(&request->warnings);
    buffer_free(&request->flag_names);
}

void request_resume_command(const struct request *request, const char *run_dir, bool moved,
                            struct buffer *out) {
    const struct settings *settings = &request->settings;
    for (enum setting_id id = 0; id < SETTING_COUNT; id++) {
        if (settings->of[id].layer == LAYER_ENVIRONMENT) {
            buffer_printf(out, "%s=", settings->of[id].origin);
            buffer_shell_word(out, settings_text(settings, id));
            buffer_puts(out, " ");
        }
    }
    if (settings->file && !request->config_file && getenv("ACCEL_CONFIG")) {
        buffer_puts(out, "ACCEL_CONFIG=");
        buffer_shell_word(out, settings->file);
        buffer_puts(out, " ");
    }
    append_command(out, request->argv, 1);
    if (!settings_has(settings, LAUNCH_RUN_DIR)) {
        buffer_puts(out, " --run-dir ");
        buffer_shell_word(out, run_dir);
    }
    buffer_puts(out, request->options_end > 1 ? " " : "");
    append_command(out, request->argv + 1, request->options_end - 1);
    if (moved && settings_has(settings, LAUNCH_RUN_DIR)) {
        buffer_puts(out, " --run-dir ");
        buffer_shell_word(out, run_dir);
    }
    if (settings_word(settings, CHECKPOINT_RESUME) == RESUME_NEVER)
        buffer_puts(out, " --set checkpoint.resume=auto");
    buffer_puts(out, " ");
    append_command(out, request->argv + request->options_end, request->argc - request->options_end);
}
