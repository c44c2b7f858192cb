/* This launcher's place in the job. It has an agent, and at times a coordinator, and carries the
 * messages between that agent and whichever coordinator it has: through two queues, or over the
 * uplink. The follower, which is pure, decides when to look for another or to become one. */
#pragma once

#include "launcher/agent/agent.h"
#include "launcher/commands/launch/role.h"
#include "launcher/system/hooks.h"

struct node;

struct node_setup {
    struct services *services;
    const struct plan *plan;
    struct hooks *hooks;
    struct inheritance inheritance;
    struct role *role; /* which must outlast the node, and whose parts it takes */
    void (*read_signals)(void *context);
    /* The launcher has its status. `is_urgent` if nobody may be reading its last words. */
    void (*on_end)(void *context, int status, bool is_urgent);
    void *context;
};

/* `refusal` is NULL, or why role_choose has failed. A node that cannot start says so, and ends. */
struct node *node_open(struct node_setup setup, const struct fault *refusal);
/* After the loop has ended. The loop must then run once more. */
void node_close(struct node *node);
/* NULL if it could not start. */
struct agent *node_agent(const struct node *node);

/* Whether it is still telling Slurm what to do with the job, which no signal may cut short. */
bool node_is_needed(const struct node *node);

/* Delivers the queued messages. Due whenever the loop is about to wait. */
void node_deliver(struct node *node);
void node_tick(struct node *node);
/* EVENT_SIGNAL or EVENT_WARNING. */
void node_report_signal(struct node *node, enum event_kind kind, int signal);
void node_warn(struct node *node, const char *text);
/* This process has been stopped and continued. */
void node_forgive(struct node *node);
