/* The parts of the HTML report, which is of one run or two. */
#pragma once

#include "config/base/buffer.h"
#include "launcher/commands/ctl/history.h"

/* page.c: the whole page. The runs must have been read with their details. */
void page_write(const struct history *runs, int count, struct buffer *out);

/* page_plots.c */
void page_plots(const struct history *runs, int count, struct buffer *out);

/* page_settings.c */
void page_settings(const struct history *runs, int count, struct buffer *out);
