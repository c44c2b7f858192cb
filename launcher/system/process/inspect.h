/* What /proc and the kernel's log say about a process. */
#pragma once

#include <sys/types.h>

#include "config/base/basics.h"

struct process_status {
    char name[32];
    bool stopped, traced;
    uint64_t caught; /* bit N-1 for each signal N that it has a handler for */
};

/* All zero if the process is gone. */
struct process_status inspect_status(pid_t pid);

/* The program that a chain of shells is waiting for, or `pid` itself. A shell that traps `signal`
 * counts as the program; pass 0 if none should. */
pid_t inspect_behind_shells(pid_t pid, int signal);

bool inspect_is_python(pid_t pid);

/* Whether the kernel's log, where we may read it, says that it killed `pid` for memory. */
bool inspect_killed_for_memory(pid_t pid, int64_t not_before_ns);
