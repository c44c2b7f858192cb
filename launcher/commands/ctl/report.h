/* What the terminal's and the page's forms of a report share. */
#pragma once

#include "config/base/buffer.h"
#include "launcher/commands/ctl/history.h"

struct range_of_loss {
    double low, high; /* never equal */
};

struct range_of_loss report_loss_range(const struct history *runs, int count);
/* Seconds of the mean worker's step. */
double report_per_step(const struct history *run, int part);
/* Each appends whole sentences, or nothing. */
void report_overview(const struct history *run, struct buffer *out);
void report_waiting(const struct history *run, struct buffer *out);
void report_difference(const struct history *runs, struct buffer *out);

/* html.c: for one run or two */
void report_page(const struct history *runs, int count, struct buffer *out);
