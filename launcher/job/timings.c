/* timings.jsonl: where each rank's time went. The stretches lengthen with the job's age, so that a
 * month takes about two thousand lines. */
#include <inttypes.h>
#include <string.h>

#include "launcher/job/state.h"

static void write_line(struct job *job, bool ends_attempt) {
    struct attempt *attempt = &job->attempt;
    if (job->timings_fd < 0 || !job->uses_runtime)
        return;
    if (!attempt->timed)
        attempt->timed = allocate((size_t)attempt->world, sizeof *attempt->timed);
    const struct sample *furthest = attempt->samples;
    uint64_t counted = 0;
    for (int rank = 0; rank < attempt->world; rank++) {
        furthest =
            attempt->samples[rank].step > furthest->step ? &attempt->samples[rank] : furthest;
        counted = max_u64(counted, attempt->timed[rank].steps_here);
    }
    struct buffer line = {0};
    int64_t now = job_now(job);
    buffer_printf(&line,
                  "{\"attempt\":%d,\"step\":%" PRIu64 ",\"steps\":%" PRIu64 ",\"seconds\":%.6f",
                  job->attempt_number, furthest->step,
                  furthest->steps_here - min_u64(counted, furthest->steps_here),
                  seconds_from_ns(now - job->timed_at_ns));
    for (int phase = PHASE_DATA; phase <= PHASE_AFTER_LOOP; phase++) {
        bool caused = phase == PHASE_AFTER_LOOP; /* which has no place here, and lends its turn */
        buffer_printf(&line, ",\"%s\":", caused ? "caused" : phase_name((enum phase)phase));
        for (int rank = 0; rank < attempt->world; rank++) {
            const struct sample *is = &attempt->samples[rank], *was = &attempt->timed[rank];
            int64_t ns = caused ? is->caused_ns - was->caused_ns
                                : is->phase_ns[phase] - was->phase_ns[phase];
            buffer_printf(&line, "%c%.4g", rank ? ',' : '[', seconds_from_ns(ns));
        }
        buffer_puts(&line, "]");
    }
    buffer_puts(&line, ends_attempt ? ",\"last\":true}\n" : "}\n");
    disk_sink_write(&job->console.records, job->timings_fd, line.data, line.size);
    buffer_free(&line);
    memcpy(attempt->timed, attempt->samples, (size_t)attempt->world * sizeof *attempt->timed);
    job->timed_at_ns = now;
}

void timings_tick(struct job *job) {
    int64_t now = job_now(job), stretch = now - job->timed_at_ns;
    if (stretch >= 2 * NS_PER_S && stretch >= (now - job->began_ns) / 200)
        write_line(job, false);
}

void timings_end_attempt(struct job *job) {
    write_line(job, true);
}
