/* The calls of a sharded run: who owns a parameter, and how the others get its new values. */
#include <stdlib.h>

#include "runtime/api/managed.h"
#include "runtime/api/run.h"
#include "runtime/recovery/donors.h"

static bool wants_shards(const accel_run *run) {
    return settings_word(&run->settings, TRAINING_SHARD) == SHARD_OPTIMIZER;
}

static int by_address(const void *one, const void *other) {
    uintptr_t first = (uintptr_t)(*(const accel_tensor *const *)one)->data;
    uintptr_t second = (uintptr_t)(*(const accel_tensor *const *)other)->data;
    return (first > second) - (first < second);
}

/* Unsharded, such memory gets both updates. With two owners, one would overwrite the other. */
static int refuse_shared_memory(const struct registry *registry, struct fault *fault) {
    accel_tensor **sorted =
        (accel_tensor **)calloc(registry->trainable_count + 1, sizeof(accel_tensor *));
    if (!sorted)
        return fail_memory(fault);
    size_t count = 0;
    for (size_t i = 0; i < registry->trainable_count; i++)
        if (registry->trainable[i]->bytes > 0)
            sorted[count++] = registry->trainable[i];
    qsort((void *)sorted, count, sizeof(accel_tensor *), by_address);
    int result = 0;
    for (size_t i = 1; result == 0 && i < count; i++)
        if ((uintptr_t)sorted[i]->data - (uintptr_t)sorted[i - 1]->data < sorted[i - 1]->bytes)
            result = fail_as(ACCEL_ERROR_USAGE, fault,
                             "training.shard = optimizer cannot shard \"%s\" and \"%s\", which "
                             "overlap in memory; make them one parameter, or turn sharding off",
                             sorted[i - 1]->name, sorted[i]->name);
    free((void *)sorted);
    return result;
}

int run_choose_owners(accel_run *run) {
    if (run->registry.has_owners)
        return 0;
    if (wants_shards(run) && !(run->options.flags & ACCEL_ALLOWS_SHARDING))
        return fail_as(ACCEL_ERROR_SETTINGS, &run->fault, "%s, but %s; see accel-sharding(7)",
                       settings_cite(&run->settings, TRAINING_SHARD).text,
                       run_service(run) == SERVICE_FULL
                           ? "the program lacks the flag ACCEL_ALLOWS_SHARDING"
                           : "the script steps and saves its optimizer itself");
    int result = wants_shards(run) ? refuse_shared_memory(&run->registry, &run->fault) : 0;
    if (result < 0)
        return result;
    int copies = wants_shards(run) ? (int)settings_count(&run->settings, TRAINING_SHARD_COPIES)
                                   : run->link.workers;
    return registry_choose_owners(&run->registry, &run->group.whole, run->link.rank, copies,
                                  &run->fault);
}

void run_announce_sharding(const accel_run *run) {
    const struct registry *registry = &run->registry;
    if (registry_is_sharded(registry))
        link_say(&run->link,
                 "the optimizer's state is sharded over %d workers, in %d cop%s; rank 0 keeps that "
                 "of %.0f%% of the parameters",
                 run->link.workers, registry->copies, registry->copies == 1 ? "y" : "ies",
                 100 * (double)registry->owned_floats /
                     (double)max_u64(registry->gradient_floats, 1));
    else if (wants_shards(run) && run->link.workers > 1)
        link_say(&run->link,
                 "training.shard saves no memory on %d workers, since %s gives each of them the "
                 "whole state",
                 run->link.workers, settings_cite(&run->settings, TRAINING_SHARD_COPIES).text);
}

bool run_knows_owners(accel_tensor *parameter, const char *call) {
    if (!parameter || run_expect(parameter->run, RUN_ANY, call) < 0)
        return false;
    if (!parameter->trainable)
        run_refuse(parameter->run, "%s was called for \"%s\", which is not trained", call,
                   parameter->name);
    return parameter->trainable &&
           run_record(parameter->run, run_choose_owners(parameter->run)) == 0;
}

bool accel_owns(accel_tensor *parameter) {
    return run_knows_owners(parameter, __func__) && !parameter->is_others;
}

int accel_first_owner(accel_tensor *parameter) {
    return run_knows_owners(parameter, __func__) && registry_is_sharded(&parameter->run->registry)
               ? parameter->shard
               : -1;
}

int run_expect_shared_update(accel_run *run, const char *call) {
    return run->step.owes_update
               ? run_refuse(run, "%s was called where accel_share_update was expected", call)
               : 0;
}

static int try_to_share(accel_run *run, float *const *floats) {
    if (!run_group_is_intact(run))
        return ACCEL_ERROR_PEER;
    if (run_can_exchange(run) && !run_is_shorthanded(run))
        return sharing_run(&run->group.gradients->sharing, floats, &run->fault);
    struct donors donors = {.collective = &run->group.collective, .registry = &run->registry};
    return donors_share(&donors, floats, &run->fault);
}

/* The owners' values stay as they are, so it can be done again after a loss. */
static int share(accel_run *run, enum call_kind kind, float *const *floats) {
    /* Before the collective, so that a GPU that is stuck or broken is known as this rank's. */
    int result = run->gpu ? run->gpu->ops->wait(run->gpu, &run->fault) : 0;
    enum phase interrupted = link_enter(&run->link, PHASE_EXCHANGE);
    if (result == 0)
        result = run_barrier(run, (struct call){kind, {run->step.facts.number}});
    if (result == 0)
        do
            result = run_confirm(run, try_to_share(run, floats));
        while (result == NOT_CONFIRMED);
    link_enter(&run->link, interrupted);
    return result;
}

accel_result accel_share_update(accel_run *run) {
    int result = run_expect(run, RUN_UPDATING, __func__);
    if (result < 0 || !run->step.owes_update)
        return result;
    result = run_settle(run, share(run, CALL_SHARE_UPDATE, NULL));
    run->step.owes_update = false;
    return result;
}

accel_result accel_share_means(accel_run *run, float *const *means) {
    int result = run_expect(run, RUN_UPDATING, __func__);
    if (result < 0 || !registry_is_sharded(&run->registry))
        return result;
    const struct registry *registry = &run->registry;
    float **all = (float **)calloc(registry->trainable_count + 1, sizeof *all);
    for (size_t i = 0; all && i < registry->trainable_count; i++)
        all[i] = registry->trainable[i]->is_others
                     ? means[i]
                     : gradients_mean(run->group.gradients, registry->trainable[i]);
    result = all ? share(run, CALL_SHARE_MEANS, all) : fail_memory(&run->fault);
    free((void *)all);
    return run_settle(run, result);
}
