/* The report's tables of settings, with a column for each run. They come from each run's newest
 * usable checkpoint, and are read and compared as `accel-ctl diff` does it. */
#include <inttypes.h>

#include "launcher/commands/ctl/diff.h"
#include "launcher/commands/ctl/html.h"
#include "launcher/commands/ctl/page.h"

/* What is known of how a run was made. Each member is an object of texts, or NULL. */
struct description {
    json_t *settings, *environment;
    uint64_t step;
};

static struct description describe(struct comparison *comparison, int run, const json_t *start) {
    struct description description = {.settings = json_object()};
    const json_t *words = json_object_get(start, "command");
    struct buffer command = {0};
    for (size_t i = 0; i < json_array_size(words); i++) {
        const char *word = json_string_value(json_array_get(words, i));
        buffer_puts(&command, i > 0 ? " " : "");
        buffer_shell_word(&command, word ? word : "");
    }
    if (command.size > 0)
        json_object_set_new(description.settings, "command", json_text(command.data, command.size));
    buffer_free(&command);

    struct checkpoint newest;
    if (!diff_open_newest(comparison, run, &newest))
        return description;
    json_object_set_new(description.settings, "workers",
                        json_sprintf("%" PRIu64, newest.manifest.workers));
    json_t *settings = diff_settings(&newest.manifest);
    json_object_update(description.settings, settings);
    json_decref(settings);
    description.environment = json_incref(newest.manifest.environment);
    description.step = newest.manifest.cursor.step;
    checkpoint_close(&newest);
    return description;
}

static void put_row(const char *name, json_t *const entries[2], int count, bool differs,
                    struct buffer *out) {
    buffer_puts(out, differs ? "<tr class=differs>" : "<tr>");
    html_element(out, "th", name);
    for (int run = 0; run < count; run++) {
        const char *value = json_string_value(json_object_get(entries[run], name));
        if (value)
            html_element(out, "td", value);
        else
            buffer_puts(out, "<td class=remark>absent</td>");
    }
    buffer_puts(out, "</tr>\n");
}

static void put_table(const struct history *runs, json_t *const entries[2], int count,
                      bool marks_differences, struct buffer *out) {
    json_t *differing = marks_differences ? diff_entries(entries[0], entries[1]) : NULL;
    buffer_puts(out, "<table class=settings>");
    if (count > 1) {
        buffer_puts(out, "<thead><tr><td></td>");
        for (int run = 0; run < count; run++)
            html_element(out, "th", runs[run].folder);
        buffer_puts(out, "</tr></thead>\n");
    }
    const char *name = NULL;
    json_t *value = NULL;
    for (int run = 0; run < count; run++) {
        json_object_foreach (entries[run], name, value) {
            if (run == 0 || !json_object_get(entries[0], name))
                put_row(name, entries, count, json_object_get(differing, name) != NULL, out);
        }
    }
    buffer_puts(out, "</table>\n");
    json_decref(differing);
}

static void put_sources(const struct history *runs, const struct description *described, int count,
                        const json_t *problems, struct buffer *out) {
    buffer_puts(out, "<p class=remark>");
    for (int run = 0; run < count; run++) {
        buffer_puts(out, "The settings of ");
        html_text(out, runs[run].folder);
        if (described[run].environment)
            buffer_printf(out, " are those of its checkpoint of step %" PRIu64 ". ",
                          described[run].step);
        else
            buffer_puts(out, " are not known, since it has no usable checkpoint. ");
    }
    for (size_t i = 0; i < json_array_size(problems); i++) {
        buffer_puts(out, "Passed over: ");
        html_text(out, json_string_value(json_array_get(problems, i)));
        buffer_puts(out, ". ");
    }
    buffer_puts(out, "</p>\n");
}

void page_settings(const struct history *runs, int count, struct buffer *out) {
    const char *folders[2] = {runs[0].folder, runs[count - 1].folder};
    struct comparison comparison = {.folders = folders, .problems = json_array()};
    struct description described[2] = {0};
    for (int run = 0; run < count; run++)
        described[run] = describe(&comparison, run, runs[run].details->last_start);
    /* Against a run with no checkpoint, every setting would seem to differ. */
    bool are_both_known = described[0].environment && described[1].environment;

    buffer_puts(out, "<h2>Settings</h2>\n");
    put_sources(runs, described, count, comparison.problems, out);
    put_table(runs, (json_t *[]){described[0].settings, described[1].settings}, count,
              are_both_known, out);
    if (described[0].environment || described[1].environment) {
        buffer_puts(out, "<h2>Environment</h2>\n");
        put_table(runs, (json_t *[]){described[0].environment, described[1].environment}, count,
                  are_both_known, out);
    }
    for (int run = 0; run < count; run++) {
        json_decref(described[run].settings);
        json_decref(described[run].environment);
    }
    json_decref(comparison.problems);
}
