#include "launcher/coordinator/timings.h"

#include <inttypes.h>
#include <string.h>

struct timings {
    int64_t began_ns, written_ns;
    struct sample *timed; /* as of the attempt's last line; or NULL */
};

void timings_open(struct coordinator *coordinator) {
    coordinator->timings = allocate(1, sizeof *coordinator->timings);
    coordinator->timings->began_ns = coordinator->timings->written_ns =
        coordinator_now(coordinator);
}

void timings_close(struct coordinator *coordinator) {
    free(coordinator->timings->timed);
    free(coordinator->timings);
}

/* The most that any rank has. */
struct extent {
    uint64_t step, steps_here;
};

static struct extent extent_of(const struct sample *samples, int count) {
    struct extent extent = {0};
    for (int rank = 0; rank < count; rank++)
        extent = (struct extent){max_u64(extent.step, samples[rank].step),
                                 max_u64(extent.steps_here, samples[rank].steps_here)};
    return extent;
}

static void write_line(struct coordinator *coordinator, bool ends_attempt) {
    const struct outcome *attempt = &coordinator->attempt;
    struct timings *timings = coordinator->timings;
    if (!coordinator->office->is_open || !coordinator->run.uses_runtime)
        return;
    if (!timings->timed)
        timings->timed = allocate((size_t)attempt->world, sizeof *timings->timed);
    struct extent extent = extent_of(attempt->samples, attempt->world),
                  timed = extent_of(timings->timed, attempt->world);
    /* No rank need have taken part in every step, once workers have been replaced in place. */
    uint64_t steps = timed.steps_here > 0 && attempt->supervisor->recovery.losses > 0
                         ? extent.step - min_u64(timed.step, extent.step)
                         : extent.steps_here - min_u64(timed.steps_here, extent.steps_here);
    struct buffer line = {0};
    int64_t now = coordinator_now(coordinator);
    buffer_printf(&line,
                  "{\"attempt\":%d,\"step\":%" PRIu64 ",\"steps\":%" PRIu64 ",\"seconds\":%.6f",
                  coordinator->membership.attempt, extent.step, steps,
                  seconds_from_ns(now - timings->written_ns));
    for (int phase = PHASE_DATA; phase <= PHASE_AFTER_LOOP; phase++) {
        bool caused = phase == PHASE_AFTER_LOOP; /* which has no place here, and lends its turn */
        buffer_printf(&line, ",\"%s\":", caused ? "caused" : phase_name((enum phase)phase));
        for (int rank = 0; rank < attempt->world; rank++) {
            const struct sample *is = &attempt->samples[rank], *was = &timings->timed[rank];
            int64_t ns = caused ? is->caused_ns - was->caused_ns
                                : is->phase_ns[phase] - was->phase_ns[phase];
            buffer_printf(&line, "%c%.4g", rank ? ',' : '[', seconds_from_ns(ns));
        }
        buffer_puts(&line, "]");
    }
    buffer_puts(&line, ends_attempt ? ",\"last\":true}\n" : "}\n");
    disk_sink_write(&coordinator->setup.services->console->records, coordinator->office->timings_fd,
                    line.data, line.size);
    buffer_free(&line);
    memcpy(timings->timed, attempt->samples, (size_t)attempt->world * sizeof *timings->timed);
    timings->written_ns = now;
}

void timings_tick(struct coordinator *coordinator) {
    int64_t now = coordinator_now(coordinator), period = now - coordinator->timings->written_ns;
    if (period >= 2 * NS_PER_S && period >= (now - coordinator->timings->began_ns) / 200)
        write_line(coordinator, false);
}

void timings_end_attempt(struct coordinator *coordinator) {
    write_line(coordinator, true);
    free(coordinator->timings->timed);
    coordinator->timings->timed = NULL;
}
