#include "launcher/commands/ctl/history.h"

#include <math.h>
#include <string.h>
#include <unistd.h>

#include "config/base/files.h"
#include "config/base/number.h"
#include "launcher/commands/ctl/ctl.h"
#include "launcher/commands/ctl/lines.h"
#include "runtime/protocol/run_folder.h"
#include "runtime/store/metrics_lines.h"

static struct point joined(struct point a, struct point b) {
    double count = a.count + b.count;
    return (struct point){a.step + (b.step - a.step) * b.count / count,
                          a.loss * (a.count / count) + b.loss * (b.count / count), count};
}

/* When the curve is full, its points are merged in pairs. */
static void add_to_curve(struct history *history, struct point point, double *each) {
    struct point *curve = history->curve;
    if (history->points > 0 && curve[history->points - 1].count < *each) {
        curve[history->points - 1] = joined(curve[history->points - 1], point);
        return;
    }
    if (history->points == CURVE_POINTS) {
        history->points /= 2;
        *each *= 2;
        for (size_t i = 0; i < history->points; i++)
            curve[i] = joined(curve[2 * i], curve[2 * i + 1]);
    }
    curve[history->points++] = point;
}

static void read_metrics(struct history *history) {
    double each = 1;
    for (struct lines lines = lines_of(history->folder, METRICS_FILE); lines_next(&lines);) {
        struct metrics_line line;
        if (!metrics_read_line(lines.text, &line))
            continue;
        history->steps = line.step;
        history->skipped += line.skipped;
        if (isnan(line.loss))
            continue;
        struct point point = {(double)line.step, line.loss, .count = 1};
        history->first_loss = history->points == 0 ? point.loss : history->first_loss;
        history->last_loss = point.loss;
        add_to_curve(history, point, &each);
    }
}

static void make_room(struct history *history, size_t ranks) {
    if (ranks <= history->rank_count)
        return;
    history->ranks = must_have(reallocarray(history->ranks, ranks, sizeof *history->ranks));
    memset(history->ranks + history->rank_count, 0,
           (ranks - history->rank_count) * sizeof *history->ranks);
    history->rank_count = ranks;
}

/* Returns the mean worker's time in training, waits included. */
static double add_times(struct history *history, const json_t *line) {
    const json_t *caused = json_object_get(line, "caused");
    size_t ranks = json_array_size(caused);
    double training = 0;
    make_room(history, ranks);
    for (size_t rank = 0; rank < ranks; rank++) {
        history->ranks[rank].caused += json_number_value(json_array_get(caused, rank));
        for (int part = 0; part < PARTS; part++) {
            double seconds =
                json_number_value(json_array_get(json_object_get(line, part_name(part)), rank));
            history->ranks[rank].seconds[part] += seconds;
            history->mean.seconds[part] += seconds / (double)ranks;
            training += PHASE_DATA + part == PHASE_CHECKPOINT ? 0 : seconds / (double)ranks;
        }
    }
    return training;
}

static void read_timings(struct history *history) {
    double furthest = 0, pending = 0;
    const json_t *line;
    for (struct lines lines = lines_of(history->folder, "timings.jsonl");
         (line = lines_next_object(&lines));) {
        double step = number_at(line, "step"),
               steps = fmin(fmax(number_at(line, "steps"), 0), 1e18);
        double repeated = fmax(0, fmin(steps, furthest - (step - steps)));
        /* A stretch with no step may be part of a long one, or of a hang. */
        pending += add_times(history, line);
        if (steps > 0)
            history->useful_seconds += pending * (1 - repeated / steps);
        if (steps > 0 || json_is_true(json_object_get(line, "last")))
            pending = 0;
        furthest = fmax(furthest, step);
        history->steps_run += (uint64_t)steps;
        history->steps_repeated += (uint64_t)repeated;
        history->seconds += number_at(line, "seconds");
    }
}

static bool is_event(const json_t *line, const char *kind) {
    return strcmp(text_at(line, "event"), kind) == 0;
}

static void add_event(struct history *history, json_t *line) {
    if (is_event(line, "failure"))
        json_array_append(history->failures, line);
    if (is_event(line, "warning") || is_event(line, "fallback"))
        json_array_append(history->warnings, line);
    if (is_event(line, "rejoin")) {
        history->replacements++;
        history->absent_seconds += number_at(line, "seconds");
    }
    const json_t *absent = json_object_get(line, "absent");
    for (size_t i = 0; i < json_array_size(absent); i++)
        history->absent_seconds += number_at(json_array_get(absent, i), "seconds");
}

void history_read(struct history *history, const char *folder) {
    *history =
        (struct history){.folder = folder, .failures = json_array(), .warnings = json_array()};
    read_metrics(history);
    read_timings(history);
    json_t *line;
    for (struct lines lines = lines_of(folder, EVENTS_FILE); (line = lines_next_object(&lines));)
        add_event(history, line);
    history->absent_seconds = fmin(fmax(history->absent_seconds, 0), 1e9);
}

void history_free(struct history *history) {
    free(history->ranks);
    json_decref(history->failures);
    json_decref(history->warnings);
}

json_t *history_last_words(const char *folder) {
    json_t *status =
               json_pack("{ss sn sn s[]}", "state", "not running", "status", "saved_step", "ranks"),
           *line;
    for (struct lines lines = lines_of(folder, EVENTS_FILE); (line = lines_next_object(&lines));) {
        if (is_event(line, "start"))
            json_object_set_new(status, "status", json_null());
        if (is_event(line, "verdict")) {
            json_object_set(status, "status", json_object_get(line, "status"));
            json_object_set(status, "restarts", json_object_get(line, "restarts"));
        }
    }
    char name[64] = "";
    int64_t step = 0;
    if (readlink(path_join(folder, LATEST_LINK).text, name, sizeof name - 1) > 0 &&
        number_parse_count(name + strlen("step-"), &step))
        json_object_set_new(status, "saved_step", json_integer(step));
    return status;
}

size_t history_failed_saves(const char *folder) {
    size_t count = 0;
    for (struct lines lines = lines_of(folder, EVENTS_FILE); lines_next(&lines);)
        count += strstr(lines.text, " was not saved: ") != NULL;
    return count;
}
