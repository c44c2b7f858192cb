#include "launcher/coordinator/meter.h"

#include <inttypes.h>

#include "config/base/clock.h"

#define SPAN_NS (5 * NS_PER_S)
#define FIRST_LINE_NS (10 * NS_PER_S)
#define LONGEST_GAP_NS (300 * NS_PER_S)

static void measure(struct speed *speed, const struct sample *lead, int64_t now) {
    struct mark mark = {now, lead->step, lead->samples_here};
    if (speed->newer.at_ns == 0)
        speed->older = speed->newer = mark;
    if (mark.step == speed->last_step)
        return;
    speed->last_step = mark.step;
    if (mark.step > speed->older.step) {
        double seconds = seconds_from_ns(now - speed->older.at_ns);
        speed->steps_per_s = (double)(mark.step - speed->older.step) / seconds;
        speed->samples_per_s = (double)(mark.samples - speed->older.samples) / seconds;
    }
    if (now - speed->newer.at_ns >= SPAN_NS) {
        speed->older = speed->newer;
        speed->newer = mark;
    }
}

void meter_describe(const struct meter *meter, const struct sample *lead, struct buffer *out) {
    const struct speed *speed = &meter->speed;
    uint64_t step = lead->step, total = lead->total_steps;
    buffer_printf(out, "step %" PRIu64, step);
    if (total > 0)
        buffer_printf(out, "/%" PRIu64, total);
    /* Of a script that is only watched, neither the loss nor the samples are known. */
    bool watched = lead->service == SERVICE_WATCH;
    if (!watched)
        buffer_printf(out, "  loss %.4g", lead->loss);
    buffer_printf(out, "  lr %.3g", lead->learning_rate);
    if (speed->steps_per_s <= 0)
        return;
    if (watched)
        buffer_printf(out, "  %.3g steps/s", speed->steps_per_s);
    else
        buffer_printf(out, "  %.*f samples/s", speed->samples_per_s < 100, speed->samples_per_s);
    double left = (double)(total - step) / speed->steps_per_s;
    if (total > step && left < 1e9)
        buffer_printf(out, "  %s left", duration_text(ns_from_seconds(left)).text);
}

void meter_tick(struct meter *meter, const struct sample *lead, bool at_prompt,
                struct console *console, int64_t now) {
    int64_t age = now - meter->began_ns;
    if (lead->steps_here == 0 || lead->stage != STAGE_TRAINING) {
        console_clear_status(console);
        return;
    }
    measure(&meter->speed, lead, now);
    bool in_place = console->has_status;
    if (!meter->is_shown || (!in_place && (age < FIRST_LINE_NS || age < meter->next_line_ns)))
        return;
    struct buffer text = {0};
    meter_describe(meter, lead, &text);
    if (!in_place)
        console_say(console, "%s", buffer_text(&text));
    else if (!at_prompt)
        console_show_status(console, buffer_text(&text));
    meter->next_line_ns = age + (age < LONGEST_GAP_NS ? age : LONGEST_GAP_NS);
    buffer_free(&text);
}
