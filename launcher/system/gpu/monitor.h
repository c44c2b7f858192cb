/* Watches this machine's workers' cards from a thread, since a call about a broken one may never
 * return. For the same reason there is one for the process, and it is never stopped. */
#pragma once

#include "launcher/system/gpu/cards.h"
#include "launcher/system/gpu/reading.h"

/* Does nothing unless the driver knows the cards. */
void monitor_start(const struct card *cards, int count);
/* Waits, for at most a second, until the readings are newer than this call. */
void monitor_catch_up(void);
/* Not `known` if there is no such card. */
struct card_reading monitor_reading(int index);
/* Forgets the errors so far. */
void monitor_begin_attempt(void);
