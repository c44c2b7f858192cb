#include "launcher/commands/ctl/series.h"

#include <math.h>

#include "launcher/base/support.h"

static void merge(struct bin *bin, const struct bin *later) {
    if (later->finite > 0) {
        if (bin->finite == 0 || later->lowest.value < bin->lowest.value)
            bin->lowest = later->lowest;
        if (bin->finite == 0 || later->highest.value > bin->highest.value)
            bin->highest = later->highest;
        bin->finite += later->finite;
        /* A sum could overflow, and rounding must not carry the mean past the extremes. */
        double share = (double)later->finite / (double)bin->finite;
        double mean = bin->mean * (1 - share) + later->mean * share;
        bin->mean = mean < bin->lowest.value    ? bin->lowest.value
                    : mean > bin->highest.value ? bin->highest.value
                                                : mean;
    }
    bin->not_finite += later->not_finite;
    bin->last_step = max_u64(bin->last_step, later->last_step);
    bin->last = later->last;
}

/* Steps count from 1, so bins of width 4 hold steps 1 to 4, 5 to 8, and so on. */
static uint64_t bin_number(const struct series *series, uint64_t step) {
    return (step + (UINT64_C(1) << series->doublings) - 1) >> series->doublings;
}

static void append(struct series *series, struct bin bin) {
    size_t count = series->count;
    if (count > 0 && bin_number(series, series->bins[count - 1].first_step) ==
                         bin_number(series, bin.first_step))
        merge(&series->bins[count - 1], &bin);
    else
        series->bins[series->count++] = bin;
}

static void double_width(struct series *series) {
    size_t count = series->count;
    series->doublings++;
    series->count = 0;
    for (size_t i = 0; i < count; i++)
        append(series, series->bins[i]);
}

void series_add(struct series *series, uint64_t step, double value) {
    if (!series->bins)
        series->bins = allocate(MOST_BINS + 1, sizeof *series->bins);
    while (series->count > 0 && series->bins[series->count - 1].first_step >= step)
        series->count--;
    bool is_finite = isfinite(value);
    append(series, (struct bin){.first_step = step,
                                .last_step = step,
                                .finite = is_finite,
                                .not_finite = !is_finite,
                                .mean = is_finite ? value : 0,
                                .lowest = {step, value},
                                .highest = {step, value},
                                .last = value});
    while (series->count > MOST_BINS)
        double_width(series);
}

struct bin series_total(const struct series *series) {
    struct bin total = series->count > 0 ? series->bins[0] : (struct bin){0};
    for (size_t i = 1; i < series->count; i++)
        merge(&total, &series->bins[i]);
    return total;
}

void series_free(struct series *series) {
    free(series->bins);
    *series = (struct series){0};
}
