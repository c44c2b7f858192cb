/* The progress line: redrawn in place on a terminal, and in a log ever more rarely. */
#include <inttypes.h>

#include "launcher/job/state.h"

#define SPAN_NS (5 * NS_PER_S)
#define FIRST_LINE_NS (10 * NS_PER_S)
#define LONGEST_GAP_NS (300 * NS_PER_S)

static void measure(struct meter *meter, const struct status_page *page, int64_t now) {
    struct mark mark = {now, page_get(page->step), page_get(page->samples_here)};
    if (meter->newer.at_ns == 0)
        meter->older = meter->newer = mark;
    if (mark.step == meter->last_step)
        return;
    meter->last_step = mark.step;
    if (mark.step > meter->older.step) {
        double seconds = seconds_from_ns(now - meter->older.at_ns);
        meter->steps_per_s = (double)(mark.step - meter->older.step) / seconds;
        meter->samples_per_s = (double)(mark.samples - meter->older.samples) / seconds;
    }
    if (now - meter->newer.at_ns >= SPAN_NS) {
        meter->older = meter->newer;
        meter->newer = mark;
    }
}

void meter_describe(const struct job *job, struct buffer *out) {
    const struct status_page *page = attempt_page(&job->attempt, 0);
    const struct meter *meter = &job->attempt.meter;
    uint64_t step = page_get(page->step), total = page_get(page->total_steps);
    buffer_printf(out, "step %" PRIu64, step);
    if (total > 0)
        buffer_printf(out, "/%" PRIu64, total);
    /* Of a script that is only watched, neither the loss nor the samples are known. */
    bool watched = page_get(page->service) == SERVICE_WATCH;
    if (!watched)
        buffer_printf(out, "  loss %.4g", page_get(page->loss));
    buffer_printf(out, "  lr %.3g", page_get(page->learning_rate));
    if (meter->steps_per_s <= 0)
        return;
    if (watched)
        buffer_printf(out, "  %.3g steps/s", meter->steps_per_s);
    else
        buffer_printf(out, "  %.*f samples/s", meter->samples_per_s < 100, meter->samples_per_s);
    double left = (double)(total - step) / meter->steps_per_s;
    if (total > step && left < 1e9)
        buffer_printf(out, "  %s left", duration_text(ns_from_seconds(left)).text);
}

void meter_tick(struct job *job) {
    const struct status_page *page = attempt_page(&job->attempt, 0);
    int64_t now = job_now(job), age = now - job->began_ns;
    if (page_get(page->steps_here) == 0 || page_get(page->stage) != STAGE_TRAINING) {
        console_clear_status(&job->console);
        return;
    }
    measure(&job->attempt.meter, page, now);
    bool in_place = job->console.has_status;
    if (settings_word(job->settings, LAUNCH_PROGRESS) == WORD_OFF ||
        (!in_place && (age < FIRST_LINE_NS || age < job->next_progress_ns)))
        return;
    struct buffer text = {0};
    meter_describe(job, &text);
    if (!in_place)
        console_say(&job->console, "%s", buffer_text(&text));
    else if (!stream_at_debugger_prompt(&job->attempt.workers[0].streams[STREAM_OUT]))
        console_show_status(&job->console, buffer_text(&text));
    job->next_progress_ns = age + (age < LONGEST_GAP_NS ? age : LONGEST_GAP_NS);
    buffer_free(&text);
}
