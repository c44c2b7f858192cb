/* mpirun does not say where rank 0 runs, so rank 0 publishes its addresses through mpirun's PMIx
 * server. A child does that, since a process that has been a client cannot be a server later. */
#pragma once

#include "launcher/plan/placement.h"

/* Node 0 gives its port. All get where it may be reached, as struct endpoint after struct endpoint.
 */
int discovery_share(const struct placement *placement, int port, struct buffer *targets,
                    struct fault *fault);
