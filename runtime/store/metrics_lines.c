#include "runtime/store/metrics_lines.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "config/base/files.h"
#include "config/base/number.h"
#include "config/base/words.h"

static double figure_after(const char *text, const char *key) {
    const char *found = strstr(text, key);
    double figure = NAN;
    return found && number_scan(found + strlen(key), &figure) ? figure : NAN;
}

/* Not through jansson, which would take ten times as long. These keys come before the user's. */
bool metrics_read_line(const char *text, struct metrics_line *line) {
    const char *skipped = strstr(text, "\"skipped\":");
    double step = starts_with(text, METRICS_STEP_KEY) ? figure_after(text, METRICS_STEP_KEY) : NAN;
    if (!skipped || strstr(text, ",\"after_loop\":true,\"user\"") || !(step >= 0 && step < 1e18))
        return false;
    *line = (struct metrics_line){.step = (uint64_t)step,
                                  .samples = figure_after(text, "\"samples\":"),
                                  .loss = figure_after(text, "\"loss\":"),
                                  .learning_rate = figure_after(text, "\"lr\":"),
                                  .gradient_norm = figure_after(text, "\"grad_norm\":"),
                                  .skipped = starts_with(skipped, "\"skipped\":true")};
    return true;
}

/* Where the line that holds the byte at `offset` begins. */
static uint64_t start_of_line(int fd, uint64_t offset) {
    char chunk[4096];
    while (offset > 0) {
        size_t size = min_u64(offset, sizeof chunk);
        offset -= size;
        const char *end =
            file_read_at(fd, chunk, size, offset) == 0 ? memrchr(chunk, '\n', size) : NULL;
        if (end)
            return offset + (uint64_t)(end - chunk) + 1;
    }
    return 0;
}

uint64_t metrics_last_step(int fd, uint64_t length) {
    while (length > 0) {
        char text[32] = "";
        length = start_of_line(fd, length - 1);
        if (pread(fd, text, sizeof text - 1, (off_t)length) > 0 &&
            starts_with(text, METRICS_STEP_KEY))
            return strtoull(text + strlen(METRICS_STEP_KEY), NULL, 10);
    }
    return 0;
}

uint64_t metrics_expected_step(const struct manifest *manifest) {
    uint64_t step = manifest_last_line(manifest);
    for (size_t i = 0; i < manifest->metrics_lines.size; i++)
        step -= manifest->metrics_lines.data[i] == '\n';
    return step;
}

/* The step is checked too: in a file that was edited, a line may end there by chance. */
bool metrics_reach(int fd, const struct manifest *manifest) {
    uint64_t length = manifest->metrics_length;
    char last = 0;
    return length == 0 || (file_read_at(fd, &last, 1, length - 1) == 0 && last == '\n' &&
                           metrics_last_step(fd, length) == metrics_expected_step(manifest));
}
