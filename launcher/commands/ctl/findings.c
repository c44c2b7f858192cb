/* A report's conclusions, in words. */
#include <inttypes.h>
#include <math.h>

#include "config/base/clock.h"
#include "launcher/base/support.h"
#include "launcher/commands/ctl/report.h"
#include "launcher/commands/ctl/suspicion.h"

double report_per_step(const struct history *run, int part) {
    return run->steps_run > 0 ? run->mean.seconds[part] / (double)run->steps_run : 0;
}

void report_overview(const struct history *run, struct buffer *out) {
    size_t failures = json_array_size(run->failures);
    buffer_printf(out, "%" PRIu64 " step%s", run->steps, plural(run->steps));
    if (run->skipped > 0)
        buffer_printf(out, " (%" PRIu64 " skipped)", run->skipped);
    if (run->has_loss)
        buffer_printf(out, ", loss from %.4g to %.4g", run->first_loss, run->last_loss);
    if (run->seconds <= 0) {
        buffer_puts(out, ". There are no times: only accel-launch records them, for programs that "
                         "use the runtime.");
        return;
    }
    buffer_printf(out,
                  ", in %s. %zu failure%s, %" PRIu64
                  " step%s repeated; %.0f%% of the time was useful training.",
                  duration_text(ns_from_seconds(fmin(run->seconds, 1e9))).text, failures,
                  plural(failures), run->steps_repeated, plural(run->steps_repeated),
                  fmin(100, 100 * run->useful_seconds / run->seconds));
    if (run->replacements > 0 || run->absent_seconds > 0)
        buffer_printf(out,
                      " %" PRIu64 " worker%s replaced in place, with ranks absent for %s in all.",
                      run->replacements, run->replacements == 1 ? " was" : "s were",
                      duration_text(ns_from_seconds(run->absent_seconds)).text);
}

void report_suspicion(const struct history *run, struct buffer *out) {
    suspicion_explain(run->suspicion, out);
}

static size_t most_awaited(const struct history *run) {
    size_t most = 0;
    for (size_t rank = 1; rank < run->rank_count; rank++)
        most = run->ranks[rank].caused > run->ranks[most].caused ? rank : most;
    return most;
}

void report_waiting(const struct history *run, struct buffer *out) {
    double total = 0, training = 0;
    for (size_t rank = 0; rank < run->rank_count; rank++)
        total += run->ranks[rank].caused;
    for (int part = 0; part < PARTS; part++)
        training += run->mean.seconds[part];
    if (total > training / 20)
        buffer_printf(out, "Rank %zu caused %.0f%% of the waiting.", most_awaited(run),
                      100 * run->ranks[most_awaited(run)].caused / total);
}

/* The others wait for the rank that is longest in a phase, so that is the phase's cost to a step.
 */
static double slowest_per_step(const struct history *run, int part, size_t *slowest) {
    *slowest = 0;
    for (size_t rank = 1; rank < run->rank_count; rank++)
        *slowest =
            run->ranks[rank].seconds[part] > run->ranks[*slowest].seconds[part] ? rank : *slowest;
    return run->ranks[*slowest].seconds[part] / (double)run->steps_run;
}

void report_difference(const struct history *runs, struct buffer *out) {
    double steps[2] = {0, 0}, most = 0;
    for (int part = 0; part < 2 * PARTS; part++)
        steps[part / PARTS] += report_per_step(&runs[part / PARTS], part % PARTS);
    if (steps[0] <= 0 || steps[1] <= 0) {
        buffer_puts(out, "Both runs need timed steps to be compared.");
        return;
    }
    int slow = steps[1] > steps[0], culprit = 0;
    buffer_printf(out, "A step takes %.3g ms in %s and %.3g ms in %s", 1e3 * steps[0],
                  runs[0].folder, 1e3 * steps[1], runs[1].folder);
    if (steps[slow] < 1.05 * steps[!slow]) {
        buffer_puts(out, ", which is about the same.");
        return;
    }
    size_t rank = 0, other = 0;
    for (int part = 0; part < PARTS; part++) {
        double growth = slowest_per_step(&runs[slow], part, &rank) -
                        slowest_per_step(&runs[!slow], part, &other);
        /* Waiting is the cause only if no work explains it. */
        growth /= PHASE_DATA + part == PHASE_WAITING ? 4 : 1;
        culprit = growth > most ? part : culprit;
        most = fmax(most, growth);
    }
    double slower = slowest_per_step(&runs[slow], culprit, &rank),
           faster = slowest_per_step(&runs[!slow], culprit, &other);
    buffer_printf(out,
                  ". The difference is mostly in \"%s\": %.3g ms a step on rank %zu of %s, against "
                  "at most %.3g ms.",
                  step_part_name(culprit), 1e3 * slower, rank, runs[slow].folder, 1e3 * faster);
}
