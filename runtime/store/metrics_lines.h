/* Finding steps in an open metrics.jsonl, which other programs may have changed. */
#pragma once

#include <math.h>

#include "runtime/protocol/run_folder.h"
#include "runtime/store/manifest.h"

#define METRICS_STEP_KEY "{\"step\":"

/* What a step's line says of it. A figure that is not finite is written as null, and read as NaN.
 */
struct metrics_line {
    uint64_t step;
    double samples, loss, learning_rate, gradient_norm;
    bool skipped;
};

/* False if the text is not a step's line. */
bool metrics_read_line(const char *text, struct metrics_line *line);

static inline bool metrics_figures_differ(double one, double other) {
    return isfinite(one) || isfinite(other) ? one != other : false;
}

/* The step of the last line that has one among the first `length` bytes, or 0. */
uint64_t metrics_last_step(int fd, uint64_t length);

/* The last step that the checkpoint expects in the file, before the lines that it holds itself. */
uint64_t metrics_expected_step(const struct manifest *manifest);

/* Whether the file has the lines that the checkpoint expects. */
bool metrics_reach(int fd, const struct manifest *manifest);
