/* This machine's workers. An agent starts, watches and signals them as its coordinator commands,
 * and reports what they do. It decides nothing about the job, and does not know where its
 * coordinator is. */
#pragma once

#include "launcher/base/services.h"
#include "launcher/plan/plan.h"
#include "launcher/protocol/message.h"
#include "launcher/system/hooks.h"
#include "launcher/system/process/keeper.h"

struct agent;

struct agent_setup {
    struct services *services;
    const struct plan *plan;
    const struct hooks *hooks; /* whose processes are not the workers' leftovers */
    struct inheritance inheritance;
    struct queue *reports;
    /* Called before news of the workers is read, since a signal that was sent to the whole job must
     * count as a stop rather than as a worker's failure. */
    void (*read_signals)(void *context);
    void *context;
};

/* Before the loop runs, since it may wait for the disk. Returns NULL on failure. */
struct agent *agent_open(struct agent_setup setup, struct fault *fault);
/* With the job's status, once no attempt is left. The errands that this begins need no agent. */
void agent_conclude(struct agent *agent, int status);
/* Accepts NULL. */
void agent_close(struct agent *agent);

/* False for a start that makes no sense. */
bool agent_command(struct agent *agent, const struct message *command);
void agent_tick(struct agent *agent);
/* Descriptors, or -1, that the next keeper holds until its last descendant is dead. */
void agent_lend_locks(struct agent *agent, const int fds[2]);

/* What waitpid has said of a child of this process. */
void agent_on_child(struct agent *agent, pid_t pid, int status);
/* The console has room again. */
void agent_on_drained(struct agent *agent);
/* This launcher has been asked to stop. */
void agent_on_stop(struct agent *agent, bool from_terminal);
/* USR1 or USR2, which are for the program. */
void agent_pass_on(struct agent *agent, int signal);
/* For Ctrl-Z: SIGSTOP or SIGCONT. */
void agent_signal_all(struct agent *agent, int signal);
