/* Between attempts: whom to send away, and whether to start, wait or give up. For membership.c. */
#pragma once

#include "launcher/policy/membership.h"

void gathering_begin(struct membership *membership, int64_t now);
/* Does nothing unless the membership is gathering. */
void gathering_review(struct membership *membership, int64_t now);
/* How many launchers an attempt with that many workers has at most; 0 for each their own number. */
int gathering_places(const struct membership *membership, int workers);
/* The coordinator's own machine can be done without only if others can take over. */
bool gathering_can_do_without(const struct membership *membership, int member);
/* Whether the job would be rid of the member, at the next gathering, for the failures it caused. */
bool gathering_can_drop(const struct membership *membership, int member, int64_t now);
void gathering_expel(struct membership *membership, int member, int failures);
void gathering_make_spare(struct membership *membership, int member);

static inline void emit(struct membership *membership, struct effect effect) {
    fifo_push(&membership->effects, &effect, sizeof effect);
}
