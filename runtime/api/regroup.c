/* Gathers that outlive a peer.
 *
 * No member can finish a gather before all have entered it. So when a loss interrupts them, the
 * survivors are at most one gather apart. In the new group those who are ahead give the others the
 * result that they missed, and then all go on from the same point. */
#include <stdlib.h>
#include <string.h>

#include "runtime/api/run.h"
#include "runtime/recovery/donors.h"

struct greeting {
    uint64_t gathers;
    uint64_t has_state;
};

static void keep_result(accel_run *run, const struct members *present) {
    struct recovery *recovery = &run->recovery;
    struct gathered spare = recovery->last;
    recovery->last = run->group.collective.all;
    run->group.collective.all = spare;
    if (recovery->present.group != present->group)
        recovery->present = *present;
}

static int catch_up(accel_run *run, int leader, uint64_t gathers) {
    struct recovery *recovery = &run->recovery;
    const struct gathered *last = &recovery->last;
    struct buffer packed = {0};
    if (run->link.members.index == leader) {
        buffer_append(&packed, &recovery->present, sizeof recovery->present);
        buffer_append(&packed, last->sizes, (size_t)recovery->present.count * sizeof *last->sizes);
        buffer_append(&packed, last->bytes.data, last->bytes.size);
    }
    int result = collective_broadcast(&run->group.collective, &packed, leader, &run->fault);
    if (result == 0 && recovery->shared.gathers < gathers) {
        /* The gather was in this worker's group before, whose indices only it knows. */
        const struct members *theirs = (const struct members *)packed.data;
        struct members present = *theirs;
        present.index = members_below(&present, run->link.rank);
        struct gathered *all = &run->group.collective.all;
        size_t sizes = (size_t)present.count * sizeof *all->sizes;
        memcpy(all->sizes, theirs + 1, sizes);
        if (gathered_arrange(all, present.count)) {
            memcpy(all->bytes.data, (const char *)(theirs + 1) + sizes, all->bytes.size);
            keep_result(run, &present);
            recovery->shared.gathers = gathers;
        } else {
            result = fail_memory(&run->fault);
        }
    }
    buffer_free(&packed);
    return result;
}

static int check_nothing_is_lost(accel_run *run, const bool *has_state) {
    const struct donors donors = {&run->group.collective, &run->registry, .has_state = has_state};
    if (donors_find(&donors, UNSHARDED) < 0)
        return run_give_up_because(run, "no worker with the state was left");
    for (int shard = 0; registry_is_sharded(&run->registry) && shard < run->link.workers; shard++)
        if (donors_find(&donors, shard) < 0)
            return run_give_up_because(
                run, "all owners of rank %d's shard were lost (training.shard_copies = %d)", shard,
                run->registry.copies);
    return 0;
}

static int even_out(accel_run *run, bool *has_state) {
    struct collective *collective = &run->group.collective;
    uint64_t least = UINT64_MAX, most = 0;
    int leader = 0;
    bool all_have_state = true;
    for (int index = 0; index < run->link.members.count; index++) {
        const struct greeting *theirs = collective_part(collective, index, NULL);
        has_state[index] = theirs->has_state;
        all_have_state &= has_state[index];
        if (!has_state[index])
            continue;
        least = min_u64(least, theirs->gathers);
        leader = theirs->gathers > most ? index : leader;
        most = max_u64(most, theirs->gathers);
    }
    int result = check_nothing_is_lost(run, has_state);
    if (result == 0 && least < most)
        result = catch_up(run, leader, most);
    return result < 0 || all_have_state ? result : run_pass_state_on(run, has_state);
}

static int meet_in_newest_group(accel_run *run) {
    struct collective *collective = &run->group.collective;
    group_abort(&run->group);
    int result = link_enter_group(&run->link, &run->fault);
    if (result == 0)
        result = group_reopen(&run->group, &run->fault);
    if (result < 0)
        return result;
    struct greeting own = {run->recovery.shared.gathers, !run->recovery.lacks_state};
    buffer_append(collective_prepare(collective, (struct call){.kind = CALL_RECOVERY}), &own,
                  sizeof own);
    bool *has_state = calloc((size_t)run->link.workers, sizeof *has_state);
    result = has_state ? collective_all_gather(collective, &run->fault) : fail_memory(&run->fault);
    if (result == 0)
        result = even_out(run, has_state);
    free(has_state);
    return result;
}

int run_regroup(accel_run *run) {
    struct recovery *recovery = &run->recovery;
    if (recovery->obstacle)
        return run_give_up_because(run, "%s", recovery->obstacle);
    struct collective *collective = &run->group.collective;
    struct buffer unsent = collective->message;
    collective->message = (struct buffer){0};
    gradients_stop(run->group.gradients);
    int result = 0;
    do
        result = meet_in_newest_group(run);
    while (result == ACCEL_ERROR_PEER && link_regroups(&run->link) && !recovery->has_given_up);
    buffer_free(&collective->message);
    collective->message = unsent;
    /* Whatever has gone wrong here, a restart may yet work. */
    return result < 0 && result != ACCEL_ERROR_PEER ? run_give_up(run) : result;
}

static int gather_alone(accel_run *run) {
    const struct buffer *message = &run->group.collective.message;
    struct gathered *last = &run->recovery.last;
    last->sizes[0] = message->size;
    if (message->failed || !gathered_arrange(last, 1))
        return fail_memory(&run->fault);
    memcpy(last->bytes.data, message->data, message->size);
    return 0;
}

/* Returns 0 or ACCEL_ERROR_MISMATCH if there is a result. */
static int complete_gather(accel_run *run) {
    struct recovery *recovery = &run->recovery;
    for (uint64_t before = recovery->shared.gathers;;) {
        if (link_is_outdated(&run->link)) {
            int result = link_aborted(&run->link) ? fail_aborted(&run->fault) : run_regroup(run);
            if (result < 0)
                return result;
            if (recovery->shared.gathers > before)
                return gathered_compare_calls(&recovery->last, recovery->present.count,
                                              &run->fault);
            continue;
        }
        int result = collective_all_gather(&run->group.collective, &run->fault);
        if (result == 0 || result == ACCEL_ERROR_MISMATCH) {
            keep_result(run, &run->link.members);
            recovery->shared.gathers++;
        }
        if (result != ACCEL_ERROR_PEER || !link_regroups(&run->link))
            return result;
    }
}

static int count_in_exchange(const struct recovery *recovery) {
    int count = 0;
    for (int index = 0; index < recovery->present.count; index++)
        count += gathered_call(&recovery->last, index)->kind == CALL_EXCHANGE;
    return count;
}

/* After a loss the micro-batches are dealt otherwise, and such calls would no longer match. */
static const char among_batches[] = "the program makes collective calls among its micro-batches";

static bool is_among_batches(const accel_run *run, uint64_t kind) {
    return run->state & (RUN_IN_STEP | RUN_IN_BATCH) && run->step.taken > 0 &&
           !run->step.is_exchanged && kind != CALL_EXCHANGE && kind != CALL_SYNC &&
           kind != CALL_RECOVERY && kind != CALL_COMPARE;
}

int run_gather(accel_run *run) {
    struct recovery *recovery = &run->recovery;
    const struct buffer *message = &run->group.collective.message;
    if (recovery->is_alone || message->failed)
        return gather_alone(run);
    uint64_t kind = ((const struct call *)message->data)->kind;
    int result = is_among_batches(run, kind) ? run_forgo_recovery(run, among_batches) : 0;
    while (result == 0 && (result = complete_gather(run)) == ACCEL_ERROR_MISMATCH) {
        if (run_is_shorthanded(run) || recovery->shared.join_point != JOIN_NOWHERE)
            return run_give_up(run);
        int in_exchange = count_in_exchange(recovery);
        /* A replacement may lack what the program keeps for itself, such as a count of its steps.
         * If the fault is another, it comes back after the restart, and is reported then. */
        if (in_exchange == 0 || in_exchange == recovery->present.count)
            return recovery->present.group > 0 ? run_give_up(run) : result;
        result = run_forgo_recovery(run, among_batches);
        if (result == 0 && kind == CALL_EXCHANGE)
            return GATHER_VOID;
    }
    if (result < 0)
        return result;
    recovery->shared.join_point = JOIN_NOWHERE;
    return recovery->needs_rank_0 && !members_include(&recovery->present, 0)
               ? run_give_up_because(run, "rank 0 was lost in a step's hooks, which must run again")
               : 0;
}

const void *run_gathered(const accel_run *run, int index, uint64_t *size) {
    return gathered_contribution(&run->recovery.last, index, size);
}

int run_barrier(accel_run *run, struct call call) {
    collective_prepare(&run->group.collective, call);
    return run_gather(run);
}

bool run_group_is_intact(const accel_run *run) {
    return run->recovery.present.group == run->link.members.group && !link_is_outdated(&run->link);
}

int run_confirm(accel_run *run, int result) {
    if (!run->recovery.is_on || run->recovery.has_given_up ||
        (result < 0 && result != ACCEL_ERROR_PEER))
        return result;
    if (result < 0 && link_aborted(&run->link))
        return fail_aborted(&run->fault);
    buffer_append(collective_prepare(&run->group.collective, (struct call){.kind = CALL_RECOVERY}),
                  &(bool){result >= 0}, sizeof(bool));
    int gathered = run_gather(run);
    for (int index = 0; gathered == 0 && index < run->recovery.present.count; index++)
        if (!*(const bool *)run_gathered(run, index, NULL))
            return NOT_CONFIRMED;
    return gathered < 0 ? gathered : result;
}
