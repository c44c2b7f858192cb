#include "runtime/recovery/preflight.h"

#include <sys/random.h>
#include <unistd.h>

#include "config/base/clock.h"
#include "runtime/protocol/result.h"
#include "runtime/store/probe.h"

static int refuse(struct fault *fault) {
    return fail_as(ACCEL_ERROR_CHECKPOINT, fault, "the run could not be saved: %s", fault->text);
}

static int find_if_shared(struct group *group, struct store *store, uint64_t token, bool *is_shared,
                          struct fault *fault) {
    const struct link *link = group->link;
    struct fault ignored;
    *is_shared = store_locate(store, token, &ignored) == 0 &&
                 (link->rank == 0 || link->rank != link->first_local || probe_join(store));
    return collective_all_hold(&group->collective, CALL_START, is_shared, fault);
}

int preflight_storage(struct group *group, struct store *store, uint64_t *token, bool *is_shared,
                      struct fault *fault) {
    bool leads = group->link->rank == 0;
    bool had_folder = leads && access(store->checkpoints.text, F_OK) == 0;
    struct fault problem, later;
    if (getrandom(token, sizeof *token, 0) < 0)
        *token = (uint64_t)clock_now_ns();
    bool works =
        !leads || (store_locate(store, *token, &problem) == 0 && probe_begin(store, &problem) == 0);
    int result = group->channel->ops->broadcast(group->channel, token, sizeof *token, 0, fault);
    if (result == 0)
        result = find_if_shared(group, store, *token, is_shared, fault);
    if (leads && probe_end(store, had_folder, works ? &problem : &later) < 0)
        works = false;
    if (result == 0 && !works) {
        *fault = problem;
        result = refuse(fault);
    }
    return collective_agree(&group->collective, CALL_START, result, fault);
}

/* Rank 0 knows only the state that it owns, and takes the other parameters to have as much each. */
static uint64_t bytes_of_shards(const struct registry *registry) {
    uint64_t own = 0;
    for (size_t i = 0; i < registry->count; i++)
        own += registry->tensors[i]->is_sharded ? registry->tensors[i]->bytes : 0;
    return own == 0 ? 0
                    : (uint64_t)((double)own * (double)registry->gradient_floats /
                                 (double)max_u64(registry->owned_floats, 1));
}

int preflight_room(const struct snapshots *snapshots, const struct store *store, bool has_earlier,
                   struct fault *fault) {
    uint64_t bytes = bytes_of_shards(snapshots->registry), largest = snapshots->own.size;
    for (size_t i = 0; i < snapshots->plan.count; i++) {
        const struct planned_part *part = &snapshots->plan.parts[i];
        bytes += part->is_frozen && has_earlier ? 0 : part->bytes;
        largest = max_u64(largest, part->bytes);
    }
    return probe_room(store, bytes, largest, fault) < 0 ? refuse(fault) : 0;
}
