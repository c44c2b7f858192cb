/* One visit to the site, as part of an errand: it finds the run folder, and opens the attempt's
 * logs if they are due. It works on copies, so that it can be abandoned. */
#pragma once

#include "launcher/agent/attempt.h"

struct visit {
    struct site site;
    struct path name;
    bool had_folder;
    int first, count, log_number;
    uint64_t log_limit_bytes;
    struct logs **logs; /* per local rank, if they are to be opened; or NULL */
    int log_error;      /* an errno, or 0 */
    int result;
    struct fault fault;
};

void visit_prepare(struct visit *visit, const struct agent *agent, bool opens_logs);
/* On the errand's thread. */
void visit_make(struct visit *visit);
/* Hands the results to the agent, whose streams must be open, or with NULL discards them. */
void visit_finish(struct visit *visit, struct agent *agent);
