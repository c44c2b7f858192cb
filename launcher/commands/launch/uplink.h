/* The connection to a coordinator in another process. It tries every address that the coordinator
 * may have, until it is accepted or told to stop. */
#pragma once

#include "launcher/base/services.h"
#include "launcher/net/token.h"
#include "launcher/plan/plan.h"
#include "launcher/policy/silence.h"
#include "launcher/protocol/message.h"

struct uplink;

struct uplink_calls {
    void (*on_command)(void *context, const struct message *command);
    void (*on_lost)(void *context, enum loss how);
    /* Nothing of this job's is where its coordinator was. The dialing goes on. */
    void (*on_refused)(void *context);
    /* This launcher has never been in the job, and cannot be. It has said why. */
    void (*on_rejected)(void *context);
    void *context;
};

struct uplink_setup {
    struct services *services;
    const struct plan *plan;
    struct uplink_calls calls;
    const struct join *join; /* as it is at each try */
    const char *token;
    enum token_source token_source;
    struct buffer targets; /* of struct endpoint: where node 0 may be; taken over */
};

struct uplink *uplink_open(struct uplink_setup setup);
/* Accepts NULL, as do the next two. */
void uplink_close(struct uplink *uplink);
void uplink_tick(struct uplink *uplink);
/* Ends the connection, and the dialing. */
void uplink_hang_up(struct uplink *uplink);

/* `has_joined` if this launcher has been in the job, in this process's office or another's. */
void uplink_dial(struct uplink *uplink, bool has_joined);
/* The lease names this coordinator. A launcher that has yet to join tries the rendezvous too.
 * Unless it is to happen `at_once`, the try that is under way goes on. */
void uplink_redirect(struct uplink *uplink, const struct endpoint *coordinator, bool at_once);
/* Dropped unless a coordinator has accepted us. */
void uplink_send(struct uplink *uplink, const struct message *report);

/* "n1:29500: nothing listens there yet" */
void uplink_describe_trouble(const struct uplink *uplink, struct buffer *out);
/* The address of the last coordinator that accepted us. */
const char *uplink_master(const struct uplink *uplink);
/* Where the others could reach a coordinator on this machine, judging by that connection. */
struct endpoint uplink_own_address(const struct uplink *uplink);
/* Fills in what depends on this machine's end of the connection. */
void uplink_complete_start(const struct uplink *uplink, struct start *start);
