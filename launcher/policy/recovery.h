/* Recovery in place: the part of the supervisor that replaces a lost worker while its peers live
 * on.
 *
 * The ranks that train together are the members of a group. A lost rank stays a member until its
 * link has closed, and then a new group goes on without it. Its replacement starts once the old
 * process has been reaped. When a replacement is ready and all members stand still for it, the next
 * group takes it in. Whatever stands in the way of this is an obstacle, and the supervisor then
 * ends the attempt as it does for a program that cannot recover. See accel-recovery(7). */
#pragma once

#include "launcher/policy/supervisor.h"

/* In a row, for one rank, before any of them has finished a step. */
enum { MOST_FAILED_REPLACEMENTS = 3 };

/* For supervisor.c: */
void recovery_begin_attempt(struct supervisor *supervisor);
/* One of the events from EVENT_RECOVERABLE to EVENT_REJOINED. */
void recovery_hear(struct supervisor *supervisor, struct event event, int64_t now);
/* These two come before the supervisor judges the event. */
void recovery_note_left(struct supervisor *supervisor, int rank, uint64_t step);
void recovery_note_exit(struct supervisor *supervisor, int rank, int status);
/* These two return false if the attempt has to end instead. */
bool recovery_take_loss(struct supervisor *supervisor, struct cause loss, int64_t now);
bool recovery_take_hung(struct supervisor *supervisor, int64_t now);
/* Takes the steps that are due. Returns false if the attempt has to end. */
bool recovery_advance(struct supervisor *supervisor, int64_t now);
/* Only the first obstacle counts. */
void recovery_note_obstacle(struct supervisor *supervisor, enum obstacle obstacle);
/* Makes the first loss that has had no summary the attempt's cause, or with `or_last` else the
 * latest loss. Does nothing without one. */
void recovery_blame_loss(struct supervisor *supervisor, bool or_last);
/* The attempt is being aborted, so the replacements that have not rejoined are killed. */
void recovery_call_off(struct supervisor *supervisor, int64_t now);
int64_t recovery_next_timer(const struct supervisor *supervisor);

/* For anybody: */
/* Whether two workers have died in one micro-batch, and neither because it was killed. */
bool recovery_blames_batch(const struct supervisor *supervisor);
bool recovery_has_ready_rank(const struct supervisor *supervisor);
bool recovery_all_members_await(const struct supervisor *supervisor);

/* Whether the rank's process, if it has one, takes no part in what the members do. */
static inline bool recovery_is_away(const struct rank_state *rank) {
    return rank->history.absence != NOT_ABSENT && rank->history.absence != ABSENT_REJOINING;
}
