/* From top to bottom, a plot has the rows of marks, the curves, and the steps' labels.
 * Its size does not grow with the run: a series has a limited number of bins, and marks that would
 * cover each other are drawn as one. */
#include "launcher/commands/ctl/plot.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "launcher/commands/ctl/html.h"

/* These are in the picture's own units, which are pixels at its full size. */
enum {
    WIDTH = 860,
    CURVES_HEIGHT = 180,
    LEAST_LEFT_MARGIN = 64,
    RIGHT_MARGIN = 40,
    BOTTOM_MARGIN = 28,
    ROW_HEIGHT = 12,
    LABEL_GAP = 8,
    DIGIT_WIDTH = 8, /* at most, in the labels' font */
    MARK_WIDTH = 10
};

enum {
    /* More lines than this, from one kind of mark down through the curves, would hide those. */
    MOST_RULES = 20,
    /* A value that is logged in every step gets points up to the first count, and any other value
     * up to the second. Beyond that the points would run together. */
    MOST_DENSE_POINTS = 40,
    MOST_SPARSE_POINTS = 256,
    /* A linear axis would flatten the typical value if the highest were so many times as large. */
    LOGARITHMIC_RATIO = 20
};

static const struct {
    const char *class, *shape, *plural;
} looks[MARK_KINDS] = {[MARK_GONE_CHECKPOINT] = {"gone", "m-3.5 -3h7l-3.5 6z",
                                                 "checkpoints that are no longer on disk"},
                       [MARK_CHECKPOINT] = {"checkpoint", "m-4.5 -4h9l-4.5 8z", "checkpoints"},
                       [MARK_SUSPECT_CHECKPOINT] = {"doubtful",
                                                    "m0 -5.5l5.5 5.5l-5.5 5.5l-5.5 -5.5z",
                                                    "suspect checkpoints"},
                       [MARK_UNUSABLE_CHECKPOINT] = {"unusable", "m-4 -4h8v8h-8z",
                                                     "damaged or unreadable checkpoints"},
                       [MARK_FAILURE] = {"failure", "m-4 -4l8 8m0 -8l-8 8", "failures"}};

struct canvas {
    const struct plot *plot;
    struct axis values;
    int left, top, bottom;
    struct buffer *out;
};

static double x_of(const struct canvas *canvas, long double step) {
    return canvas->left +
           (WIDTH - RIGHT_MARGIN - canvas->left) * axis_fraction(canvas->plot->steps, step);
}

static double y_of(const struct canvas *canvas, long double value) {
    return canvas->bottom - CURVES_HEIGHT * axis_fraction(&canvas->values, value);
}

static double x_of_bin(const struct canvas *canvas, const struct bin *bin) {
    return x_of(canvas, ((long double)bin->first_step + (long double)bin->last_step) / 2);
}

static int rising(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

/* The result has no ticks if no value is finite. */
static struct axis choose_value_axis(const struct plot *plot) {
    double means[2 * MOST_BINS], low = INFINITY, high = -INFINITY;
    size_t count = 0;
    for (int run = 0; run < plot->run_count; run++) {
        const struct series *series = plot->runs[run].series;
        for (size_t i = 0; i < series->count; i++) {
            if (series->bins[i].finite == 0)
                continue;
            means[count++] = series->bins[i].mean;
            low = fmin(low, series->bins[i].lowest.value);
            high = fmax(high, series->bins[i].highest.value);
        }
    }
    if (count == 0)
        return (struct axis){.high = 1};
    qsort(means, count, sizeof *means, rising);
    return low > 0 && high / LOGARITHMIC_RATIO > means[count / 2] ? axis_logarithmic(low, high)
                                                                  : axis_linear(low, high);
}

static int left_margin(const struct axis *values) {
    size_t longest = 0;
    for (size_t i = 0; i < values->tick_count; i++)
        longest = max_u64(longest, strlen(values->ticks[i].label));
    return (int)max_u64(LEAST_LEFT_MARGIN, longest * DIGIT_WIDTH + LABEL_GAP);
}

static void draw_axes(const struct canvas *canvas) {
    const struct axis *steps = canvas->plot->steps, *values = &canvas->values;
    int width = WIDTH - RIGHT_MARGIN - canvas->left;
    for (const struct tick *tick = values->ticks; tick < values->ticks + values->tick_count; tick++)
        buffer_printf(canvas->out,
                      "<path class=grid d=\"M%d %.1fh%d\"/><text class=y x=%d y=%.1f>%s</text>\n",
                      canvas->left, y_of(canvas, tick->value), width, canvas->left - LABEL_GAP,
                      y_of(canvas, tick->value), tick->label);
    for (const struct tick *tick = steps->ticks; tick < steps->ticks + steps->tick_count; tick++)
        buffer_printf(canvas->out,
                      "<path class=axis d=\"M%.1f %dv4\"/><text class=x x=%.1f y=%d>%s</text>\n",
                      x_of(canvas, tick->value), canvas->bottom, x_of(canvas, tick->value),
                      canvas->bottom + 20, tick->label);
    buffer_printf(canvas->out, "<path class=axis d=\"M%d %dh%d\"/>\n", canvas->left, canvas->bottom,
                  width);
    if (values->is_logarithmic)
        buffer_printf(canvas->out, "<text class=remark x=%d y=%d>logarithmic scale</text>\n",
                      WIDTH - RIGHT_MARGIN - LABEL_GAP, canvas->top + 14);
    if (values->tick_count == 0)
        buffer_printf(canvas->out, "<text class=remark x=%d y=%d>no value is finite</text>\n",
                      WIDTH - RIGHT_MARGIN - LABEL_GAP, canvas->top + 14);
}

/* Finds the next bins in a row that all have finite values, from `*end` on. */
static bool next_segment(const struct series *series, size_t *first, size_t *end) {
    for (*first = *end; *first < series->count && series->bins[*first].finite == 0;)
        ++*first;
    for (*end = *first; *end < series->count && series->bins[*end].finite > 0;)
        ++*end;
    return *end > *first;
}

static void add_vertex(const struct canvas *canvas, struct sample sample) {
    buffer_printf(canvas->out, "%.1f %.1f ", x_of(canvas, (long double)sample.step),
                  y_of(canvas, sample.value));
}

/* The outline passes through each bin's extremes at their own steps, so a spike is where it was. */
static void draw_band(const struct canvas *canvas, const struct series *series) {
    buffer_puts(canvas->out, "<path class=band d=\"");
    for (size_t first = 0, end = 0; next_segment(series, &first, &end);) {
        buffer_puts(canvas->out, "M");
        for (size_t i = first; i < end; i++)
            add_vertex(canvas, series->bins[i].highest);
        for (size_t i = end; i-- > first;)
            add_vertex(canvas, series->bins[i].lowest);
        buffer_puts(canvas->out, "z");
    }
    buffer_puts(canvas->out, "\"/>\n");
}

/* Each segment ends with a line of no length, whose round cap shows even a lone value. */
static void draw_curve(const struct canvas *canvas, const struct series *series) {
    buffer_puts(canvas->out, "<path class=curve d=\"");
    for (size_t first = 0, end = 0; next_segment(series, &first, &end);) {
        buffer_puts(canvas->out, "M");
        for (size_t i = first; i < end; i++)
            buffer_printf(canvas->out, "%.1f %.1f ", x_of_bin(canvas, &series->bins[i]),
                          y_of(canvas, series->bins[i].mean));
        buffer_puts(canvas->out, "h0");
    }
    buffer_puts(canvas->out, "\"/>\n");
}

static bool has_room_for_points(const struct series *series) {
    struct bin total = series_total(series);
    bool is_sparse = total.last_step - total.first_step >= series->count;
    return series->doublings == 0 &&
           series->count <= (is_sparse ? MOST_SPARSE_POINTS : MOST_DENSE_POINTS);
}

static bool ends_print_alike(const struct bin *total, int digits) {
    char lowest[32], highest[32];
    snprintf(lowest, sizeof lowest, "%.*g", digits, total->lowest.value);
    snprintf(highest, sizeof highest, "%.*g", digits, total->highest.value);
    return strcmp(lowest, highest) == 0;
}

int plot_digits(const struct bin *total, int usual) {
    if (total->finite == 0 || total->lowest.value == total->highest.value ||
        !ends_print_alike(total, usual))
        return usual;
    /* The first digit that differs may do so by rounding alone, so the next one is shown too. */
    int digits = usual + 1;
    while (digits < DBL_DECIMAL_DIG &&
           (ends_print_alike(total, digits - 1) || ends_print_alike(total, digits)))
        digits++;
    return digits;
}

/* The second run's points are rings, wide enough for a point of the first to show inside. */
static void draw_points(const struct canvas *canvas, int run) {
    const struct series *series = canvas->plot->runs[run].series;
    struct bin total = series_total(series);
    int digits = plot_digits(&total, 6);
    double radius = (series->count > MOST_SPARSE_POINTS / 2 ? 1.5 : 2.5) + 1.5 * run;
    for (size_t i = 0; i < series->count; i++) {
        const struct bin *bin = &series->bins[i];
        if (bin->finite > 0)
            buffer_printf(canvas->out,
                          "<circle class=point cx=%.1f cy=%.1f r=%.1f><title>%.*g at step %" PRIu64
                          "</title></circle>\n",
                          x_of_bin(canvas, bin), y_of(canvas, bin->mean), radius, digits, bin->mean,
                          bin->first_step);
    }
}

static void draw_not_finite(const struct canvas *canvas, const struct series *series) {
    buffer_puts(canvas->out, "<path class=not-finite d=\"");
    for (size_t i = 0; i < series->count; i++)
        if (series->bins[i].not_finite > 0)
            buffer_printf(canvas->out, "M%.1f %dv-9", x_of_bin(canvas, &series->bins[i]),
                          canvas->bottom);
    buffer_puts(canvas->out, "\"><title>NaN or infinite</title></path>\n");
}

static bool has_failed(const struct plot *plot, int run) {
    return plot->runs[run].marks->of[MARK_FAILURE].count > 0;
}

/* Failures get a row above the checkpoints, since a rescue is saved one step before its failure. */
static int rows_before(const struct plot *plot, int run) {
    int rows = 0;
    for (int earlier = 0; earlier < run; earlier++)
        rows += 1 + has_failed(plot, earlier);
    return rows;
}

/* The end of the marks that would cover the one at `first`. It bisects, since every plot asks this
 * anew and there may be a mark for each step. */
static size_t end_of_group(const struct canvas *canvas, const struct mark_list *list,
                           size_t first) {
    double limit = x_of(canvas, (long double)list->marks[first].step) + MARK_WIDTH;
    size_t end = first + 1;
    for (size_t beyond = list->count; end < beyond;) {
        size_t middle = end + (beyond - end) / 2;
        if (x_of(canvas, (long double)list->marks[middle].step) < limit)
            end = middle + 1;
        else
            beyond = middle;
    }
    return end;
}

static void draw_marks(const struct canvas *canvas, int run, enum mark_kind kind) {
    const struct mark_list *list = &canvas->plot->runs[run].marks->of[kind];
    struct buffer *out = canvas->out;
    int row =
        rows_before(canvas->plot, run) + (kind != MARK_FAILURE && has_failed(canvas->plot, run));
    int y = row * ROW_HEIGHT + ROW_HEIGHT / 2;
    size_t groups = 0;
    for (size_t first = 0; first < list->count; first = end_of_group(canvas, list, first))
        groups++;
    for (size_t first = 0, end = 0; first < list->count; first = end) {
        end = end_of_group(canvas, list, first);
        const struct mark *mark = &list->marks[first];
        double x = x_of(canvas, (long double)mark->step);
        buffer_printf(out, "<g class=\"mark %s\"><title>", looks[kind].class);
        if (canvas->plot->run_count > 1) {
            html_text(out, canvas->plot->runs[run].folder);
            buffer_puts(out, ": ");
        }
        if (end - first > 1)
            buffer_printf(out, "%zu %s, from step %" PRIu64 " to %" PRIu64 ". The first:\n",
                          end - first, looks[kind].plural, mark->step, list->marks[end - 1].step);
        struct buffer text = {0};
        mark_describe(kind, mark, &text);
        html_text(out, buffer_text(&text));
        buffer_free(&text);
        buffer_puts(out, "</title>");
        if (groups <= MOST_RULES && kind != MARK_GONE_CHECKPOINT)
            buffer_printf(out, "<path class=rule d=\"M%.1f %dV%d\"/>", x, y, canvas->bottom);
        buffer_printf(out, "<path d=\"M%.1f %d%s\"/></g>\n", x, y, looks[kind].shape);
    }
}

static void draw_run(const struct canvas *canvas, int run) {
    const struct series *series = canvas->plot->runs[run].series;
    struct bin total = series_total(series);
    buffer_printf(canvas->out, "<g class=run%d>\n", run);
    for (enum mark_kind kind = 0; kind < MARK_KINDS; kind++)
        draw_marks(canvas, run, kind);
    if (total.finite > 0 && series->doublings > 0)
        draw_band(canvas, series);
    if (total.finite > 0)
        draw_curve(canvas, series);
    if (has_room_for_points(series))
        draw_points(canvas, run);
    if (total.not_finite > 0)
        draw_not_finite(canvas, series);
    buffer_puts(canvas->out, "</g>\n");
}

void plot_draw(const struct plot *plot, struct buffer *out) {
    struct canvas canvas = {.plot = plot, .values = choose_value_axis(plot), .out = out};
    canvas.left = left_margin(&canvas.values);
    canvas.top = rows_before(plot, plot->run_count) * ROW_HEIGHT + 6;
    canvas.bottom = canvas.top + CURVES_HEIGHT;
    buffer_printf(out, "<svg class=plot viewBox=\"0 0 %d %d\" role=img aria-label=\"", WIDTH,
                  canvas.bottom + BOTTOM_MARGIN);
    html_text(out, plot->title);
    buffer_puts(out, " by step\">\n");
    draw_axes(&canvas);
    for (int run = 0; run < plot->run_count; run++)
        draw_run(&canvas, run);
    buffer_puts(out, "</svg>\n");
}

static void draw_key(struct buffer *out, int run, const char *class, const char *start,
                     const char *shape) {
    buffer_printf(out,
                  "<svg class=\"sample run%d\" viewBox=\"0 0 24 12\" aria-hidden=true>"
                  "<path class=\"%s\" d=\"%s%s\"/></svg>",
                  run, class, start, shape);
}

void plot_key_of_run(int run, struct buffer *out) {
    draw_key(out, run, "curve", "M1 6", "h22");
}

void plot_key_of_mark(enum mark_kind kind, struct buffer *out) {
    draw_key(out, 0, looks[kind].class, "M17 6", looks[kind].shape);
}

void plot_key_of_band(struct buffer *out) {
    draw_key(out, 0, "band", "M1 1", "h22v10h-22z");
}

void plot_key_of_not_finite(struct buffer *out) {
    draw_key(out, 0, "not-finite", "M19 1", "v10");
}
