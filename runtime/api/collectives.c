/* The collectives that a program may call for its own ends. */
#include <math.h>

#include "runtime/api/managed.h"
#include "runtime/api/run.h"

static int expect_data(accel_run *run, const void *data, uint64_t bytes, const char *call) {
    int result = run_expect(run, RUN_ANY, call);
    if (result == 0 && !data && bytes > 0)
        return run_refuse(run, "%s was given NULL for its data", call);
    if (result == 0 && bytes > LARGEST_TENSOR_BYTES)
        return run_refuse(run, "%s was given more than the limit of 64 TiB", call);
    return result;
}

static int gather_from_all(accel_run *run) {
    int result = run_gather(run);
    return result < 0 ? result : run_note_own_call(run);
}

/* A barrier can do without an absent rank, unless it is one that the others may count on to have
 * done something. */
accel_result accel_barrier(accel_run *run) {
    int result = run_expect(run, RUN_ANY, __func__);
    if (result < 0)
        return result;
    result = run_barrier(run, (struct call){.kind = CALL_BARRIER});
    if (result == 0 && !members_include(&run->recovery.present, 0))
        result = run_give_up_because(run, "a barrier of the program's waited for rank 0");
    return run_settle(run, result);
}

static int combine(accel_run *run, enum call_kind kind, double *values, uint64_t count,
                   const char *call) {
    uint64_t bytes = min_u64(count, LARGEST_TENSOR_BYTES) * sizeof *values;
    int result = expect_data(run, values, bytes, call);
    if (result < 0)
        return result;
    buffer_append(collective_prepare(&run->group.collective, (struct call){kind, {count}}), values,
                  bytes);
    result = gather_from_all(run);
    for (int rank = 0; result == 0 && rank < run->link.workers; rank++) {
        const double *part = run_gathered(run, rank, NULL);
        for (uint64_t i = 0; i < count; i++) {
            if (rank > 0 && kind == CALL_SUM)
                values[i] += part[i];
            else if (rank == 0 || part[i] > values[i] || isnan(part[i]))
                values[i] = part[i];
        }
    }
    return run_settle(run, result);
}

accel_result accel_sum(accel_run *run, double *values, uint64_t count) {
    return combine(run, CALL_SUM, values, count, __func__);
}

accel_result accel_max(accel_run *run, double *values, uint64_t count) {
    return combine(run, CALL_MAX, values, count, __func__);
}

/* After a gather that has shown all members to be in the same call. */
static int broadcast(accel_run *run, void *data, uint64_t bytes, int root) {
    struct channel *channel = run->group.channel;
    return run_confirm(run, run_group_is_intact(run)
                                ? channel->ops->broadcast(channel, data, bytes, root, &run->fault)
                                : fail_aborted(&run->fault));
}

accel_result accel_broadcast(accel_run *run, void *data, uint64_t bytes, int root) {
    int result = expect_data(run, data, bytes, __func__);
    if (result < 0)
        return result;
    if (root < 0 || root >= run->link.workers)
        return run_refuse(run, "%s was given the root %d, but the ranks are 0 to %d", __func__,
                          root, run->link.workers - 1);
    collective_prepare(&run->group.collective,
                       (struct call){CALL_BROADCAST, {bytes, (uint64_t)root}});
    result = gather_from_all(run);
    if (result == 0)
        result = broadcast(run, data, bytes, root);
    if (result == NOT_CONFIRMED)
        result = run_give_up_because(run, "the loss came in a collective call of the program's");
    return run_settle(run, result);
}

accel_result accel_broadcast_present(accel_run *run, void *data, uint64_t bytes, int root) {
    const struct members *present = &run->recovery.present;
    int result = expect_data(run, data, bytes, "accel_broadcast");
    if (result < 0 || run->recovery.is_alone)
        return result;
    result =
        run_barrier(run, (struct call){CALL_BROADCAST, {bytes, root < 0 ? 0 : (uint64_t)root}});
    if (result == 0 && (root < 0 || members_include(present, root)))
        result = broadcast(run, data, bytes, root < 0 ? 0 : members_below(present, root));
    return run_settle(run, result == NOT_CONFIRMED ? 0 : result);
}

static int gather(accel_run *run, int (*complete)(accel_run *), const void *data, uint64_t bytes,
                  const void **all, const uint64_t **sizes) {
    int result = expect_data(run, data, bytes, "accel_gather");
    if (result < 0)
        return result;
    if (!all || !sizes)
        return run_refuse(run, "accel_gather needs places for its results");
    buffer_append(collective_prepare(&run->group.collective, (struct call){.kind = CALL_GATHER}),
                  data, bytes);
    result = complete(run);
    buffer_truncate(&run->gathered_bytes, 0);
    buffer_truncate(&run->gathered_sizes, 0);
    for (int member = 0; result == 0 && member < run->recovery.present.count; member++) {
        uint64_t size = 0;
        const void *part = run_gathered(run, member, &size);
        buffer_append(&run->gathered_bytes, part, size);
        buffer_append(&run->gathered_sizes, &size, sizeof size);
    }
    if (run->gathered_bytes.failed || run->gathered_sizes.failed)
        result = fail_memory(&run->fault);
    *all = run->gathered_bytes.data;
    *sizes = (const uint64_t *)run->gathered_sizes.data;
    return run_settle(run, result);
}

accel_result accel_gather(accel_run *run, const void *data, uint64_t bytes, const void **all,
                          const uint64_t **sizes) {
    return gather(run, gather_from_all, data, bytes, all, sizes);
}

accel_result accel_gather_present(accel_run *run, const void *data, uint64_t bytes,
                                  const void **all, const uint64_t **sizes) {
    return gather(run, run_gather, data, bytes, all, sizes);
}
