/* The keeper: a small process between the launcher and one attempt's workers.
 *
 * It starts them, is their only reaper, and as a subreaper inherits whatever they leave behind,
 * even after setsid. It exits once it has no descendant, unless a replacement may follow. If the
 * launcher dies, however, it sees its orders end and kills them all; if it dies itself, the
 * launcher inherits them and does the same. It has a process group and a name of its own, so a kill
 * aimed at either of the launcher's spares it. */
#pragma once

#include <sched.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/types.h>

#include "config/base/basics.h"

/* What the launcher has changed in itself, and the workers get as it was. */
struct inheritance {
    sigset_t signal_mask;
    struct rlimit open_files;
};

struct keeper_worker {
    char **environment;
    char **replacement_environment; /* NULL unless the task may replace workers */
    const cpu_set_t *processors;    /* NULL or empty to leave it unbound */
    int output_fds[2];
    int inherited_fd; /* one more that it gets, under the same number; or -1 */
    pid_t pid;        /* this and the rest are the keeper's notes, in its own memory */
    bool alive, terminated;
};

struct keeper_task {
    const char *path;
    char **argv;
    struct keeper_worker *workers;
    int count;
    const struct inheritance *inheritance;
    bool may_replace; /* so it holds on to the workers' output and input, for their replacements */
    bool has_input;   /* for its first worker */
    /* Rank 0 joins this process group, to share the launcher's terminal; or 0. Other workers lead
     * groups of their own, which a Ctrl-C reaches only through the launcher. */
    pid_t terminal_group;
    int lock_fds[2];        /* held until the last descendant is dead; or -1 */
    const char *scratch[2]; /* folders to remove if the launcher dies; or "" */
};

enum news_kind { NEWS_STARTED, NEWS_CANNOT_START, NEWS_STATUS };

struct news {
    int32_t kind, rank;
    int32_t value;     /* the pid, the errno, or a wait status: an exit, a stop or a continuation */
    uint32_t peak_mib; /* at an exit: the most memory that it, or a child that it reaped, had */
};

enum order_kind {
    ORDER_START,   /* start the workers; this order comes before any other, and once */
    ORDER_SIGNAL,  /* to a worker's group */
    ORDER_STAY,    /* do not exit before a sweep, even with no descendant */
    ORDER_REPLACE, /* kill what is left of a reaped worker's group, and start its replacement */
    ORDER_SWEEP,   /* ask what is left to end, and exit when it has */
    ORDER_KILL,    /* kill what is left, and exit */
};

struct keeper {
    pid_t pid;
    int news_fd, orders_fd;
};

/* Returns -1 with errno set on failure. */
int keeper_start(struct keeper *keeper, struct keeper_task *task);
void keeper_order(const struct keeper *keeper, enum order_kind kind, int rank, int signal);
