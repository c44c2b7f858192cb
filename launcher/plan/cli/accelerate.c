#include "launcher/plan/cli/accelerate.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "launcher/base/support.h"
#include "launcher/plan/program.h"
#include "launcher/plan/slurm.h"

/* Its docstring describes the answer. */
#define ASKER PYTHON_FOLDER "/ask_accelerate.py"
#define ORIGIN "Accelerate"

enum { LARGEST_ANSWER = 1024 * 1024 };

/* As `accelerate launch` spells it. */
static void append_flag(struct buffer *words, const struct flag_use *use) {
    buffer_puts(words, "--");
    for (const char *letter = use->typed + 2; *letter; letter++)
        buffer_append(words, *letter == '-' ? "_" : letter, 1);
    buffer_printf(words, "%s%s%c", use->value ? "=" : "", use->value ? use->value : "", 0);
}

int accelerate_take_flag(const struct flag_use *use) {
    append_flag(&use->request->accelerate.own, use);
    return 0;
}

void accelerate_note_flag(const struct flag_use *use) {
    static const char shared[] =
        " cpu multi-gpu gpu-ids num-processes num-machines machine-rank main-process-ip "
        "main-process-port rdzv-backend mpirun-hostfile mixed-precision debug "
        "num-cpu-threads-per-process enable-cpu-affinity ";
    const char *name = use->flag->name;
    if (starts_with(use->typed, "--") && (is_among(name, shared) || starts_with(name, "dynamo-")))
        append_flag(&use->request->accelerate.shared, use);
}

static void add_words(char **argv, size_t *count, const struct buffer *words) {
    for (size_t at = 0; at < words->size; at += strlen(words->data + at) + 1)
        argv[(*count)++] = words->data + at;
}

static _Noreturn void become_asker(const struct request *request, char *python, int answer_fd) {
    const struct settings *settings = &request->settings;
    const struct accelerate *accelerate = &request->accelerate;
    struct path asker = installed_file(ASKER);
    char **argv = allocate(accelerate->shared.size + accelerate->own.size + 4, sizeof *argv);
    size_t count = 0;
    argv[count++] = python;
    argv[count++] = asker.text;
    if (settings_has_number(settings, LAUNCH_ACCELERATE_CONFIG))
        argv[count++] =
            format_text("--config_file=%s", settings_text(settings, LAUNCH_ACCELERATE_CONFIG));
    add_words(argv, &count, &accelerate->shared);
    add_words(argv, &count, &accelerate->own);
    /* [env] stands for what a user of `accelerate launch` would have exported. */
    for (size_t i = 0; i < settings->variable_count; i++)
        setenv(settings->variables[i].name, settings->variables[i].setting.value.text, 1);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(answer_fd, STDOUT_FILENO);
    execv(python, argv);
    complain("cannot run %s: %s", python, strerror(errno));
    _exit(EXIT_CANNOT_RUN);
}

static int get_answer(const struct request *request, struct buffer *answer, struct fault *fault) {
    struct path python;
    int ends[2];
    if (program_find_python(&request->settings, &python, fault) != 0)
        return -1;
    if (pipe2(ends, O_CLOEXEC) < 0)
        return fail(fault, "cannot make a pipe: %s", strerror(errno));
    pid_t pid = fork();
    if (pid == 0)
        become_asker(request, python.text, ends[1]);
    close_fd(&ends[1]);
    int result = pid < 0 || file_read_rest(ends[0], LARGEST_ANSWER, answer) < 0
                     ? fail(fault, "cannot ask Accelerate: %s", strerror(errno))
                     : 0;
    close_fd(&ends[0]);
    if (pid > 0)
        waitpid(pid, NULL, 0);
    static const char end[] = "\0end=";
    if (result == 0 && (answer->size < sizeof end ||
                        memcmp(answer->data + answer->size - sizeof end, end, sizeof end) != 0))
        return fail(fault, "%s ended without Accelerate's answer", python.text);
    return result;
}

/* The answer has weighed the flags that Accelerate was given, so it overrides those. Otherwise it
 * is as strong as the source that asked for it, and gives way to the rest of that source. */
static bool overrides(const struct request *request, const struct setting *setting,
                      enum layer strength) {
    const struct buffer *shared = &request->accelerate.shared;
    for (size_t at = 0; at < shared->size; at += strlen(shared->data + at) + 1)
        if (starts_with_name(shared->data + at, setting->origin) &&
            strchr("=", shared->data[at + strlen(setting->origin)]))
            return true;
    return setting->layer < strength;
}

static void take_variable(struct request *request, const char *name, const char *value) {
    const struct settings *settings = &request->settings;
    for (size_t i = 0; i < settings->variable_count; i++)
        if (strcmp(settings->variables[i].name, name) == 0 &&
            !overrides(request, &settings->variables[i].setting, LAYER_FLAG))
            return;
    buffer_printf(&request->accelerate.variables, "%s%c%s%c", name, 0, value, 0);
}

static bool is_from_pet(const struct settings *settings, enum setting_id id) {
    return starts_with(settings->of[id].origin, "PET_");
}

/* Accelerate always tells torchrun how many workers, but how many machines only if it has several.
 */
static bool replaces_variable(const struct settings *settings, enum setting_id id,
                              const char *value) {
    return is_from_pet(settings, id) && (id == LAUNCH_WORKERS || id == LAUNCH_RANK_VARIABLES ||
                                         (id == CLUSTER_NODES && strcmp(value, "1") != 0));
}

static int take_setting(struct request *request, const char *name, const char *value,
                        struct fault *fault) {
    struct settings *settings = &request->settings;
    const struct setting *file = &settings->of[LAUNCH_ACCELERATE_CONFIG];
    bool has_file = settings_has_number(settings, LAUNCH_ACCELERATE_CONFIG);
    int found = setting_find_dotted(name, fault);
    if (found < 0)
        return -1;
    enum setting_id id = (enum setting_id)found;
    if (settings->of[id].origin && !replaces_variable(settings, id, value) &&
        !overrides(request, &settings->of[id], has_file ? file->layer : LAYER_FLAG))
        return 0;
    if (!*value)
        return settings_unset(settings, id, fault);
    int allocated = getenv("SLURM_STEP_ID") ? 1 : count_variable("SLURM_JOB_NUM_NODES", 1);
    if (id == CLUSTER_NODES && strcmp(value, "1") == 0 && allocated > 1)
        request_warn(request,
                     "%s is for one machine, so this job's other %d stay idle; give "
                     "--num_machines and --num_processes",
                     file->value.text, allocated - 1);
    request->workers_are_total |= id == LAUNCH_WORKERS;
    /* A flag's own value has come back, and keeps its origin. */
    if (settings->of[id].layer == LAYER_FLAG && !is_from_pet(settings, id) &&
        strcmp(settings_text(settings, id), value) == 0)
        return 0;
    return settings_set(settings, id, value, LAYER_FLAG, has_file ? file->value.text : ORIGIN,
                        fault);
}

static int take_answer(struct request *request, struct buffer *answer, struct fault *fault) {
    int result = 0;
    for (size_t at = 0; result == 0 && at < answer->size;) {
        char *value = answer->data + at;
        at += strlen(value) + 1;
        const char *name = strsep(&value, "=");
        if (!value)
            continue;
        if (strcmp(name, "error") == 0)
            result = fail(fault, "%s", value);
        else if (strcmp(name, "warning") == 0)
            request_warn(request, "%s", value);
        else if (strcmp(name, "gpus") == 0)
            request->expects_gpus = settings_text(&request->settings, LAUNCH_ACCELERATE_CONFIG);
        else if (starts_with(name, "env."))
            take_variable(request, name + strlen("env."), value);
        else if (strchr(name, '.'))
            result = take_setting(request, name, value, fault);
    }
    return result;
}

static int ask(struct request *request, struct fault *fault) {
    const struct settings *settings = &request->settings;
    bool has_file = settings_has_number(settings, LAUNCH_ACCELERATE_CONFIG);
    if (!has_file && request->accelerate.own.size == 0)
        return 0;
    struct buffer answer = {0};
    int result = 0;
    if (has_file && access(settings_text(settings, LAUNCH_ACCELERATE_CONFIG), R_OK) < 0)
        result = fail(fault, "cannot read it: %s", strerror(errno));
    else if (get_answer(request, &answer, fault) < 0 || take_answer(request, &answer, fault) < 0)
        result = -1;
    buffer_free(&answer);
    if (result < 0 && has_file)
        return fail(fault, "%s (%s): %s", settings_text(settings, LAUNCH_ACCELERATE_CONFIG),
                    settings->of[LAUNCH_ACCELERATE_CONFIG].origin, fault->text);
    return result < 0 ? fail(fault, "%s: %s", request->accelerate.own.data, fault->text) : 0;
}

int accelerate_resolve(struct request *request, struct fault *fault) {
    int result = ask(request, fault);
    /* Accelerate then believes in one machine, and torchrun starts its count on each. */
    if (is_from_pet(&request->settings, CLUSTER_NODES))
        request->workers_are_total = false;
    return result;
}

struct path accelerate_default_file(void) {
    const char *hub = getenv("HF_HOME"), *cache = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");
    if (hub && *hub)
        return path_join(hub, "accelerate/default_config.yaml");
    struct path folder = cache && *cache ? path_join(cache, "huggingface")
                                         : path_join(home ? home : "", ".cache/huggingface");
    return path_join(folder.text, "accelerate/default_config.yaml");
}

void accelerate_mention_default_file(struct request *request) {
    const struct settings *settings = &request->settings;
    const struct accelerate *accelerate = &request->accelerate;
    bool could_be_theirs = accelerate->shared.size + accelerate->own.size > 0 ||
                           request->as_module ||
                           ends_with(request->argv[request->program_at], ".py");
    if (!could_be_theirs || request->is_torchruns || settings_is(settings, LAUNCH_GPUS, "none") ||
        !settings_is(settings, LAUNCH_ACCELERATE_CONFIG, "auto"))
        return;
    struct path file = accelerate_default_file();
    if (access(file.text, F_OK) == 0)
        request_warn(request,
                     "%s is not used, though `accelerate launch` would read it; name it with "
                     "--config_file, or run `accel-config set launch.accelerate_config none`",
                     file.text);
}
