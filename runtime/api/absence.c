/* What a run does about an absent rank: go on without it, wait for its replacement, or have the
 * launcher restart all workers. */
#include <inttypes.h>
#include <string.h>

#include "runtime/api/managed.h"
#include "runtime/api/run.h"
#include "runtime/api/wording.h"

static const char *obstacle_in(const accel_tensor *tensor) {
    return tensor_depends_on_dealing(tensor)
               ? "some state is per worker, or changes in the forward pass"
               : NULL;
}

static const char *find_obstacle(const accel_run *run) {
    const struct group *group = &run->group;
    if ((group->network && group->network->device == &host_device) ||
        (group->across && group->across->device == &host_device))
        return "the machines talk by MPI, which cannot outlive a peer";
    if (run->registry.copies == 1)
        return "training.shard_copies is 1, so no survivor has a lost worker's shard";
    for (size_t i = 0; i < run->registry.count; i++)
        if (obstacle_in(run->registry.tensors[i]))
            return obstacle_in(run->registry.tensors[i]);
    return run->recovery.obstacle;
}

int run_decide_recovery(accel_run *run) {
    if (!(run->options.flags & ACCEL_ALLOWS_RECOVERY) || run->link.workers == 1 ||
        run_service(run) != SERVICE_FULL ||
        settings_is(&run->settings, SUPERVISOR_RECOVERY, "restart"))
        return 0;
    const char *obstacle = run->recovery.obstacle = find_obstacle(run);
    if (obstacle)
        link_report(&run->link, LINK_RECOVERABLE, false, 0, obstacle);
    run->recovery.is_on = !obstacle;
    return collective_all_hold(&run->group.collective, CALL_START, &run->recovery.is_on,
                               &run->fault);
}

void run_offer_recovery(accel_run *run) {
    struct recovery *recovery = &run->recovery;
    if (!recovery->is_on || recovery->has_offered || recovery->obstacle)
        return;
    recovery->has_offered = true;
    struct buffer briefing = {0};
    run_write_briefing(run, &briefing);
    if (briefing.failed || briefing.size > LINK_MOST_TEXT)
        run_forgo_recovery(run, "the settings and the list of machines are too long to pass on");
    else
        link_report(&run->link, LINK_RECOVERABLE, true, 0, briefing.data);
    buffer_free(&briefing);
}

bool run_is_shorthanded(const accel_run *run) {
    return run->recovery.present.count < run->link.workers;
}

int run_forgo_recovery(accel_run *run, const char *why) {
    struct recovery *recovery = &run->recovery;
    if (run_is_shorthanded(run))
        return run_give_up_because(run, "%s", why);
    if (recovery->is_on && !recovery->obstacle)
        link_report(&run->link, LINK_RECOVERABLE, false, 0, why);
    recovery->obstacle = recovery->obstacle ? recovery->obstacle : why;
    return 0;
}

int run_weigh_new_state(accel_run *run, const accel_tensor *tensor) {
    return obstacle_in(tensor) ? run_forgo_recovery(run, obstacle_in(tensor)) : 0;
}

int run_give_up(accel_run *run) {
    reword(&run->fault);
    if (!run->recovery.has_given_up)
        link_report(&run->link, LINK_CANNOT_RECOVER, 0, 0, run->fault.text);
    run->recovery.has_given_up = true;
    return ACCEL_ERROR_PEER;
}

int run_note_own_call(accel_run *run) {
    if (run->state & (RUN_OPENED | RUN_BETWEEN_STEPS))
        return run_forgo_recovery(run, "the program makes a collective call before its loop that "
                                       "is no barrier, and a replacement would make it alone");
    if (run_is_shorthanded(run))
        return run_give_up_because(run, "a collective call of the program's needed all ranks");
    run->recovery.shared.makes_own_calls = true;
    run->step.began_with_own_call |= run->state == RUN_IN_STEP && !run->step.is_exchanged;
    return 0;
}

const char *run_why_wait(const accel_run *run) {
    const struct recovery *recovery = &run->recovery;
    if (!run_is_shorthanded(run))
        return NULL;
    if (!members_include(&recovery->present, 0))
        return "programs give rank 0 duties of its own";
    if (recovery->shared.makes_own_calls)
        return "the loop makes collective calls that need all ranks";
    if (recovery->shared.lacks_memory)
        return "a step does not fit in memory on fewer workers";
    if (!run->recipe.exact)
        return "with training.reduction = fast the result depends on the number of workers";
    return registry_is_sharded(&run->registry) && !run->saver.snapshots.shares_storage
               ? "without a shared run folder, saving the shards takes all ranks"
               : NULL;
}

/* A replacement that ran no step at all would lack what the loop leaves in the program's variables.
 */
const char *run_why_wait_for_step(const accel_run *run) {
    const char *why = run_why_wait(run);
    if (why || !run_is_shorthanded(run))
        return why;
    struct cursor next = run->cursor;
    cursor_advance(&run->recipe.order, &next, 1);
    return cursor_at_end(&run->recipe.order, &next) ? "all ranks take part in the last step" : NULL;
}

int run_await_replacement(accel_run *run, enum join_point point, const char *why) {
    struct recovery *recovery = &run->recovery;
    if (point == JOIN_IN_STEP && run->step.began_with_own_call)
        return run_give_up_because(run, "the step began with a collective call of the program's, "
                                        "which a replacement would make alone");
    if (point == JOIN_IN_STEP && !run_state_is_unchanged(run, true, &run->fault))
        return run_give_up(run);
    /* A replacement that copied a wrong replica would make that look like a second opinion. */
    int result = run_compare_replicas(run);
    if (result != 0)
        return result == NOT_CONFIRMED ? 0 : result;
    recovery->shared.join_point = point;
    if (!run_group_is_intact(run))
        return 0;
    bool misses_duties = point != JOIN_IN_STEP && !members_include(&recovery->present, 0);
    if (why && recovery->present.index == 0)
        link_say(&run->link,
                 "the others wait %s step %" PRIu64 " for the replacement, because %s%s",
                 point == JOIN_IN_STEP ? "in" : "after", run->step.facts.number, why,
                 misses_duties ? "; what it does after that step's update, except in a hook, may "
                                 "be lost"
                               : "");
    return link_await_group(&run->link, &run->fault);
}

accel_result accel_forgo_recovery(accel_run *run, const char *why) {
    int result = run_expect(run, RUN_ANY, __func__);
    return result < 0 ? result : run_settle(run, run_forgo_recovery(run, why));
}

void accel_describe_group(const accel_run *run, struct group_facts *facts) {
    const struct recovery *recovery = &run->recovery;
    *facts = (struct group_facts){.number = recovery->present.group,
                                  .dealing = run->step.dealt.group,
                                  .count = recovery->present.count,
                                  .index = recovery->present.index,
                                  .uses_hooks = recovery->shared.uses_hooks};
}
