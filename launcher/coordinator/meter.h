/* The progress line: redrawn in place on a terminal, and in a log ever more rarely. */
#pragma once

#include "launcher/base/console.h"
#include "launcher/policy/sample.h"

/* The speed, over the last few seconds of an attempt. */
struct speed {
    struct mark {
        int64_t at_ns;
        uint64_t step, samples;
    } older, newer;
    uint64_t last_step;
    double steps_per_s, samples_per_s;
};

struct meter {
    int64_t began_ns, next_line_ns;
    bool is_shown;
    struct speed speed;
};

/* `lead` is as from outcome_lead. With `at_prompt`, a worker waits for the user, whose line must be
 * left alone. */
void meter_tick(struct meter *meter, const struct sample *lead, bool at_prompt,
                struct console *console, int64_t now);
/* "step 40/1175  loss 0.5123  lr 0.002  81,000 samples/s  14 s left" */
void meter_describe(const struct meter *meter, const struct sample *lead, struct buffer *out);
