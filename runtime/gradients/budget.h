/* Whether the gradient's memory fits. Shared memory is charged only when it is touched, and too
 * much ends in SIGKILL rather than an error, so this is asked before training starts. */
#pragma once

#include "runtime/comm/group.h"
#include "runtime/gradients/plan.h"

struct budget {
    const struct exchange_plan *plan;
    const struct link *link;
    uint64_t bytes; /* of this worker's GPU, or on the host of all the machine's workers */
};

/* Collective. */
int budget_count(struct budget *budget, const struct exchange_plan *plan, struct group *group,
                 struct fault *fault);
/* ACCEL_ERROR_MEMORY gives only the reason. */
int budget_check(const struct budget *budget, struct device *device, struct fault *fault);
/* Puts what was needed, and what would need less, around such a reason. */
void budget_explain(const struct budget *budget, struct fault *fault);
