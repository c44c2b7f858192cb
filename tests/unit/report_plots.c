/* The arithmetic of the HTML report: the choice of ticks, and the thinning of long runs. */
#include <criterion/criterion.h>
#include <float.h>
#include <math.h>
#include <string.h>

#include "config/base/buffer.h"
#include "launcher/commands/ctl/axis.h"
#include "launcher/commands/ctl/series.h"
#include "tests/unit/seeded.h"

static void expect_labels(struct axis axis, const char *expected) {
    struct buffer labels = {0};
    for (size_t i = 0; i < axis.tick_count; i++)
        buffer_printf(&labels, "%s%s", i > 0 ? " " : "", axis.ticks[i].label);
    cr_expect_str_eq(buffer_text(&labels), expected);
    buffer_free(&labels);
}

Test(report_axis, linear_ticks_are_round_and_short) {
    expect_labels(axis_linear(0.31, 2.3), "0 0.5 1 1.5 2 2.5");
    expect_labels(axis_linear(0.1, 0.3), "0.1 0.15 0.2 0.25 0.3");
    expect_labels(axis_linear(-7, 3), "-8 -6 -4 -2 0 2 4");
    expect_labels(axis_linear(0, 1e-3), "0 0.0002 0.0004 0.0006 0.0008 0.001");
    expect_labels(axis_linear(0, 2e-4), "0 5e-5 1e-4 1.5e-4 2e-4");
    expect_labels(axis_linear(10, 1.9e6), "0 500k 1M 1.5M 2M");
    expect_labels(axis_linear(-DBL_MAX, DBL_MAX), "-2e308 -1e308 0 1e308 2e308");
}

Test(report_axis, a_constant_lies_inside_its_axis) {
    expect_labels(axis_linear(0, 0), "-1 -0.5 0 0.5 1");
    expect_labels(axis_linear(-10, -10), "-11 -10.5 -10 -9.5 -9");
}

Test(report_axis, logarithmic_ticks_thin_out_as_the_range_grows) {
    expect_labels(axis_logarithmic(0.3, 12), "0.2 0.5 1 2 5 10 20");
    expect_labels(axis_logarithmic(1e-4, 2e4), "1e-4 0.01 1 100 10k 1M");
    expect_labels(axis_logarithmic(0.4, 900), "0.1 1 10 100 1000");
}

Test(report_axis, steps_are_whole) {
    expect_labels(axis_of_steps(0, 0), "0 1");
    expect_labels(axis_of_steps(1, 3), "0 1 2 3");
    expect_labels(axis_of_steps(1, 1234567), "0 200k 400k 600k 800k 1M 1.2M");
    expect_labels(axis_of_steps(905, 1000), "920 940 960 980 1000");
    expect_labels(axis_of_steps(9, 9), "8 9");
}

static void check_covers(struct axis axis, double low, double high) {
    cr_assert(axis.tick_count >= 2 && axis.tick_count <= 10, "%a to %a", low, high);
    cr_assert(axis_fraction(&axis, low) > -1e-6 && axis_fraction(&axis, high) < 1 + 1e-6,
              "%a to %a", low, high);
    for (size_t i = 1; i < axis.tick_count; i++) {
        cr_assert_str_neq(axis.ticks[i].label, axis.ticks[i - 1].label);
        cr_assert_leq(strlen(axis.ticks[i].label), strlen("-1.234567e-300"));
    }
}

static double draw_double(uint64_t *state) {
    return ldexp((double)draw(state, 1, 1 << 20), (int)draw(state, 0, 2077) - 1074);
}

Test(report_axis, any_range_is_covered_by_a_few_distinct_labels) {
    uint64_t state = 1;
    for (int trial = 0; trial < 2000; trial++) {
        double one = draw_double(&state), other = draw_double(&state);
        double low = fmin(one, other), high = fmax(one, other);
        double close = high - ldexp(high, -(int)draw(&state, 0, 60));
        check_covers(axis_linear(-one, other), -one, other);
        check_covers(axis_linear(close, high), close, high);
        if (high / 10 >= low)
            check_covers(axis_logarithmic(low, high), low, high);
        if (close > 0 && high / 1000 > 0)
            check_covers(axis_logarithmic(high / 1000, high), high / 1000, high);
        check_covers(axis_logarithmic(1 + trial, 199.0 * (1 + trial)), 1 + trial,
                     199.0 * (1 + trial));
        uint64_t last = draw(&state, 1, LAST_STEP) >> draw(&state, 0, 59);
        uint64_t first = last - (last >> draw(&state, 0, 59));
        check_covers(axis_of_steps(first, last), (double)first, (double)last);
    }
}

Test(report_series, spikes_outlast_the_thinning_of_a_million_steps) {
    struct series series = {0};
    for (uint64_t step = 1; step <= 1000000; step++)
        series_add(&series, step, step == 123457 ? 50 : step == 7 ? -3 : step == 999 ? NAN : 1);
    struct bin total = series_total(&series);
    cr_expect(series.count > MOST_BINS / 2 && series.count <= MOST_BINS);
    cr_expect(total.highest.step == 123457 && total.highest.value == 50);
    cr_expect(total.lowest.step == 7 && total.lowest.value == -3);
    cr_expect(total.finite == 999999 && total.not_finite == 1);
    cr_expect_float_eq(total.mean, 1 + 45.0 / 999999, 1e-9);
    series_free(&series);
}

Test(report_series, a_rare_value_keeps_its_points_and_a_repeated_step_replaces_later_ones) {
    struct series series = {0};
    for (uint64_t step = 10000; step <= 1000000; step += 10000)
        series_add(&series, step, DBL_MAX);
    cr_expect(series.count == 100 && series_total(&series).mean == DBL_MAX);
    series_add(&series, 20000, 5);
    cr_expect(series.count == 2 && series.bins[1].mean == 5);
    series_free(&series);
}
