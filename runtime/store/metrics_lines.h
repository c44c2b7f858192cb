/* Finding steps in an open metrics.jsonl, which other programs may have changed. */
#pragma once

#include "runtime/store/manifest.h"

#define METRICS_FILE "metrics.jsonl"
#define METRICS_STEP_KEY "{\"step\":"

/* The step of the last line that has one among the first `length` bytes, or 0. */
uint64_t metrics_last_step(int fd, uint64_t length);

/* The last step that the checkpoint expects in the file, before the lines that it holds itself. */
uint64_t metrics_expected_step(const struct manifest *manifest);

/* Whether the file has the lines that the checkpoint expects. */
bool metrics_reach(int fd, const struct manifest *manifest);
