/* What makes launchers one job. */
#pragma once

#include "launcher/plan/plan.h"
#include "launcher/protocol/message.h"

/* All but its random id. */
struct join join_describe(const struct plan *plan);
/* What all of a job's launchers must agree on, a line each. */
void join_list_settings(const struct plan *plan, struct buffer *out);
/* For the lease: the same for launchers that look for each other in the same place. */
uint64_t join_identity(const struct plan *plan);
