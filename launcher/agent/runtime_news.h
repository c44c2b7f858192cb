/* Turns what a worker's runtime says over its link into reports. */
#pragma once

#include "launcher/agent/attempt.h"
#include "launcher/protocol/bootstrap.h"

void runtime_news_take(struct agent *agent, int rank, const struct link_message *message,
                       struct bootstrap *bootstrap);
