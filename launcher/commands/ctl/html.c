/* A report as one page that needs no other file and runs no script. */
#include <math.h>
#include <string.h>

#include "launcher/commands/ctl/ctl.h"
#include "launcher/commands/ctl/report.h"

enum {
    WIDTH = 760,
    HEIGHT = 260,
    LEFT = 64,
    MARGIN = 24,
    TICKS = 4,
    RANKS_SHOWN = 256,
    EVENTS_SHOWN = 200
};

/* These stay apart for the colour-blind too. */
static const char *const colours[PARTS] = {"#e69f00", "#0072b2", "#999999", "#009e73",
                                           "#56b4e9", "#cc79a7", "#d55e00"};

static const char head[] =
    "<!doctype html>\n<html lang=\"en\"><meta charset=\"utf-8\">"
    "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src "
    "'unsafe-inline'\">"
    "<meta name=\"viewport\" content=\"width=device-width\"><title>accel report</title>\n<style>"
    ":root{color-scheme:light dark}body{font:15px/1.5 "
    "system-ui,sans-serif;max-width:780px;margin:2em auto;padding:0 1em}"
    "h1{font-size:1.4em;overflow-wrap:anywhere}h2{font-size:1.1em;margin-top:1.8em}svg{width:100%}"
    "svg "
    "text{font-size:12px;fill:currentColor}pre{white-space:pre-wrap;font-size:13px;background:#"
    "8882;padding:.6em}"
    "table{width:100%;border-collapse:collapse}td,th{padding:2px "
    "8px;text-align:right;white-space:nowrap}"
    ".bar{display:flex;height:16px}.wide{width:65%;text-align:left}.key{margin-right:1em;white-"
    "space:nowrap}"
    "i{display:inline-block;width:.8em;height:.8em;margin-right:.3em}</style>\n";

static void put_text(struct buffer *out, const char *text) {
    struct buffer valid = {0};
    utf8_append_repaired(&valid, text, strlen(text));
    for (const char *next = buffer_text(&valid); *next; next++) {
        if (strchr("<>&\"'", *next))
            buffer_printf(out, "&#%d;", *next);
        else
            buffer_append(out, next, (unsigned char)*next >= ' ' || *next == '\n');
    }
    buffer_free(&valid);
}

static void put_sentences(struct buffer *out,
                          void (*write)(const struct history *, struct buffer *),
                          const struct history *run) {
    struct buffer text = {0};
    write(run, &text);
    buffer_puts(out, "<p>");
    put_text(out, buffer_text(&text));
    buffer_puts(out, "</p>\n");
    buffer_free(&text);
}

static void put_key(struct buffer *out, const char *colour, const char *name) {
    buffer_printf(out, "<span class=key><i style=\"background:%s\"></i>", colour);
    put_text(out, name);
    buffer_puts(out, "</span> ");
}

static void put_curves(struct buffer *out, const struct history *runs, int count) {
    struct range_of_loss range = report_loss_range(runs, count);
    double steps = (double)max_u64(max_u64(runs[0].steps, runs[count - 1].steps), 1);
    double wide = WIDTH - LEFT - MARGIN, high = HEIGHT - 2 * MARGIN;
    buffer_printf(
        out,
        "<h2>Loss by step</h2><svg viewBox=\"0 0 %d %d\" role=img aria-label=\"Loss by step\">",
        WIDTH, HEIGHT);
    for (int tick = 0; tick <= TICKS; tick++) {
        double part = (double)tick / TICKS, y = MARGIN + high * part;
        buffer_printf(
            out,
            "<path d=\"M%d %.1fh%.0f\" stroke=\"#8884\"/><text x=%d y=%.1f "
            "text-anchor=end>%.3g</text><text x=%.1f y=%d text-anchor=middle>%.0f</text>\n",
            LEFT, y, wide, LEFT - 8, y + 4, range.high - (range.high - range.low) * part,
            LEFT + wide * part, HEIGHT - 4, steps * part);
    }
    for (int i = 0; i < count; i++) {
        buffer_printf(out, "<polyline fill=none stroke-width=1.5 stroke=\"%s\" points=\"",
                      colours[!i]);
        for (const struct point *point = runs[i].curve; point < runs[i].curve + runs[i].points;
             point++)
            buffer_printf(out, "%.1f,%.1f ", LEFT + wide * point->step / steps,
                          MARGIN + high * (range.high - point->loss) / (range.high - range.low));
        buffer_puts(out, "\"/>\n");
    }
    buffer_puts(out, "</svg>\n");
    for (int i = 0; count == 2 && i < count; i++)
        put_key(out, colours[!i], runs[i].folder);
}

static double total_of(const struct rank_time *time) {
    double total = 0;
    for (int part = 0; part < PARTS; part++)
        total += time->seconds[part];
    return total;
}

static void put_split(struct buffer *out, const struct history *run) {
    double longest = 0;
    for (size_t rank = 0; rank < run->rank_count; rank++)
        longest = fmax(longest, total_of(&run->ranks[rank]));
    if (longest <= 0)
        return;
    buffer_puts(out, "<h2>Where the time went</h2><p>");
    for (int part = 0; part < PARTS; part++) {
        char *name = format_text("%s %.0f%%", part_name(part),
                                 100 * run->mean.seconds[part] / total_of(&run->mean));
        put_key(out, colours[part], name);
        free(name);
    }
    buffer_puts(out, "</p><table><tr><th>Rank<th class=wide>Time<th>Waiting that it caused\n");
    for (size_t rank = 0; rank < run->rank_count && rank < RANKS_SHOWN; rank++) {
        const struct rank_time *time = &run->ranks[rank];
        buffer_printf(out, "<tr><td>%zu<td class=wide><div class=bar>", rank);
        for (int part = 0; part < PARTS; part++)
            buffer_printf(out,
                          "<div title=\"%s: %.3g s\" style=\"width:%.2f%%;background:%s\"></div>",
                          part_name(part), time->seconds[part], 100 * time->seconds[part] / longest,
                          colours[part]);
        buffer_printf(out, "</div><td>%.2f s\n", time->caused);
    }
    buffer_puts(out, run->rank_count > RANKS_SHOWN ? "</table><p>--json has the other ranks.</p>"
                                                   : "</table>");
    put_sentences(out, report_waiting, run);
}

static void put_events(struct buffer *out, const char *heading, const json_t *events) {
    size_t count = json_array_size(events), first = count - min_u64(count, EVENTS_SHOWN);
    if (count > 0)
        buffer_printf(out, "<h2>%s%s</h2>\n", heading, first > 0 ? ", the latest" : "");
    for (size_t i = first; i < count; i++) {
        buffer_puts(out, "<pre>");
        put_text(out, text_at(json_array_get(events, i), "time"));
        buffer_puts(out, "\n");
        put_text(out, text_at(json_array_get(events, i), "text"));
        buffer_puts(out, "</pre>\n");
    }
}

void report_page(const struct history *runs, int count, struct buffer *out) {
    buffer_puts(out, head);
    if (count == 2) {
        buffer_puts(out, "<h1>Two runs</h1>");
        put_sentences(out, report_difference, runs);
    }
    if (count == 2 && runs[0].points + runs[1].points > 0)
        put_curves(out, runs, count);
    for (const struct history *run = runs; run < runs + count; run++) {
        buffer_puts(out, "<h1>");
        put_text(out, run->folder);
        buffer_puts(out, "</h1>");
        put_sentences(out, report_overview, run);
        if (count == 1 && run->points > 0)
            put_curves(out, run, 1);
        put_split(out, run);
        put_events(out, "Failures", run->failures);
        put_events(out, "Warnings", run->warnings);
    }
    buffer_puts(out, "</html>\n");
}
