/* Windows, and how workers divide them. */
#include <criterion/criterion.h>

#include "config/base/basics.h"
#include "runtime/math/cursor.h"
#include "tests/unit/seeded.h"

enum { MOST_SAMPLES = 200, LARGEST_MICRO_BATCH = 12 };

static struct order draw_order(uint64_t *state) {
    struct order order = {0};
    order.samples = draw(state, 1, MOST_SAMPLES);
    order.micro_batch = draw(state, 1, LARGEST_MICRO_BATCH);
    order.global_batch = draw(state, order.micro_batch, 6 * order.micro_batch);
    order.seed = random_next(state);
    order.shuffle = draw(state, 0, 3) > 0;
    order.drop_last = draw(state, 0, 3) == 0 && order.samples >= order.global_batch;
    return order;
}

/* Counts the samples that the workers take from the next window, and moves past it. */
static uint64_t take_step(const struct order *order, struct cursor *cursor, int workers,
                          unsigned *visits) {
    struct window window = cursor_window(order, cursor);
    uint64_t taken = 0, indices[LARGEST_MICRO_BATCH];
    for (int rank = 0; rank < workers; rank++) {
        struct range share = share_of(window.micro_batches, rank, workers);
        for (uint64_t number = share.first; number < share.end; number++) {
            accel_batch batch = cursor_batch(order, cursor, number, indices);
            cr_assert(batch.count > 0 && batch.count <= order->micro_batch);
            for (uint64_t i = 0; i < batch.count; i++)
                visits[min_u64(batch.indices[i], MOST_SAMPLES)]++;
            taken += batch.count;
        }
    }
    cr_assert_eq(taken, window.samples);
    cursor_consume(cursor, &window);
    return taken;
}

Test(cursor, each_sample_comes_once_per_epoch_whatever_the_workers) {
    for (unsigned trial = 0; trial < 400; trial++) {
        uint64_t state = trial;
        struct order order = draw_order(&state);
        struct cursor cursor = {0};
        for (uint64_t epoch = 0; epoch < 3; epoch++) {
            unsigned visits[MOST_SAMPLES + 1] = {0};
            while (cursor.epoch == epoch)
                take_step(&order, &cursor, (int)draw(&state, 1, 9), visits);
            uint64_t once = 0, all = 0, due = order.samples;
            for (uint64_t i = 0; i <= MOST_SAMPLES; i++) {
                once += i < order.samples && visits[i] == 1;
                all += visits[i];
            }
            if (order.drop_last)
                due = order.samples / order.global_batch * order.global_batch;
            cr_assert(once == due && all == due, "trial %u", trial);
        }
    }
}

Test(cursor, the_totals_are_what_a_run_consumes) {
    for (unsigned trial = 0; trial < 400; trial++) {
        uint64_t state = trial, samples = 0;
        struct order order = draw_order(&state);
        if (trial % 2)
            order.epochs = draw(&state, 1, 3);
        else
            order.steps = draw(&state, 1, 60);
        struct cursor cursor = {0};
        unsigned visits[MOST_SAMPLES + 1] = {0};
        while (!cursor_at_end(&order, &cursor))
            samples += take_step(&order, &cursor, 1, visits);
        cr_assert_eq(order_total_steps(&order), cursor.step, "trial %u", trial);
        cr_assert_eq(order_total_samples(&order), samples, "trial %u", trial);
    }
}

Test(cursor, shares_are_contiguous_and_differ_by_one_at_most) {
    for (uint64_t count = 0; count <= 40; count++) {
        for (int workers = 1; workers <= 17; workers++) {
            uint64_t next = 0;
            for (int rank = 0; rank < workers; rank++) {
                struct range share = share_of(count, rank, workers);
                cr_assert(share.first == next && share.end - next - count / workers <= 1);
                next = share.end;
            }
            cr_assert_eq(next, count);
        }
    }
}

static void expect_updates_after(uint64_t batches, uint64_t accumulation, const uint64_t due[6]) {
    struct order order = {
        .samples = 4 * batches, .micro_batch = 4, .global_batch = 4 * accumulation, .epochs = 3};
    struct cursor cursor = {0};
    for (uint64_t update = 0, done = 0; update < 6; update++) {
        cr_assert_not(cursor_at_end(&order, &cursor));
        struct window window = cursor_window(&order, &cursor);
        done += window.micro_batches;
        cr_expect_eq(done, due[update]);
        cr_expect_eq(window.ends_epoch, update % 2 == 1);
        cursor_consume(&cursor, &window);
    }
    cr_expect(cursor_at_end(&order, &cursor));
}

Test(cursor, windows_do_not_drift_from_epoch_to_epoch) {
    expect_updates_after(7, 4, (uint64_t[]){4, 7, 11, 14, 18, 21});
    expect_updates_after(3, 2, (uint64_t[]){2, 3, 5, 6, 8, 9});
}

Test(cursor, a_batch_has_its_epochs_order_and_its_steps_seed) {
    struct order order = {.samples = 10, .micro_batch = 2, .global_batch = 4, .shuffle = true};
    uint64_t indices[2];
    accel_batch batch = cursor_batch(&order, &(struct cursor){.step = 3, .epoch = 1}, 1, indices);
    cr_expect(batch.count == 2 && indices[0] == 7 && indices[1] == 8);
    cr_expect(batch.step == 4 && batch.epoch == 1 && batch.number == 1);
    cr_expect_eq(cursor_batch(&order, &(struct cursor){0}, 1, indices).seed, 0x7be1cf5338a705ba);
}

Test(cursor, a_stream_is_read_in_order_and_has_no_known_length) {
    struct order order = {
        .samples = ACCEL_STREAM, .micro_batch = 2, .global_batch = 4, .epochs = 1, .shuffle = true};
    uint64_t indices[2];
    cursor_batch(&order, &(struct cursor){.position = 1000000000}, 1, indices);
    cr_expect(indices[0] == 1000000002 && indices[1] == 1000000003);
    cr_expect_eq(order_total_steps(&order), 0);
    cr_expect_eq(order_total_samples(&order), 0);
}

Test(cursor, huge_totals_saturate_rather_than_wrap) {
    struct order order = {
        .samples = 1000000000000, .micro_batch = 1, .global_batch = 1, .epochs = 1000000000000};
    cr_expect_eq(order_total_steps(&order), INT64_MAX);
    cr_expect_eq(order_total_samples(&order), INT64_MAX);
}

Test(cursor, knows_the_runs_length_and_its_short_windows_when_drop_last_changes) {
    struct order order = {
        .samples = 9, .micro_batch = 2, .global_batch = 4, .epochs = 3, .drop_last = true};
    struct cursor cursor = {0};
    for (; !cursor_at_end(&order, &cursor); order.drop_last = cursor.step < 3) {
        cr_assert_eq(cursor_total_steps(&order, &cursor), order.drop_last ? 6 : 8);
        cr_assert_eq(cursor_used_short_window(&order, &cursor), cursor.step >= 5);
        struct window window = cursor_window(&order, &cursor);
        cursor_consume(&cursor, &window);
    }
    cr_assert_eq(cursor.step, 8);
}

Test(cursor, jumps_and_totals_agree_with_a_walk_from_any_place) {
    uint64_t state = 7;
    for (int round = 0; round < 2000; round++) {
        struct order order = draw_order(&state);
        *(round % 2 ? &order.epochs : &order.steps) = round % 2 ? 3 : 40;
        /* As after a fork, the steps so far say nothing of the place in the data. */
        struct cursor start = {.step = draw(&state, 0, 30),
                               .epoch = draw(&state, 0, 1),
                               .position = draw(&state, 0, order.samples - 1),
                               .samples_applied = draw(&state, 0, 99)};
        cursor_align(&order, &start);
        cursor_pass_dropped_window(&order, &start);
        struct cursor walked = start, jumped = start;
        while (!cursor_at_end(&order, &walked)) {
            struct window window = cursor_window(&order, &walked);
            cursor_consume(&walked, &window);
            walked.samples_applied += window.samples;
        }
        cr_assert_eq(cursor_total_steps(&order, &start), walked.step);
        cr_assert_eq(cursor_total_samples(&order, &start), walked.samples_applied);
        cursor_advance(&order, &jumped, walked.step - start.step);
        cr_assert(jumped.step == walked.step && jumped.epoch == walked.epoch &&
                  jumped.position == walked.position);
    }
}
