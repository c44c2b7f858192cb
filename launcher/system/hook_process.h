/* One run of a hook: a shell in a session of its own, with its input ready and its output read. */
#pragma once

#include "config/base/buffer.h"
#include "launcher/base/watch.h"

struct hook_process {
    pid_t pid; /* the shell's, and the group's number; 0 while there is no run */
    struct watch *output;
    struct buffer tail;
};

/* Returns 0 or an errno. */
int hook_process_start(struct hook_process *process, uv_loop_t *loop, const char *command,
                       const char *input);
/* Whether a child of ours is left in its group. In a subreaper that holds until all have gone. */
bool hook_process_remains(const struct hook_process *process);
/* Whether the shell has exited, and is yet to be reaped. */
bool hook_process_awaits_reaping(const struct hook_process *process);
/* Appends its last lines, each on a new and indented line, if it has written any. */
void hook_process_last_words(struct hook_process *process, struct buffer *out);
/* Kills what remains, and does not wait for it. */
void hook_process_end(struct hook_process *process);
