#include "launcher/system/hooks.h"

#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "config/base/clock.h"
#include "launcher/base/support.h"
#include "launcher/system/hook_process.h"

enum { MOST_WAITING = 16 };
/* A process that leaves a hook's group sends no signal, so the group must be looked at. */
enum { LOOK_EVERY_MS = 50 };

static const struct {
    const char *event;
    enum setting_id setting;
} kinds[] = {
    {"failure", HOOKS_ON_FAILURE}, {"checkpoint", HOOKS_ON_CHECKPOINT}, {"verdict", HOOKS_ON_END}};

struct hook {
    const char *name;
    char *command;   /* or NULL */
    json_t *waiting; /* events, oldest first */
    struct hook_process process;
    bool shell_has_exited;
    int status; /* the shell's, once it has */
    int64_t started_ns, last_run_ns;
    size_t skipped; /* and not yet reported */
    json_t *first_skipped, *last_skipped;
};

struct hooks {
    uv_timer_t timer; /* runs only while a hook does */
    struct hook_calls calls;
    int64_t timeout_ns, finish_by_ns;
    struct hook of[COUNT_OF(kinds)];
};

/* Frees `text`. */
static void warn(const struct hooks *hooks, struct buffer *text) {
    hooks->calls.on_warning(hooks->calls.context, buffer_text(text));
    buffer_free(text);
}

static void skip_oldest(struct hook *hook) {
    json_t *event = json_array_get(hook->waiting, 0);
    if (hook->skipped++ == 0)
        hook->first_skipped = json_incref(event);
    json_decref(hook->last_skipped);
    hook->last_skipped = json_incref(event);
    json_array_remove(hook->waiting, 0);
}

static void forget_skipped(struct hook *hook) {
    json_decref(hook->first_skipped);
    json_decref(hook->last_skipped);
    hook->first_skipped = hook->last_skipped = NULL;
    hook->skipped = 0;
}

static void report_skipped(const struct hooks *hooks, struct hook *hook) {
    if (hook->skipped == 0)
        return;
    /* A failure's step may be unknown, and may come again. */
    const char *key = json_object_get(hook->first_skipped, "cause") ? "attempt" : "step";
    const json_t *first = json_object_get(hook->first_skipped, key),
                 *last = json_object_get(hook->last_skipped, key);
    struct buffer text = {0};
    buffer_printf(&text, "%s is too slow, and was skipped for %zu event%s", hook->name,
                  hook->skipped, plural(hook->skipped));
    if (first && last && hook->skipped == 1)
        buffer_printf(&text, ", of %s %.0f", key, json_number_value(first));
    else if (first && last)
        buffer_printf(&text, ", from %s %.0f to %.0f", key, json_number_value(first),
                      json_number_value(last));
    forget_skipped(hook);
    warn(hooks, &text);
}

static void start_oldest(struct hooks *hooks, struct hook *hook) {
    char *event = must_have(json_dumps(json_array_get(hook->waiting, 0), JSON_COMPACT));
    char *line = format_text("%s\n", event);
    json_array_remove(hook->waiting, 0);
    hook->shell_has_exited = false;
    hook->status = 0;
    hook->started_ns = clock_now_ns();
    int error = hook_process_start(&hook->process, hooks->timer.loop, hook->command, line);
    free(line);
    free(event);
    if (!error)
        return;
    struct buffer text = {0};
    buffer_printf(&text, "cannot start %s: %s", hook->name, strerror(error));
    warn(hooks, &text);
}

/* If the launcher's exit leaves no time for all that wait, the newest matter most. */
static void start_next(struct hooks *hooks, struct hook *hook) {
    int64_t left_ns = hooks->finish_by_ns - clock_now_ns();
    size_t runs = left_ns <= 0 ? 0 : max_u64(1, (uint64_t)(left_ns / (hook->last_run_ns + 1)));
    while (json_array_size(hook->waiting) > runs)
        skip_oldest(hook);
    report_skipped(hooks, hook);
    while (hook->process.pid == 0 && json_array_size(hook->waiting) > 0)
        start_oldest(hooks, hook);
}

/* Appends nothing for a run that went well. */
static void describe_end(const struct hooks *hooks, const struct hook *hook, bool is_cut_short,
                         struct buffer *text) {
    bool at_exit = hooks->finish_by_ns < hook->started_ns + hooks->timeout_ns;
    if (is_cut_short)
        buffer_printf(text, "%s%s was killed %s hooks.timeout (%s)",
                      hook->shell_has_exited ? "a background process of " : "", hook->name,
                      at_exit ? "since the job's end has waited for" : "after",
                      duration_text(hooks->timeout_ns).text);
    else if (WIFSIGNALED(hook->status))
        buffer_printf(text, "%s was killed by %s", hook->name,
                      signal_name(WTERMSIG(hook->status)).text);
    else if (hook->status != 0)
        buffer_printf(text, "%s exited with status %d", hook->name, WEXITSTATUS(hook->status));
}

static void end_run(const struct hooks *hooks, struct hook *hook, bool is_cut_short) {
    struct buffer text = {0}, words = {0};
    describe_end(hooks, hook, is_cut_short, &text);
    hook_process_last_words(&hook->process, &words);
    hook_process_end(&hook->process);
    hook->last_run_ns = clock_now_ns() - hook->started_ns;
    if (text.size > 0) {
        buffer_printf(&text, "%s%s", words.size > 0 ? "; its last words:" : "",
                      buffer_text(&words));
        warn(hooks, &text);
    }
    buffer_free(&words);
}

static void check_run(const struct hooks *hooks, struct hook *hook) {
    int64_t now = clock_now_ns();
    /* After Ctrl-Z the timer fires before the exit is read of a hook that ended in good time. */
    if (hook->process.pid == 0 || hook_process_awaits_reaping(&hook->process))
        return;
    if (!hook_process_remains(&hook->process))
        end_run(hooks, hook, false);
    else if (now - hook->started_ns >= hooks->timeout_ns || now >= hooks->finish_by_ns)
        end_run(hooks, hook, true);
}

static void advance(struct hooks *hooks) {
    for (size_t kind = 0; kind < COUNT_OF(kinds); kind++) {
        check_run(hooks, &hooks->of[kind]);
        if (hooks->of[kind].process.pid == 0)
            start_next(hooks, &hooks->of[kind]);
    }
    if (hooks_are_idle(hooks))
        uv_timer_stop(&hooks->timer);
}

static void on_timer(uv_timer_t *timer) {
    advance(timer->data);
}

static bool is_set(const struct settings *settings, size_t kind) {
    return settings_has(settings, kinds[kind].setting) &&
           *settings_text(settings, kinds[kind].setting);
}

struct hooks *hooks_open(uv_loop_t *loop, const struct settings *settings,
                         struct hook_calls calls) {
    struct hooks *hooks = NULL;
    for (size_t kind = 0; kind < COUNT_OF(kinds); kind++) {
        if (!is_set(settings, kind))
            continue;
        hooks = hooks ? hooks : allocate(1, sizeof *hooks);
        hooks->of[kind] = (struct hook){
            .name = setting_table[kinds[kind].setting].name,
            .command = format_text("%s", settings_text(settings, kinds[kind].setting)),
            .waiting = must_have(json_array())};
    }
    if (!hooks)
        return NULL;
    hooks->calls = calls;
    hooks->timeout_ns = settings_ns(settings, HOOKS_TIMEOUT);
    hooks->finish_by_ns = NEVER;
    uv_timer_init(loop, &hooks->timer);
    hooks->timer.data = hooks;
    return hooks;
}

static struct hook *hook_for(struct hooks *hooks, const json_t *event) {
    const char *name = json_string_value(json_object_get(event, "event"));
    for (size_t kind = 0; hooks && name && kind < COUNT_OF(kinds); kind++)
        if (hooks->of[kind].command && strcmp(name, kinds[kind].event) == 0)
            return &hooks->of[kind];
    return NULL;
}

void hooks_run(struct hooks *hooks, json_t *event, const char *run_folder) {
    struct hook *hook = hook_for(hooks, event);
    if (!hook)
        return;
    json_t *own = must_have(json_deep_copy(event));
    if (run_folder)
        json_object_set_new(own, "run_folder", json_text(run_folder, strlen(run_folder)));
    if (json_array_size(hook->waiting) == MOST_WAITING)
        skip_oldest(hook);
    json_array_append_new(hook->waiting, own);
    if (hook->process.pid == 0)
        start_next(hooks, hook);
    if (!uv_is_active((uv_handle_t *)&hooks->timer))
        uv_timer_start(&hooks->timer, on_timer, LOOK_EVERY_MS, LOOK_EVERY_MS);
}

void hooks_on_exit(struct hooks *hooks, pid_t pid, int status) {
    for (size_t kind = 0; hooks && kind < COUNT_OF(kinds); kind++) {
        struct hook *hook = &hooks->of[kind];
        if (hook->process.pid != pid || hook->shell_has_exited)
            continue;
        hook->shell_has_exited = true;
        hook->status = status;
        advance(hooks);
    }
}

void hooks_spare(const struct hooks *hooks, struct pid_list *spared) {
    if (hooks_are_idle(hooks))
        return;
    struct pid_list children;
    children_list(&children);
    for (size_t i = 0; i < children.count; i++)
        for (size_t kind = 0; kind < COUNT_OF(kinds) && spared->count < MOST_LISTED; kind++)
            if (hooks->of[kind].process.pid > 0 &&
                getpgid(children.pids[i]) == hooks->of[kind].process.pid)
                spared->pids[spared->count++] = children.pids[i];
}

void hooks_finish(struct hooks *hooks) {
    if (hooks && hooks->finish_by_ns == NEVER)
        hooks->finish_by_ns = clock_now_ns() + hooks->timeout_ns;
}

bool hooks_are_idle(const struct hooks *hooks) {
    for (size_t kind = 0; hooks && kind < COUNT_OF(kinds); kind++)
        if (hooks->of[kind].process.pid > 0)
            return false;
    return true;
}

static void free_hooks(uv_handle_t *timer) {
    free(timer->data);
}

void hooks_close(struct hooks *hooks) {
    if (!hooks)
        return;
    for (size_t kind = 0; kind < COUNT_OF(kinds); kind++) {
        struct hook *hook = &hooks->of[kind];
        hook_process_end(&hook->process);
        forget_skipped(hook);
        json_decref(hook->waiting);
        free(hook->command);
    }
    uv_close((uv_handle_t *)&hooks->timer, free_hooks);
}
