/* What accel-launch --verify and the workers of its short runs have in common.
 *
 * Each rank writes a trace of JSON lines into the run folder. The first line is about the run:
 *     {"service": N, "reference_workers": TEXT, "data": TEXT, "tied": TEXT}
 * The last two may be missing, and "tied" says why the bits hold for one number of workers only.
 * Each later line has a "step", and its "loss" or the digests of the "tensors" after it. */
#pragma once

#include <stdio.h>

/* "end:N" has the workers exit after N steps of this start, and "kill:N" has them save and die of
 * SIGKILL. Either way the program never gets to what follows its loop. */
#define TRIAL_VARIABLE "ACCEL_TRIAL"
#define TRIAL_END "end:"
#define TRIAL_KILL "kill:"

struct trace_name {
    char text[32];
};

static inline struct trace_name trace_name_of(int rank) {
    struct trace_name name;
    snprintf(name.text, sizeof name.text, "trace-%d.jsonl", rank);
    return name;
}
