/* Takes this worker's snapshot for a save: its parts of the plan, its shard, and on rank 0 what
 * only that writes. */
#pragma once

#include "runtime/comm/group.h"
#include "runtime/recovery/save_plan.h"
#include "runtime/recovery/staging.h"
#include "runtime/store/snapshot.h"

/* What lasts from one save to the next. */
struct snapshots {
    struct group *group;
    const struct registry *registry;
    const char *config;  /* the model's, or NULL */
    bool shares_storage; /* every machine sees the run folder */
    bool never_stages;   /* alike on all ranks */
    struct save_plan plan;
    struct staging common, own;  /* the machine's, and for this worker's shard */
    const bool *replicas_differ; /* so that only rank 0's are to be saved */
};

/* Collective: at the start, and again whenever any rank has registered more. With no room for
 * staging it says so, and saves are then made in the foreground. */
int snapshots_prepare(struct snapshots *snapshots, struct fault *fault);
void snapshots_free(struct snapshots *snapshots);

/* Whether the staged bytes would find memory on this machine. */
bool snapshots_have_room(const struct snapshots *snapshots);

/* Collective. With `*staged` the snapshot does not depend on the program's memory; that is cleared
 * on all ranks if a machine has no room.
 */
int snapshots_take(struct snapshots *snapshots, struct snapshot *snapshot, bool *staged,
                   struct fault *fault);
/* After that: an array of the ranks that have parts to write, or NULL if memory runs out. */
json_t *snapshots_writers(const struct snapshots *snapshots);

/* These need no other worker, and refer to the program's memory. The first gives all that is
 * replicated, and the second one part with a shard that this worker owns. */
int snapshots_take_replicated(struct snapshots *snapshots, struct snapshot *snapshot,
                              struct fault *fault);
int snapshots_take_shard(const struct snapshots *snapshots, struct snapshot *snapshot, int shard,
                         struct fault *fault);
