/* Finds the first step at which two runs' metrics differ. It holds one line of each at a time. */
#include <errno.h>
#include <string.h>

#include "launcher/commands/ctl/diff.h"
#include "launcher/commands/ctl/lines.h"
#include "runtime/store/metrics_lines.h"

struct metrics {
    struct lines lines;
    struct metrics_line line; /* stays the last one once the file has ended */
    bool has_ended;
};

static void advance(struct metrics *metrics) {
    while (lines_next(&metrics->lines))
        if (metrics_read_line(metrics->lines.text, &metrics->line))
            return;
    metrics->has_ended = true;
}

/* False if either file ends first. */
static bool reach_common_step(struct metrics *a, struct metrics *b) {
    while (!a->has_ended && !b->has_ended && a->line.step != b->line.step)
        advance(a->line.step < b->line.step ? a : b);
    return !a->has_ended && !b->has_ended;
}

/* json_real gives NULL for a figure that is not finite, which so becomes null, as in the file. */
static void compare_figure(json_t *figures, const char *name, double one, double other) {
    if (metrics_figures_differ(one, other))
        json_object_set_new(figures, name, json_pair(json_real(one), json_real(other)));
}

static void compare_lines(json_t *figures, const struct metrics_line *a,
                          const struct metrics_line *b) {
    compare_figure(figures, "samples", a->samples, b->samples);
    compare_figure(figures, "loss", a->loss, b->loss);
    compare_figure(figures, "lr", a->learning_rate, b->learning_rate);
    compare_figure(figures, "grad_norm", a->gradient_norm, b->gradient_norm);
    if (a->skipped != b->skipped)
        json_object_set_new(figures, "skipped", json_pack("[bb]", a->skipped, b->skipped));
}

/* Reads the rest of the file, and returns its last step. A run that has taken no step has none. */
static json_t *finish(struct comparison *comparison, int run, struct metrics *metrics) {
    while (!metrics->has_ended)
        advance(metrics);
    if (metrics->lines.error != 0 && metrics->lines.error != ENOENT) {
        struct fault fault;
        fault_set(&fault, "cannot read %s/" METRICS_FILE ": %s", comparison->folders[run],
                  strerror(metrics->lines.error));
        diff_note_problem(comparison, &fault);
        comparison->has_trouble = true;
    }
    return json_count(metrics->line.step);
}

json_t *diff_steps(struct comparison *comparison) {
    struct metrics a = {.lines = lines_of(comparison->folders[0], METRICS_FILE)};
    struct metrics b = {.lines = lines_of(comparison->folders[1], METRICS_FILE)};
    json_t *figures = json_object(), *part_at = NULL;
    uint64_t agreeing = 0, from = 0, to = 0;
    for (advance(&a), advance(&b); reach_common_step(&a, &b); advance(&a), advance(&b)) {
        compare_lines(figures, &a.line, &b.line);
        if (json_object_size(figures) > 0) {
            part_at = json_count(a.line.step);
            break;
        }
        to = a.line.step;
        from = agreeing++ == 0 ? to : from;
    }
    json_t *first_end = finish(comparison, 0, &a), *second_end = finish(comparison, 1, &b);
    return json_pack("{so so so so? so so}", "agreeing", json_count(agreeing), "from",
                     json_count(from), "to", json_count(to), "part_at", part_at, "figures", figures,
                     "last", json_pair(first_end, second_end));
}
