/* A report as one page that needs no other file and runs no script. */
#include "launcher/commands/ctl/page.h"

#include <math.h>

#include "launcher/commands/ctl/ctl.h"
#include "launcher/commands/ctl/html.h"
#include "launcher/commands/ctl/plot.h"
#include "launcher/commands/ctl/report.h"

enum { RANKS_SHOWN = 256, EVENTS_SHOWN = 200 };

/* These stay apart for the colour-blind too. */
static const char *const colours[PARTS] = {"#e69f00", "#0072b2", "#999999", "#009e73",
                                           "#56b4e9", "#cc79a7", "#d55e00"};

/* All text is escaped. The policy is a second guard, which forbids scripts and any other file. */
static const char head[] = "<!doctype html>\n<html lang=\"en\"><meta charset=\"utf-8\">"
                           "<meta http-equiv=\"Content-Security-Policy\" "
                           "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
                           "<meta name=\"viewport\" content=\"width=device-width\">\n";

/* The second run is dashed and the marks have shapes, so that nothing depends on colour alone. */
static const char style_sheet[] =
    "<style>\n"
    ":root{color-scheme:light dark;--one:#0072b2;--other:#d97700;--bad:#d1242f;--dim:#666}\n"
    "@media(prefers-color-scheme:dark){\n"
    ":root{--one:#56b4e9;--other:#e69f00;--bad:#ff6b6b;--dim:#aaa}}\n"
    "body{font:15px/1.5 system-ui,sans-serif;max-width:860px;margin:2em auto;padding:0 1em;"
    "overflow-wrap:anywhere}\n"
    "h1{font-size:1.5em}h3{font-size:1em;margin:0}\n"
    "h2{font-size:1.2em;margin-top:1.8em;border-bottom:1px solid #8885}\n"
    "figure{margin:1.2em 0;break-inside:avoid}\n"
    "pre{white-space:pre-wrap;font-size:13px;background:#8882;padding:.6em}\n"
    ".remark{color:var(--dim);font-size:13px}\n"
    ".suspect{border-left:4px solid var(--bad);background:#d1242f22;padding:.6em}\n"
    ".key{margin-right:1em;white-space:nowrap;font-size:13px}\n"
    "i{display:inline-block;width:.8em;height:.8em;margin-right:.3em}\n"
    "table{width:100%;border-collapse:collapse}td,th{padding:2px 8px}\n"
    ".times{text-align:right;white-space:nowrap}\n"
    ".bar{display:flex;height:16px}.wide{width:65%;text-align:left}\n"
    ".settings{table-layout:fixed;text-align:left;font-size:14px}\n"
    ".settings tr{border-bottom:1px solid #8882;vertical-align:top}\n"
    ".settings tr>:first-child{width:17em;font-weight:inherit}\n"
    ".differs{background:#e69f0030;font-weight:bold}.differs th:after{content:' \\2260'}\n"
    ".plot{display:block;width:100%;margin-top:6px}.sample{width:24px;height:12px;margin-right:."
    "4em}\n"
    "text{font-size:12px;fill:currentColor}text.remark{text-anchor:end;font-size:12px}\n"
    ".x{text-anchor:middle}.y{text-anchor:end;dominant-baseline:central}\n"
    ".grid{stroke:#8883}.axis{stroke:#888}\n"
    ".run0{color:var(--one)}.run1{color:var(--other)}\n"
    ".curve,.band{stroke:currentColor;stroke-linejoin:round;stroke-linecap:round}\n"
    ".curve{fill:none;stroke-width:1.5}.run1 .curve,.run1.sample .curve{stroke-dasharray:5 4}\n"
    ".band{fill:currentColor;fill-opacity:.18;stroke-opacity:.55;stroke-width:.8}\n"
    ".point,.checkpoint{fill:currentColor}.run1 .point{fill:transparent;stroke:currentColor}\n"
    ".gone{fill:none;stroke:currentColor;opacity:.55}.mark{pointer-events:all}\n"
    ".doubtful{fill:currentColor}.unusable{fill:Canvas;stroke:currentColor;stroke-width:2}\n"
    ".single .doubtful,.single .unusable{color:var(--bad)}\n"
    ".failure,.not-finite{fill:none;stroke:currentColor;stroke-width:2}\n"
    ".single .failure,.single .not-finite{color:var(--bad)}.pair .legend svg{color:inherit}\n"
    ".rule{stroke:currentColor;stroke-width:1;opacity:.3}\n"
    ".failure .rule{stroke-dasharray:2 3;opacity:.8}\n"
    "</style>\n";

static void put_sentences(struct buffer *out, const char *class,
                          void (*write)(const struct history *, struct buffer *),
                          const struct history *run) {
    struct buffer text = {0};
    write(run, &text);
    if (text.size > 0) {
        buffer_printf(out, "<p class=%s>", class);
        html_text(out, buffer_text(&text));
        buffer_puts(out, "</p>\n");
    }
    buffer_free(&text);
}

/* On a page of two runs, `owner` is the folder of the one that the section is about. */
static void put_heading(struct buffer *out, const char *heading, const char *owner) {
    buffer_printf(out, "<h2>%s%s", heading, owner ? " in " : "");
    html_text(out, owner ? owner : "");
    buffer_puts(out, "</h2>\n");
}

static void put_key(struct buffer *out, const char *colour, const char *name) {
    buffer_printf(out, "<span class=key><i style=\"background:%s\"></i>", colour);
    html_text(out, name);
    buffer_puts(out, "</span> ");
}

static double total_of(const struct rank_time *time) {
    double total = 0;
    for (int part = 0; part < PARTS; part++)
        total += time->seconds[part];
    return total;
}

static void put_split(struct buffer *out, const struct history *run, const char *owner) {
    double longest = 0;
    for (size_t rank = 0; rank < run->rank_count; rank++)
        longest = fmax(longest, total_of(&run->ranks[rank]));
    if (longest <= 0)
        return;
    put_heading(out, "Where the time went", owner);
    buffer_puts(out, "<p>");
    for (int part = 0; part < PARTS; part++) {
        char *name = format_text("%s %.0f%%", step_part_name(part),
                                 100 * run->mean.seconds[part] / total_of(&run->mean));
        put_key(out, colours[part], name);
        free(name);
    }
    buffer_puts(
        out, "</p><table class=times><tr><th>Rank<th class=wide>Time<th>Waiting that it caused\n");
    for (size_t rank = 0; rank < run->rank_count && rank < RANKS_SHOWN; rank++) {
        const struct rank_time *time = &run->ranks[rank];
        buffer_printf(out, "<tr><td>%zu<td class=wide><div class=bar>", rank);
        for (int part = 0; part < PARTS; part++)
            buffer_printf(out,
                          "<div title=\"%s: %.3g s\" style=\"width:%.2f%%;background:%s\"></div>",
                          step_part_name(part), time->seconds[part],
                          100 * time->seconds[part] / longest, colours[part]);
        buffer_printf(out, "</div><td>%.2f s\n", time->caused);
    }
    buffer_puts(out, run->rank_count > RANKS_SHOWN ? "</table><p>--json has the other ranks.</p>"
                                                   : "</table>");
    put_sentences(out, "waiting", report_waiting, run);
}

static void put_events(struct buffer *out, const char *heading, const json_t *events,
                       const char *owner) {
    size_t count = json_array_size(events), first = count - min_u64(count, EVENTS_SHOWN);
    if (count > 0)
        put_heading(out, heading, owner);
    if (first > 0)
        buffer_printf(out, "<p class=remark>%zu earlier ones are in events.jsonl.</p>\n", first);
    for (size_t i = first; i < count; i++) {
        buffer_puts(out, "<pre>");
        html_text(out, text_at(json_array_get(events, i), "time"));
        buffer_puts(out, "\n");
        html_text(out, text_at(json_array_get(events, i), "text"));
        buffer_puts(out, "</pre>\n");
    }
}

static void put_overviews(struct buffer *out, const struct history *runs, int count) {
    for (int run = 0; run < count; run++) {
        if (count > 1) {
            buffer_puts(out, "<h3>");
            plot_key_of_run(run, out);
            html_text(out, runs[run].folder);
            buffer_puts(out, "</h3>");
        }
        put_sentences(out, "overview", report_overview, &runs[run]);
        put_sentences(out, "suspect", report_suspicion, &runs[run]);
    }
    if (count > 1)
        put_sentences(out, "difference", report_difference, runs);
}

void page_write(const struct history *runs, int count, struct buffer *out) {
    char *title = count > 1 ? format_text("%s and %s", runs[0].folder, runs[1].folder)
                            : format_text("%s", runs[0].folder);
    buffer_puts(out, head);
    html_element(out, "title", title);
    buffer_printf(out, "%s<body class=%s>", style_sheet, count > 1 ? "pair" : "single");
    html_element(out, "h1", title);
    free(title);
    put_overviews(out, runs, count);
    page_plots(runs, count, out);
    page_settings(runs, count, out);
    for (const struct history *run = runs; run < runs + count; run++) {
        const char *owner = count > 1 ? run->folder : NULL;
        put_split(out, run, owner);
        put_events(out, "Failures", run->failures, owner);
        put_events(out, "Warnings", run->warnings, owner);
    }
    buffer_puts(out, "</body></html>\n");
}
