#include "runtime/math/cursor.h"

#include "runtime/math/shuffle.h"

struct range share_of(uint64_t count, int rank, int workers) {
    uint64_t each = count / (uint64_t)workers, extra = count % (uint64_t)workers;
    uint64_t first = (uint64_t)rank * each + min_u64((uint64_t)rank, extra);
    return (struct range){first, first + each + ((uint64_t)rank < extra)};
}

static uint64_t samples_per_epoch(const struct order *order) {
    return order->samples - (order->drop_last ? order->samples % order->global_batch : 0);
}

/* Stops at the largest number that a manifest can hold, which no run reaches. */
static uint64_t multiply_add(uint64_t a, uint64_t b, uint64_t c) {
    uint64_t result = 0;
    if (__builtin_mul_overflow(a, b, &result) || __builtin_add_overflow(result, c, &result))
        return INT64_MAX;
    return min_u64(result, INT64_MAX);
}

static uint64_t order_steps_per_epoch(const struct order *order) {
    if (order->samples == ACCEL_STREAM)
        return 0;
    return divide_up(samples_per_epoch(order), order->global_batch);
}

uint64_t order_total_steps(const struct order *order) {
    return multiply_add(order->epochs, order_steps_per_epoch(order), order->steps);
}

uint64_t order_total_samples(const struct order *order) {
    uint64_t per_epoch = order_steps_per_epoch(order), steps = order_total_steps(order);
    if (per_epoch == 0)
        return multiply_add(steps, order->global_batch, 0);
    return multiply_add(steps / per_epoch, samples_per_epoch(order),
                        steps % per_epoch * order->global_batch);
}

uint64_t cursor_total_steps(const struct order *order, const struct cursor *cursor) {
    if (order->steps > 0 || order->samples == ACCEL_STREAM)
        return order->steps;
    if (cursor_at_end(order, cursor))
        return cursor->step;
    uint64_t per_epoch = order_steps_per_epoch(order);
    return multiply_add(order->epochs - cursor->epoch - 1, per_epoch,
                        cursor->step + per_epoch - cursor->position / order->global_batch);
}

uint64_t cursor_total_samples(const struct order *order, const struct cursor *cursor) {
    uint64_t steps = cursor_total_steps(order, cursor);
    if (steps == 0)
        return 0;
    /* What remains is a run from this epoch's start, less the part that is behind the cursor. */
    struct order rest = *order;
    rest.epochs = 0;
    rest.steps = steps - min_u64(steps, cursor->step) + cursor->position / order->global_batch;
    return multiply_add(1, order_total_samples(&rest) - cursor->position, cursor->samples_applied);
}

bool cursor_used_short_window(const struct order *order, const struct cursor *cursor) {
    if (order->samples == ACCEL_STREAM)
        return cursor->epoch > 0;
    return cursor->step > multiply_add(cursor->epoch, order->samples / order->global_batch,
                                       cursor->position / order->global_batch);
}

void cursor_pass_dropped_window(const struct order *order, struct cursor *cursor) {
    if (cursor->position == samples_per_epoch(order)) {
        cursor->epoch++;
        cursor->position = 0;
    }
}

void cursor_align(const struct order *order, struct cursor *cursor) {
    if (order->samples == ACCEL_STREAM)
        cursor->position = round_up(cursor->position, order->global_batch);
    else
        cursor->position -= cursor->position % order->global_batch;
}

bool cursor_at_end(const struct order *order, const struct cursor *cursor) {
    return order->steps > 0 ? cursor->step >= order->steps : cursor->epoch >= order->epochs;
}

struct window cursor_window(const struct order *order, const struct cursor *cursor) {
    uint64_t left = samples_per_epoch(order) - cursor->position;
    uint64_t samples = min_u64(left, order->global_batch);
    return (struct window){.samples = samples,
                           .micro_batches = divide_up(samples, order->micro_batch),
                           .ends_epoch = samples == left};
}

void cursor_consume(struct cursor *cursor, const struct window *window) {
    cursor->step++;
    cursor->epoch += window->ends_epoch;
    cursor->position = window->ends_epoch ? 0 : cursor->position + window->samples;
}

void cursor_advance(const struct order *order, struct cursor *cursor, uint64_t steps) {
    uint64_t per_epoch = order_steps_per_epoch(order);
    uint64_t windows = cursor->position / order->global_batch + steps;
    cursor->step += steps;
    cursor->epoch += per_epoch ? windows / per_epoch : 0;
    cursor->position = (per_epoch ? windows % per_epoch : windows) * order->global_batch;
}

accel_batch cursor_batch(const struct order *order, const struct cursor *cursor, uint64_t number,
                         uint64_t *indices) {
    uint64_t offset = number * order->micro_batch;
    uint64_t count = min_u64(order->micro_batch, cursor_window(order, cursor).samples - offset);
    for (uint64_t i = 0; i < count; i++)
        indices[i] = cursor->position + offset + i;
    if (order->shuffle && order->samples != ACCEL_STREAM) {
        struct shuffle shuffle = shuffle_for_epoch(order->seed, cursor->epoch, order->samples);
        for (uint64_t i = 0; i < count; i++)
            indices[i] = shuffle_at(&shuffle, indices[i]);
    }
    return (accel_batch){.size = sizeof(accel_batch),
                         .indices = indices,
                         .count = count,
                         .seed = batch_seed(order->seed, cursor->step + 1, number),
                         .step = cursor->step + 1,
                         .epoch = cursor->epoch,
                         .number = number};
}
