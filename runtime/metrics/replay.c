#include "runtime/metrics/replay.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/number.h"
#include "runtime/store/metrics_lines.h"

/* A pass that does not repeat shows long before. */
enum { MOST_STEPS_COMPARED = 100000 };

void replay_remember(struct replay *replay, const struct link *link,
                     const struct manifest *resumed) {
    int fd = openat(link->folder.fd, METRICS_FILE, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    FILE *file = fd >= 0 && (!resumed || metrics_reach(fd, resumed)) ? fdopen(fd, "r") : NULL;
    if (!file) {
        close_fd(&fd);
        return;
    }
    char *text = NULL;
    size_t room = 0, most = MOST_STEPS_COMPARED * sizeof(struct metrics_line);
    bool is_there = fseeko(file, resumed ? (off_t)resumed->metrics_length : 0, SEEK_SET) == 0;
    while (is_there && replay->lines.size < most && getline(&text, &room, file) > 0) {
        struct metrics_line line;
        if (strchr(text, '\n') && metrics_read_line(text, &line))
            buffer_append(&replay->lines, &line, sizeof line);
    }
    free(text);
    fclose(file);
}

static void report(const struct link *link, uint64_t step, const char *what, double then,
                   double now) {
    link_warn(link, WARNING_OF_REPLAY,
              "step %" PRIu64 " differs from the first time that it was made: its %s was %s, and "
              "is now %s. Unless a worker computed wrongly or the program has been changed, it "
              "is not deterministic, and the result will depend on the restarts; "
              "accel-launch --verify looks for the cause",
              step, what, number_format(then).text, number_format(now).text);
}

void replay_compare(struct replay *replay, const struct link *link, const accel_step *step) {
    const struct metrics_line *lines = (const struct metrics_line *)replay->lines.data;
    size_t count = replay->lines.size / sizeof *lines;
    while (replay->next < count && lines[replay->next].step < step->number)
        replay->next++;
    const struct metrics_line *first = replay->next < count ? &lines[replay->next] : NULL;
    if (first && first->step > step->number)
        return;
    if (first && metrics_figures_differ(first->loss, step->loss))
        report(link, step->number, "loss", first->loss, step->loss);
    else if (first && metrics_figures_differ(first->gradient_norm, step->gradient_norm))
        report(link, step->number, "gradient's norm", first->gradient_norm, step->gradient_norm);
    else if (first)
        return;
    replay_free(replay);
}

void replay_free(struct replay *replay) {
    buffer_free(&replay->lines);
    *replay = (struct replay){0};
}
