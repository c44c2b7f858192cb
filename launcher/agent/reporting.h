/* What an agent tells its coordinator. Each call only queues a report. */
#pragma once

#include "launcher/agent/attempt.h"

void tell(struct agent *agent, struct message report);
void tell_facts(struct agent *agent, int rank);
/* With the rank's facts before it. */
void tell_of_rank(struct agent *agent, enum event_kind kind, int rank, int code, uint64_t step);
void tell_event(struct agent *agent, struct event event);
void tell_text(struct agent *agent, enum text_kind kind, int rank, const char *text, size_t size);
/* The rank's stack and the tail of its stderr, for a summary. */
void tell_last_words(struct agent *agent, int rank);
/* A line for the user, which is recorded as an event of that kind. */
void tell_user(struct agent *agent, const char *kind, const char *format, ...) PRINTF_LIKE(3, 4);
