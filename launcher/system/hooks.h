/* The user's shell commands for events: hooks.on_failure, on_checkpoint and on_end.
 *
 * Each hook runs for one event at a time, in order, and apart from the other two, so that a slow
 * upload does not delay an alarm. A run lasts until its process group is empty, and is killed at
 * hooks.timeout. Nothing here waits, and whatever goes wrong is only a warning. */
#pragma once

#include <jansson.h>
#include <uv.h>

#include "config/settings.h"
#include "launcher/system/process/children.h"

struct hooks;

struct hook_calls {
    void (*on_warning)(void *context, const char *text);
    void *context;
};

/* NULL if no hook is set. Every other function accepts that. */
struct hooks *hooks_open(uv_loop_t *loop, const struct settings *settings, struct hook_calls calls);
/* `event` is a line of events.jsonl, and is only read. Those that have no hook are passed over.
 * `run_folder` may be NULL. */
void hooks_run(struct hooks *hooks, json_t *event, const char *run_folder);
/* For every child that the process has reaped. */
void hooks_on_exit(struct hooks *hooks, pid_t pid, int status);
/* Adds the children that belong to hooks to a list for children_kill_all. */
void hooks_spare(const struct hooks *hooks, struct pid_list *spared);

/* The launcher wants to exit: the hooks will be idle within one timeout from the first call. */
void hooks_finish(struct hooks *hooks);
bool hooks_are_idle(const struct hooks *hooks);
/* Kills what still runs, without a word. The loop must run once more to free them. */
void hooks_close(struct hooks *hooks);
