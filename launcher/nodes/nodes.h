/* A job on several machines. Each launcher looks after its own workers. Node 0's, the coordinator,
 * also runs the one supervisor: the others, its followers, send it their events and carry out its
 * actions. Node 0 is whoever can listen at the rendezvous, and is never replaced. */
#pragma once

#include "launcher/job/state.h"

/* Beyond its own nodes, the connections that node 0 holds before they have proved anything. */
enum { MOST_STRANGERS = 64 };

/* nodes.c. All but the first do nothing for a job on one machine. */
int nodes_open(struct job *job, struct fault *fault);
void nodes_tick(struct job *job);
/* After the verdict, which node 0 passes on. */
void nodes_close(struct job *job);
void nodes_free(struct job *job);

/* admission.c: node 0 cannot start, and for a while tells those who come, lest they wait for it. */
void coordinator_refuse_all(struct job *job);

/* relay.c */
void coordinator_start_others(struct job *job);
void coordinator_relay(struct job *job, struct action action);
void coordinator_take_event(struct job *job, int member, struct event event);
void coordinator_take_fence(struct job *job, const void *data, size_t size);
void coordinator_take_bootstrap(struct job *job, bool able, const void *id, size_t size);
void coordinator_announce(struct job *job, const char *text);

/* follower.c */
void follower_report(struct job *job, struct event event);
void follower_send_facts(struct job *job, int rank);
void follower_send_samples(struct job *job, bool excused);
void follower_send_fence(struct job *job, const void *data, size_t size);
void follower_send_bootstrap(struct job *job, const struct bootstrap *bootstrap);
void follower_send_stacks(struct job *job, const char *text);
/* False if there is no node 0 to say it for us. */
bool follower_pass_on(struct job *job, const char *kind, const char *text);
/* The attempt has been wound up here without node 0. */
void follower_end_alone(struct job *job, int status);
