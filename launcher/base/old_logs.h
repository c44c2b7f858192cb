/* The log files of one rank that are no longer written, oldest first: finding them, and removing
 * them to make room. This is for logs.c, and waits for the disk. The functions return 0 or an
 * errno, and tell `sink` of their progress. */
#pragma once

#include <limits.h>

#include "launcher/base/sink.h"

/* The part that has no number in its name, and is the newest of its attempt. */
enum { LAST_PART = INT_MAX };

struct log_file {
    int attempt, part, which;
    uint64_t bytes;
};

struct log_name {
    char text[80];
};
/* "attempt-2" */
struct log_name log_folder_name(int attempt);
/* "attempt-2/rank-0.out" or "attempt-2/rank-0.000001.out" */
struct log_name log_file_name(int rank, const struct log_file *file);

struct old_logs {
    int root_fd, rank;
    struct buffer files; /* of struct log_file */
    uint64_t bytes;
    int parts; /* the highest number in the present attempt */
};

/* Lists all but the two files that the present attempt writes. */
int old_logs_find(struct old_logs *old, int present_attempt, struct sink *sink);
/* Renames one of those two to the next part, which becomes the newest in the list. */
int old_logs_take(struct old_logs *old, struct log_file file);
/* Removes the oldest until the rest fit in `room_bytes`. A file of more than `largest_bytes` is
 * from a job with another limit or none; it is first cut down to its last lines. */
int old_logs_trim(struct old_logs *old, uint64_t room_bytes, uint64_t largest_bytes,
                  struct sink *sink);
void old_logs_free(struct old_logs *old);
