#include "launcher/commands/ctl/history.h"

#include <math.h>
#include <string.h>
#include <unistd.h>

#include "config/base/files.h"
#include "config/base/number.h"
#include "launcher/commands/ctl/ctl.h"
#include "launcher/commands/ctl/lines.h"
#include "launcher/commands/ctl/suspicion.h"
#include "runtime/protocol/run_folder.h"
#include "runtime/store/metrics_lines.h"

/* A step of training.skip_steps has computed nothing, so its null is no NaN and its 0 no norm. */
static bool was_passed_over(const struct metrics_line *line) {
    return line->skipped && isnan(line->loss) && line->gradient_norm == 0;
}

static void add_step(struct history *history, const struct metrics_line *line) {
    struct details *details = history->details;
    history->steps = line->step;
    history->skipped += line->skipped;
    if (details)
        series_add(&details->rate, line->step, line->learning_rate);
    if (was_passed_over(line))
        return;
    series_add(&history->loss, line->step, line->loss);
    if (details)
        series_add(&details->gradient_norm, line->step, line->gradient_norm);
    if (isnan(line->loss))
        return;
    history->first_loss = history->has_loss ? history->first_loss : line->loss;
    history->last_loss = line->loss;
    history->has_loss = true;
}

static void read_metrics(struct history *history) {
    for (struct lines lines = lines_of(history->folder, METRICS_FILE); lines_next(&lines);) {
        struct metrics_line line;
        if (metrics_read_line(lines.text, &line))
            add_step(history, &line);
        if (history->details)
            logged_add_line(&history->details->logged, lines.text);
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
            double seconds = json_number_value(
                json_array_get(json_object_get(line, step_part_name(part)), rank));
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
    for (struct lines lines = lines_of(history->folder, TIMINGS_FILE);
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

static void add_event_details(struct details *details, json_t *line) {
    marks_add_event(&details->marks, line);
    if (is_event(line, "start")) {
        json_decref(details->last_start);
        details->last_start = json_incref(line);
    }
}

void history_read(struct history *history, const char *folder, bool with_details) {
    struct details *details = with_details ? allocate(1, sizeof *details) : NULL;
    *history = (struct history){.folder = folder,
                                .failures = json_array(),
                                .warnings = json_array(),
                                .suspicion = suspicion_of_run(folder),
                                .details = details};
    read_metrics(history);
    read_timings(history);
    json_t *line;
    for (struct lines lines = lines_of(folder, EVENTS_FILE); (line = lines_next_object(&lines));) {
        add_event(history, line);
        if (details)
            add_event_details(details, line);
    }
    history->absent_seconds = fmin(fmax(history->absent_seconds, 0), 1e9);
    if (details)
        marks_finish(&details->marks, folder, history->steps);
}

static void details_free(struct details *details) {
    if (!details)
        return;
    series_free(&details->rate);
    series_free(&details->gradient_norm);
    logged_free(&details->logged);
    marks_free(&details->marks);
    json_decref(details->last_start);
    free(details);
}

void history_free(struct history *history) {
    series_free(&history->loss);
    free(history->ranks);
    json_decref(history->failures);
    json_decref(history->warnings);
    json_decref(history->suspicion);
    details_free(history->details);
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
