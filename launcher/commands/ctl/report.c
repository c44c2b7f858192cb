/* `accel-ctl report`, and its forms for the terminal and for scripts. */
#include "launcher/commands/ctl/report.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "launcher/commands/ctl/ctl.h"
#include "launcher/commands/ctl/page.h"

enum { PLOT_COLUMNS = 64, PLOT_ROWS = 10, BAR_COLUMNS = 40, EVENTS_SHOWN = 10 };

static void print_sentences(void (*write)(const struct history *, struct buffer *),
                            const struct history *run) {
    struct buffer text = {0};
    write(run, &text);
    print_text(buffer_text(&text));
    fputs(text.size > 0 ? "\n" : "", stdout);
    buffer_free(&text);
}

static void print_heading(const char *text) {
    printf("\n%s%s%s\n", style(STDOUT_FILENO, BOLD), text, style(STDOUT_FILENO, PLAIN));
}

/* Fills in the mean loss for each column of the terminal's plot, and returns their number. */
static size_t fill_columns(const struct series *loss, double *columns, uint64_t *first_step) {
    const struct bin *finite[MOST_BINS];
    size_t bins = 0;
    for (size_t i = 0; i < loss->count; i++)
        if (loss->bins[i].finite > 0)
            finite[bins++] = &loss->bins[i];
    size_t count = min_u64(bins, PLOT_COLUMNS);
    for (size_t column = 0; column < count; column++) {
        size_t first = column * bins / count, end = (column + 1) * bins / count;
        for (size_t i = first; i < end; i++)
            columns[column] += finite[i]->mean / (double)(end - first);
    }
    *first_step = bins > 0 ? finite[0]->first_step : 0;
    return count;
}

static void print_curve(const struct history *run) {
    double columns[PLOT_COLUMNS] = {0}, low = INFINITY, high = -INFINITY;
    uint64_t first_step = 0;
    size_t count = fill_columns(&run->loss, columns, &first_step);
    if (count == 0)
        return;
    for (size_t column = 0; column < count; column++) {
        low = fmin(low, columns[column]);
        high = fmax(high, columns[column]);
    }
    high = high > low ? high : low + fmax(1, fabs(low));
    double each = (high - low) / (PLOT_ROWS - 1);
    print_heading("Loss");
    for (int row = 0; row < PLOT_ROWS; row++) {
        printf("%10.4g |", high - each * row);
        for (size_t column = 0; column < count; column++)
            putchar(lround((high - columns[column]) / each) == row ? '*' : ' ');
        putchar('\n');
    }
    printf("%10s  %-*" PRIu64 "%6" PRIu64 "\n", "step", count > 12 ? (int)count - 6 : 6, first_step,
           run->steps);
}

static void print_split(const struct history *run) {
    double step = 0;
    for (int part = 0; part < PARTS; part++)
        step += report_per_step(run, part);
    if (step <= 0)
        return;
    print_heading("A step, for the mean worker");
    for (int part = 0; part < PARTS; part++) {
        double share = report_per_step(run, part) / step;
        printf("%10s %10.3f ms %4.0f%%  ", step_part_name(part), 1e3 * report_per_step(run, part),
               100 * share);
        for (int column = 0; column < BAR_COLUMNS && column + 0.5 < share * BAR_COLUMNS; column++)
            putchar('#');
        putchar('\n');
    }
    print_sentences(report_waiting, run);
}

static void print_events(const char *heading, const json_t *events) {
    size_t count = json_array_size(events), first = count - min_u64(count, EVENTS_SHOWN);
    if (count > 0)
        print_heading(heading);
    if (first > 0)
        printf("(%zu earlier ones are in events.jsonl)\n", first);
    for (size_t i = first; i < count; i++) {
        const json_t *event = json_array_get(events, i);
        const char *text = text_at(event, "text");
        char *line =
            format_text("%.19s  %.*s\n", text_at(event, "time"), (int)strcspn(text, "\n"), text);
        print_text(line);
        free(line);
    }
}

static void print_run(const struct history *run, bool in_full) {
    printf("%s%s%s: ", style(STDOUT_FILENO, BOLD), run->folder, style(STDOUT_FILENO, PLAIN));
    print_sentences(report_overview, run);
    print_sentences(report_suspicion, run);
    if (in_full)
        print_curve(run);
    print_split(run);
    if (in_full) {
        print_events("Failures", run->failures);
        print_events("Warnings", run->warnings);
    } else {
        putchar('\n');
    }
}

static json_t *times_as_json(const struct rank_time *time) {
    json_t *object = json_object();
    for (int part = 0; part < PARTS; part++)
        json_object_set_new(object, step_part_name(part), json_real(time->seconds[part]));
    return object;
}

static json_t *as_json(const struct history *run) {
    json_t *ranks = json_array();
    for (size_t rank = 0; rank < run->rank_count; rank++) {
        json_array_append_new(ranks, times_as_json(&run->ranks[rank]));
        json_object_set_new(json_array_get(ranks, rank), "caused",
                            json_real(run->ranks[rank].caused));
    }
    return json_pack("{so sI sI sI sf sf so so sO sO sI sf sO*}", "folder",
                     json_text(run->folder, strlen(run->folder)), "steps", (json_int_t)run->steps,
                     "steps_run", (json_int_t)run->steps_run, "steps_repeated",
                     (json_int_t)run->steps_repeated, "seconds", run->seconds, "useful_seconds",
                     run->useful_seconds, "mean", times_as_json(&run->mean), "ranks", ranks,
                     "failures", run->failures, "warnings", run->warnings, "replacements",
                     (json_int_t)run->replacements, "absent_seconds", run->absent_seconds,
                     "suspect", run->suspicion);
}

static int write_page(const char *path, const struct history *runs, int count) {
    struct buffer page = {0};
    page_write(runs, count, &page);
    FILE *file = fopen(path, "we");
    bool written = file && fputs(buffer_text(&page), file) >= 0;
    written = file && fclose(file) == 0 && written;
    if (!written)
        complain("cannot write %s: %s", path, strerror(errno));
    buffer_free(&page);
    return written ? 0 : EXIT_FAILURE;
}

int ctl_report(const struct wish *wish) {
    /* A page that came out short for want of memory would pass for a whole one. */
    end_when_memory_runs_out();
    struct history runs[2];
    int count = wish->folders[1] ? 2 : 1;
    for (int i = 0; i < count; i++)
        history_read(&runs[i], wish->folders[i], wish->html != NULL);
    int status = wish->html ? write_page(wish->html, runs, count) : 0;
    for (int i = 0; i < count; i++) {
        if (wish->json)
            print_json(as_json(&runs[i]));
        else if (!wish->html)
            print_run(&runs[i], count == 1);
    }
    if (count == 2 && !wish->json && !wish->html)
        print_sentences(report_difference, runs);
    for (int i = 0; i < count; i++)
        history_free(&runs[i]);
    return status;
}
