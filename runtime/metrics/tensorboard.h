/* The metrics once more, as TensorBoard's event files. A torn record hides the rest of its file, so
 * each start has a new one, which opens by withdrawing the steps that are about to be replayed.
 * metrics.jsonl is the record: these files are not synced, and an error just ends them. */
#pragma once

#include "config/base/buffer.h"

struct tensorboard {
    int fd; /* -1 if there is no file */
    uint64_t last_step, length;
    struct buffer unwritten, event, summary;
};

/* Begins a new file, in place of any that is open. What follows is to begin with the step after
 * `last_step`. `way` is a path from the run folder to itself. Returns -1 with errno set on failure.
 */
int tensorboard_open(struct tensorboard *board, int run_folder_fd, const char *way,
                     uint64_t last_step);
/* Whether somebody has removed the file or changed its length, so that nobody would see more. */
bool tensorboard_is_spoilt(const struct tensorboard *board);
/* `user` is the program's values, as JSON members. A step that is not new is ignored. */
void tensorboard_add(struct tensorboard *board, uint64_t step, const double loss_rate_norm[3],
                     const char *user, size_t user_size);
/* Writes one more of the program's values, for a step that has been added already. */
void tensorboard_add_late(struct tensorboard *board, uint64_t step, const char *name, double value);
/* Whole lines of metrics.jsonl. */
void tensorboard_add_lines(struct tensorboard *board, const char *lines);
void tensorboard_flush(struct tensorboard *board);
void tensorboard_close(struct tensorboard *board);
