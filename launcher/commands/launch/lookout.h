/* Reads the lease for a launcher that has no office, and claims it. Both are errands, one at a
 * time. */
#pragma once

#include "launcher/base/services.h"
#include "launcher/coordinator/office.h"

struct lookout;

/* A claim's outcome. */
struct claim {
    int result; /* of office_claim */
    struct office *office;
    int listener_fd;
    struct fault fault;
};

struct lookout_calls {
    void (*on_lease)(void *context, const struct lease *lease);
    void (*on_claim)(void *context, const struct claim *claim);
    void *context;
};

struct lookout *lookout_open(struct services *services, const struct plan *plan,
                             struct lookout_calls calls);
/* Accepts NULL. */
void lookout_close(struct lookout *lookout);
/* The folder is held from when it is first found, so that it may be moved. If a reading is under
 * way, that one will do, unless this one `must_be_new`. */
void lookout_read(struct lookout *lookout, const char *folder, bool must_be_new);
/* A new descriptor of the folder; or -1, as before the first reading. Accepts NULL. */
int lookout_lend_folder(const struct lookout *lookout);
/* Follows a reading. The new coordinator is to listen at `address`, or on a free port there. */
void lookout_claim(struct lookout *lookout, const struct lease *stale, struct endpoint address);
