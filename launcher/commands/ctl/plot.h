/* Draws one value of one or two runs as SVG. The page's style sheet gives the classes their look.
 */
#pragma once

#include "config/base/buffer.h"
#include "launcher/commands/ctl/axis.h"
#include "launcher/commands/ctl/marks.h"
#include "launcher/commands/ctl/series.h"

struct plotted_run {
    const char *folder;
    const struct series *series; /* empty if the run lacks this value */
    const struct marks *marks;
};

struct plot {
    const char *title;
    const struct axis *steps;
    struct plotted_run runs[2];
    int run_count;
};

void plot_draw(const struct plot *plot, struct buffer *out);

/* How many significant digits to print of the values that `total` stands for. That is `usual`,
 * unless the lowest and the highest would then look alike. */
int plot_digits(const struct bin *total, int usual);

/* Each of these is a small picture for a legend. */
void plot_key_of_run(int run, struct buffer *out);
void plot_key_of_mark(enum mark_kind kind, struct buffer *out);
void plot_key_of_band(struct buffer *out);
void plot_key_of_not_finite(struct buffer *out);
