/* Follows the keeper's news of the workers, in the order in which they exit. The first failure is
 * the attempt's cause, so the news waits while a failed worker's error file is read. */
#pragma once

#include "launcher/agent/attempt.h"

/* For a watch on the keeper's news. */
void exits_on_news(void *agent);
/* What waitpid has said of the keeper. */
void exits_on_keeper(struct agent *agent, int status);
/* No keeper was started. With a `signal` the workers count as ended by it, and otherwise as unable
 * to start. */
void exits_without_keeper(struct agent *agent, int signal);
void exits_tick(struct agent *agent);
