/* Finding and ending this process's children. In a subreaper every orphaned descendant becomes one,
 * and a child's pid cannot be reused until it is reaped, so no stranger is ever signalled. Nothing
 * here allocates: it runs after a fork. */
#pragma once

#include <sys/types.h>

#include "config/base/basics.h"

enum { MOST_LISTED = 4096 };

struct pid_list {
    size_t count;
    pid_t pids[MOST_LISTED];
};

bool pid_list_has(const struct pid_list *list, pid_t pid);

/* The first MOST_LISTED of them. */
void children_list(struct pid_list *children);

/* Kills and reaps, generation by generation, all but the `spared`. */
void children_kill_all(const struct pid_list *spared);
