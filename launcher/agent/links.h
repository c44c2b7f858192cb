/* The launcher's end of the workers' control sockets, and the shared memory that it hands out. */
#pragma once

#include "launcher/agent/attempt.h"
#include "runtime/protocol/protocol.h"

/* Makes the board too. Returns -1 with errno set on failure, and needs links_close either way. */
int links_open(struct agent *agent);
/* For LINK_VARIABLE. */
const char *links_name(const struct attempt *attempt);
/* The coordinator has named the run folder, or else says in `refusal` why there is none. */
void links_take_folder(struct agent *agent, const char *refusal);
/* Handles what the rank has sent, as must be done before its exit is. */
void links_catch_up(struct attempt *attempt, int rank);
void links_send(const struct attempt *attempt, int rank, struct link_header header,
                const char *text, size_t size);
/* The attempt has a new group, which gets an arena of its own. Answers those who waited for it. */
void links_begin_group(struct agent *agent);
/* The board stays. */
void links_close(struct attempt *attempt);
