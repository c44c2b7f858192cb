/* A launcher under srun that ends with no coordinator may be the job's last. If the batch script is
 * gone too, nothing would end the job, so it is requeued or cancelled from here. */
#pragma once

#include "launcher/base/errand.h"
#include "launcher/plan/plan.h"

struct abandonment {
    struct errand errand;
    const struct plan *plan;
    bool was_stopped;
    int folder_fd; /* of a folder with the job's lease; or -1 */
    bool is_under_way;
};

/* The caller has set `plan`, `was_stopped` and `folder_fd`. It takes the last over. */
void abandonment_begin(struct abandonment *abandonment, struct errands *errands);
