/* What the terminal's and the page's forms of a report share. */
#pragma once

#include "config/base/buffer.h"
#include "launcher/commands/ctl/history.h"

/* Seconds of the mean worker's step. */
double report_per_step(const struct history *run, int part);
/* Each appends whole sentences, or nothing. */
void report_overview(const struct history *run, struct buffer *out);
void report_suspicion(const struct history *run, struct buffer *out);
void report_waiting(const struct history *run, struct buffer *out);
void report_difference(const struct history *runs, struct buffer *out);
