/* The report's plots: which there are, their order, their legend and their captions. */
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "launcher/base/support.h"
#include "launcher/commands/ctl/html.h"
#include "launcher/commands/ctl/page.h"
#include "launcher/commands/ctl/plot.h"

/* This counts the program's own values. It keeps the file to a size that can be sent and opened. */
enum { MOST_PLOTS = 100 };

static const struct series no_series;

/* One value, with its series in each run. */
struct subject {
    const char *name;
    const struct series *series[2];
    bool is_sparse;
};

/* What the plots' common axis and legend need to know. */
struct survey {
    uint64_t first_step, last_step;
    bool has_band, has_not_finite, has_mark[MARK_KINDS];
};

static bool is_sparse(const struct series *series, const struct history *run) {
    struct bin total = series_total(series);
    return series->count > 0 && 2 * (total.finite + total.not_finite) <= run->steps;
}

/* Values that are logged rarely are mostly those of evaluations, and must not be crowded out by
 * hundreds of figures for each layer. */
static int sparse_first(const void *left, const void *right) {
    const struct subject *a = left, *b = right;
    return a->is_sparse != b->is_sparse ? b->is_sparse - a->is_sparse
                                        : strverscmp(a->name, b->name);
}

static size_t list_logged(const struct history *runs, int count, struct subject *subjects) {
    size_t listed = 0;
    for (int run = 0; run < count; run++) {
        const struct logged_values *logged = &runs[run].details->logged;
        for (size_t i = 0; i < logged->count; i++) {
            struct subject subject = {logged->named[i].name, {&no_series, &no_series}, false};
            if (run > 0 && logged_find(&runs[0].details->logged, subject.name))
                continue;
            for (int each = run; each < count; each++) {
                const struct series *found = logged_find(&runs[each].details->logged, subject.name);
                subject.series[each] = found ? found : &no_series;
                subject.is_sparse |= is_sparse(subject.series[each], &runs[each]);
            }
            subjects[listed++] = subject;
        }
    }
    qsort(subjects, listed, sizeof *subjects, sparse_first);
    return listed;
}

static void cover(struct survey *survey, uint64_t first_step, uint64_t last_step) {
    survey->first_step = min_u64(survey->first_step, first_step);
    survey->last_step = max_u64(survey->last_step, last_step);
}

static void survey_series(struct survey *survey, const struct series *series) {
    struct bin total = series_total(series);
    if (series->count > 0)
        cover(survey, total.first_step, total.last_step);
    survey->has_band |= series->doublings > 0;
    survey->has_not_finite |= total.not_finite > 0;
}

/* A failure may lie beyond the metrics, whose last lines it has cost. */
static void survey_marks(struct survey *survey, const struct marks *marks) {
    for (enum mark_kind kind = 0; kind < MARK_KINDS; kind++) {
        const struct mark_list *list = &marks->of[kind];
        if (list->count > 0)
            cover(survey, list->marks[0].step, list->marks[list->count - 1].step);
        survey->has_mark[kind] |= list->count > 0;
    }
}

static void put_legend(const struct survey *survey, int count, struct buffer *out) {
    static const char *const meanings[MARK_KINDS] = {
        [MARK_FAILURE] = "failure",
        [MARK_UNUSABLE_CHECKPOINT] = "damaged or unreadable checkpoint",
        [MARK_SUSPECT_CHECKPOINT] = "suspect checkpoint",
        [MARK_CHECKPOINT] = "checkpoint",
        [MARK_GONE_CHECKPOINT] = "checkpoint no longer on disk"};
    buffer_puts(out, "<p class=legend>");
    for (enum mark_kind kind = MARK_KINDS; kind-- > 0;) {
        if (!survey->has_mark[kind])
            continue;
        buffer_puts(out, "<span class=key>");
        plot_key_of_mark(kind, out);
        buffer_printf(out, "%s</span> ", meanings[kind]);
    }
    if (survey->has_not_finite) {
        buffer_puts(out, "<span class=key>");
        plot_key_of_not_finite(out);
        buffer_puts(out, "NaN or infinite</span> ");
    }
    if (survey->has_band) {
        buffer_puts(out, "<span class=key>");
        plot_key_of_band(out);
        buffer_puts(out, "lowest to highest, around the mean</span>");
    }
    buffer_printf(out,
                  "</p><p class=remark>The horizontal axis is the step. %sPoint at a mark for its "
                  "details.</p>\n",
                  count > 1 ? "Each run's marks have its colour. " : "");
}

static void put_summary(const struct series *series, struct buffer *out) {
    struct bin total = series_total(series);
    if (series->count == 0) {
        buffer_puts(out, "not logged");
        return;
    }
    if (total.finite == 1 && total.not_finite == 0) {
        buffer_printf(out, "%.6g at step %" PRIu64, total.last, total.last_step);
        return;
    }
    int digits = plot_digits(&total, 4);
    if (isfinite(total.last))
        buffer_printf(out, "last %.*g", digits, total.last);
    else
        buffer_puts(out, "last not finite");
    if (total.finite > 0 && total.lowest.value < total.highest.value)
        buffer_printf(out, "; lowest %.*g at step %" PRIu64 "; highest %.*g at step %" PRIu64,
                      digits, total.lowest.value, total.lowest.step, digits, total.highest.value,
                      total.highest.step);
    if (total.not_finite > 0)
        buffer_printf(out, "; NaN or infinite in %" PRIu64 " step%s", total.not_finite,
                      plural(total.not_finite));
}

static void put_figure(const struct subject *subject, const struct history *runs, int count,
                       const struct axis *steps, struct buffer *out) {
    struct plot plot = {.title = subject->name, .steps = steps, .run_count = count};
    buffer_puts(out, "<figure><figcaption>");
    html_element(out, "h3", subject->name);
    for (int run = 0; run < count; run++) {
        plot.runs[run] =
            (struct plotted_run){runs[run].folder, subject->series[run], &runs[run].details->marks};
        buffer_puts(out, "<div class=remark>");
        if (count > 1) {
            plot_key_of_run(run, out);
            html_text(out, runs[run].folder);
            buffer_puts(out, ": ");
        }
        put_summary(subject->series[run], out);
        buffer_puts(out, "</div>");
    }
    buffer_puts(out, "</figcaption>\n");
    plot_draw(&plot, out);
    buffer_puts(out, "</figure>\n");
}

static void put_left_out(const struct subject *subjects, size_t count, bool has_more,
                         struct buffer *out) {
    buffer_printf(out,
                  "<p class=left-out>A report plots at most %d logged values. These are only in "
                  "metrics.jsonl: ",
                  MOST_PLOTS);
    for (size_t i = 0; i < count; i++) {
        buffer_puts(out, i > 0 ? ", " : "");
        html_text(out, subjects[i].name);
    }
    buffer_puts(out, has_more ? ", and others.</p>\n" : ".</p>\n");
}

void page_plots(const struct history *runs, int count, struct buffer *out) {
    enum { BUILT_IN = 3 };
    const struct history *one = &runs[0], *other = &runs[count - 1];
    struct subject subjects[BUILT_IN + 2 * MOST_NAMES] = {
        {"Loss", {&one->loss, &other->loss}, false},
        {"Learning rate", {&one->details->rate, &other->details->rate}, false},
        {"Gradient norm", {&one->details->gradient_norm, &other->details->gradient_norm}, false}};
    size_t listed = BUILT_IN + list_logged(runs, count, subjects + BUILT_IN);
    size_t plotted = min_u64(listed, BUILT_IN + MOST_PLOTS);

    struct survey survey = {.first_step = UINT64_MAX};
    for (size_t i = 0; i < plotted; i++)
        for (int run = 0; run < count; run++)
            survey_series(&survey, subjects[i].series[run]);
    buffer_puts(out, "<h2>Training</h2>\n");
    if (survey.first_step == UINT64_MAX) {
        buffer_puts(out, "<p>There is nothing to plot, since no step has been recorded.</p>\n");
        return;
    }
    for (int run = 0; run < count; run++)
        survey_marks(&survey, &runs[run].details->marks);
    put_legend(&survey, count, out);

    struct axis steps = axis_of_steps(survey.first_step, survey.last_step);
    for (size_t i = 0; i < plotted; i++) {
        buffer_puts(out, i == BUILT_IN ? "<h2>Logged by the program</h2>\n" : "");
        put_figure(&subjects[i], runs, count, &steps, out);
    }
    if (listed > plotted)
        put_left_out(subjects + plotted, listed - plotted,
                     one->details->logged.has_more || other->details->logged.has_more, out);
}
