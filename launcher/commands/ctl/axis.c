#include "launcher/commands/ctl/axis.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Rounding an axis's ends outwards can add one interval at each of them. */
enum { VALUE_INTERVALS = 6, STEP_INTERVALS = 8 };

/* A range is at least this share of its largest value, so that labels need at most seven digits. */
#define NARROWEST 1e-5L
/* A value that misses a tick by this share of an interval is on it: 0.3 is no exact double. */
#define SLACK 1e-9L

static long double round_interval(long double least) {
    long double power = powl(10, floorl(log10l(least)));
    long double factor = least / power - SLACK;
    return power * (factor <= 1 ? 1 : factor <= 2 ? 2 : factor <= 5 ? 5 : 10);
}

/* This gives "1.5e-4" where printf would give "1.500000e-04". */
static void label_with_exponent(struct tick *tick) {
    char text[sizeof tick->label];
    snprintf(text, sizeof text, "%.7Le", tick->value);
    char *exponent = text + strcspn(text, "e");
    long power = strtol(exponent + 1, NULL, 10);
    *exponent = '\0';
    snprintf(tick->label, sizeof tick->label, "%.8ge%d", strtod(text, NULL), (int)power);
}

/* The notation goes by `scale`, so that the labels of one axis can share it. */
static void add_tick(struct axis *axis, long double value, long double scale) {
    static const char *const suffixes[] = {"", "k", "M", "G"};
    struct tick *tick = &axis->ticks[axis->tick_count++];
    tick->value = value;
    scale *= 1 + SLACK;
    if (value != 0 && (scale < 1e-3L || scale >= 1e12L)) {
        label_with_exponent(tick);
        return;
    }
    size_t thousands = 0;
    for (; scale >= 1e4L && fabsl(value) >= 1000 - SLACK && thousands + 1 < COUNT_OF(suffixes);
         thousands++)
        value /= 1000;
    snprintf(tick->label, sizeof tick->label, "%.8Lg%s", value, suffixes[thousands]);
}

static void add_multiples(struct axis *axis, long double interval) {
    long double scale = fmaxl(fabsl(axis->low), fabsl(axis->high));
    long long last = llroundl(floorl(axis->high / interval + SLACK));
    for (long long i = llroundl(ceill(axis->low / interval - SLACK)); i <= last; i++)
        add_tick(axis, (long double)i * interval, scale);
}

struct axis axis_linear(double low, double high) {
    long double size = fmax(fabs(low), fabs(high)), span = (long double)high - low;
    long double margin = size == 0   ? 1
                         : span == 0 ? size / 10
                                     : fmaxl(0, size * NARROWEST - span) / 2;
    long double interval = round_interval((span + 2 * margin) / VALUE_INTERVALS);
    struct axis axis = {.low = floorl((low - margin) / interval + SLACK) * interval,
                        .high = ceill((high + margin) / interval - SLACK) * interval};
    add_multiples(&axis, interval);
    return axis;
}

/* The numbers 1, 2, 5, 10, 20 and so on have the indices 0, 1, 2, 3, 4. */
static long double round_number(int index) {
    static const int factors[] = {1, 2, 5};
    int place = (index % 3 + 3) % 3, power = (index - place) / 3;
    return factors[place] * powl(10, power);
}

struct axis axis_logarithmic(double low, double high) {
    long double decades = log10l(high) - log10l(low);
    int stride = decades <= 2.3L ? 1 : 3 * (int)lroundl(round_interval(fmaxl(1, decades / 6)));
    int index = stride * (int)floorl(3 * floorl(log10l(low) + SLACK) / stride);
    while (round_number(index + stride) <= low * (1 + SLACK))
        index += stride;
    struct axis axis = {.low = round_number(index), .is_logarithmic = true};
    for (; axis.high < high * (1 - SLACK); index += stride) {
        axis.high = round_number(index);
        add_tick(&axis, axis.high, axis.high);
    }
    return axis;
}

struct axis axis_of_steps(uint64_t first, uint64_t last) {
    struct axis axis = {.high = (long double)max_u64(last, 1)};
    /* Metrics begin late if their file was removed. The axis then does so too. */
    if (first > last / 4 && first > 1)
        axis.low = fminl((long double)first, axis.high - fmaxl(1, axis.high * NARROWEST));
    add_multiples(&axis, round_interval(fmaxl(1, (axis.high - axis.low) / STEP_INTERVALS)));
    return axis;
}

double axis_fraction(const struct axis *axis, long double value) {
    if (axis->is_logarithmic)
        return (double)(logl(value / axis->low) / logl(axis->high / axis->low));
    return (double)((value - axis->low) / (axis->high - axis->low));
}
