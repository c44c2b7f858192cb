/* The collectives that a program may call for its own ends. */
#include <math.h>

#include "runtime/api/run.h"

static int expect_data(accel_run *run, const void *data, uint64_t bytes, const char *call) {
    int result = run_expect(run, RUN_ANY, call);
    if (result == 0 && !data && bytes > 0)
        return run_refuse(run, "%s was given NULL for its data", call);
    if (result == 0 && bytes > LARGEST_TENSOR_BYTES)
        return run_refuse(run, "%s was given more than the limit of 64 TiB", call);
    return result;
}

accel_result accel_barrier(accel_run *run) {
    int result = run_expect(run, RUN_ANY, __func__);
    if (result < 0)
        return result;
    return run_settle(run, collective_barrier(&run->group.collective,
                                              (struct call){.kind = CALL_BARRIER}, &run->fault));
}

static int combine(accel_run *run, enum call_kind kind, double *values, uint64_t count,
                   const char *call) {
    uint64_t bytes = min_u64(count, LARGEST_TENSOR_BYTES) * sizeof *values;
    int result = expect_data(run, values, bytes, call);
    if (result < 0)
        return result;
    buffer_append(collective_prepare(&run->group.collective, (struct call){kind, {count}}), values,
                  bytes);
    result = collective_all_gather(&run->group.collective, &run->fault);
    for (int rank = 0; result == 0 && rank < run->link.workers; rank++) {
        const double *part = collective_part(&run->group.collective, rank, NULL);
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

accel_result accel_broadcast(accel_run *run, void *data, uint64_t bytes, int root) {
    int result = expect_data(run, data, bytes, __func__);
    if (result < 0)
        return result;
    if (root < 0 || root >= run->link.workers)
        return run_refuse(run, "%s was given the root %d, but the ranks are 0 to %d", __func__,
                          root, run->link.workers - 1);
    struct call call = {CALL_BROADCAST, {bytes, (uint64_t)root}};
    result = collective_barrier(&run->group.collective, call, &run->fault);
    if (result == 0)
        result =
            run->group.channel->ops->broadcast(run->group.channel, data, bytes, root, &run->fault);
    return run_settle(run, result);
}

accel_result accel_gather(accel_run *run, const void *data, uint64_t bytes, const void **all,
                          const uint64_t **sizes) {
    int result = expect_data(run, data, bytes, __func__);
    if (result < 0)
        return result;
    if (!all || !sizes)
        return run_refuse(run, "%s needs places for its results", __func__);
    buffer_append(collective_prepare(&run->group.collective, (struct call){.kind = CALL_GATHER}),
                  data, bytes);
    result = collective_all_gather(&run->group.collective, &run->fault);
    buffer_truncate(&run->gathered_bytes, 0);
    buffer_truncate(&run->gathered_sizes, 0);
    for (int rank = 0; result == 0 && rank < run->link.workers; rank++) {
        uint64_t size = 0;
        const void *part = collective_part(&run->group.collective, rank, &size);
        buffer_append(&run->gathered_bytes, part, size);
        buffer_append(&run->gathered_sizes, &size, sizeof size);
    }
    if (run->gathered_bytes.failed || run->gathered_sizes.failed)
        result = fail_memory(&run->fault);
    *all = run->gathered_bytes.data;
    *sizes = (const uint64_t *)run->gathered_sizes.data;
    return run_settle(run, result);
}
