/* One term of office as the job's coordinator. It feeds the agents' reports to the policy, turns
 * the policy's effects into commands, and keeps the job's records. Its own process's agent is a
 * member like any other, but for the queue that takes the place of a connection. */
#pragma once

#include "launcher/base/services.h"
#include "launcher/coordinator/office.h"
#include "launcher/net/token.h"
#include "launcher/protocol/message.h"
#include "launcher/system/hooks.h"

/* Beyond its own nodes, the connections that it holds before they have proved anything. */
enum { MOST_STRANGERS = 64 };

struct coordinator;

struct coordinator_setup {
    struct services *services;
    const struct plan *plan;
    struct hooks *hooks;
    struct queue *commands; /* for this process's agent */
    struct join self;
    struct office *office; /* taken over, as is the next */
    int listener_fd;       /* or -1 on one machine */
    const char *token;
    enum token_source token_source;
    bool is_successor; /* so the office's lease holds a legacy */
    bool refuses_all;  /* this launcher cannot start, and only tells those who come so */
};

struct coordinator *coordinator_open(struct coordinator_setup setup);
/* After COMMAND_DEPOSED. */
void coordinator_close(struct coordinator *coordinator);
/* The same after the loop has ended, when it may wait for the disk. Accepts NULL. */
void coordinator_retire(struct coordinator *coordinator);

/* From this process's agent. */
void coordinator_report(struct coordinator *coordinator, const struct message *report);
void coordinator_tick(struct coordinator *coordinator);
/* This process has been stopped and continued, so the time that passed is nobody's fault. */
void coordinator_forgive(struct coordinator *coordinator);
/* Ends a job that has yet to start. */
void coordinator_give_up(struct coordinator *coordinator, int status);
/* The descriptors that hold the run folder's locks, or -1. */
void coordinator_get_locks(const struct coordinator *coordinator, int fds[2]);
