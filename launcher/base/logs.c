/* All but opening and discarding runs on the sink's thread. */
#include "launcher/base/logs.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "launcher/base/old_logs.h"
#include "launcher/base/support.h"

enum { PARTS_IN_LIMIT = 8, LARGEST_PART_BYTES = 1024 * 1024 * 1024 };
/* A part runs over by up to this much, so that it can end with a whole line. */
enum { OVERRUN_BYTES = 64 * 1024 };

struct log {
    struct sink_target target; /* first, so that it leads back to the log */
    struct logs *logs;
    struct log_file file; /* its size is kept only under a limit */
    int fd;               /* -1 while a new file cannot be made */
    bool ends_line;
};

struct logs {
    struct log of[STREAM_COUNT];
    int open_count;
    uint64_t limit_bytes, part_bytes;
    bool is_surveyed;
    struct old_logs old;
};

static int open_file(struct log *log) {
    const struct old_logs *old = &log->logs->old;
    log->fd = openat(old->root_fd, log_file_name(old->rank, &log->file).text,
                     O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    return log->fd < 0 ? errno : 0;
}

/* This is left to the sink's thread, where the attempt before has written all that it had. */
static int survey(struct logs *logs, struct sink *sink) {
    if (logs->is_surveyed)
        return 0;
    logs->is_surveyed = true;
    for (int which = 0; which < STREAM_COUNT; which++) {
        struct stat status;
        if (fstat(logs->of[which].fd, &status) == 0)
            logs->of[which].file.bytes = (uint64_t)status.st_size;
    }
    return old_logs_find(&logs->old, logs->of[STREAM_OUT].file.attempt, sink);
}

static int make_room(struct logs *logs, size_t size, struct sink *sink) {
    uint64_t taken = logs->of[STREAM_OUT].file.bytes + logs->of[STREAM_ERR].file.bytes + size;
    return old_logs_trim(&logs->old, logs->limit_bytes - min_u64(taken, logs->limit_bytes),
                         logs->part_bytes + OVERRUN_BYTES, sink);
}

static bool is_full(const struct log *log) {
    return log->file.bytes >= log->logs->part_bytes + (log->ends_line ? 0 : OVERRUN_BYTES);
}

static int rotate(struct log *log) {
    int error = old_logs_take(&log->logs->old, log->file);
    /* A log that somebody has removed needs no new name. */
    if (error && error != ENOENT)
        return error;
    close_fd(&log->fd);
    log->file.bytes = 0;
    return 0;
}

/* How much of `data` belongs in the present file, which is not full. */
static size_t share_of(const struct log *log, const char *data, size_t size) {
    uint64_t part = log->logs->part_bytes, bytes = log->file.bytes;
    size_t most = min_u64(size, part + OVERRUN_BYTES - bytes);
    size_t least = min_u64(most, bytes < part ? part - bytes - 1 : 0);
    const char *end = memchr(data + least, '\n', most - least);
    return end ? (size_t)(end - data) + 1 : most;
}

static int write_within_limit(struct log *log, const char *data, size_t size, struct sink *sink) {
    int old_error = survey(log->logs, sink);
    while (size > 0) {
        int error = is_full(log) ? rotate(log) : 0;
        if (error || (log->fd < 0 && (error = open_file(log))))
            return error;
        size_t share = share_of(log, data, size);
        /* An old file that cannot be removed is no reason to lose new output. */
        error = make_room(log->logs, share, sink);
        old_error = old_error ? old_error : error;
        if ((error = sink_put(sink, log->fd, data, share))) {
            /* Counting bytes that a full disk has refused would push out those that it took. */
            off_t end = lseek(log->fd, 0, SEEK_END);
            log->file.bytes = end < 0 ? log->file.bytes : (uint64_t)end;
            return error;
        }
        log->file.bytes += share;
        log->ends_line = data[share - 1] == '\n';
        data += share;
        size -= share;
    }
    return old_error;
}

static int write_log(struct sink_target *target, const char *data, size_t size, struct sink *sink) {
    struct log *log = (struct log *)target;
    return log->logs->limit_bytes > 0 ? write_within_limit(log, data, size, sink)
                                      : sink_put(sink, log->fd, data, size);
}

static int close_log(struct sink_target *target, struct sink *sink) {
    struct logs *logs = ((struct log *)target)->logs;
    if (--logs->open_count > 0)
        return 0;
    /* A limit that is new holds for a rank that has written nothing, too. */
    int error = logs->limit_bytes > 0 ? survey(logs, sink) : 0;
    if (logs->limit_bytes > 0 && !error)
        error = make_room(logs, 0, sink);
    logs_discard(logs);
    return error;
}

static int open_files(struct logs *logs, const char *root, int attempt) {
    int *root_fd = &logs->old.root_fd;
    if (access(root, F_OK) < 0 && folder_make(root) < 0)
        return -1;
    if ((*root_fd = open(root, O_PATH | O_DIRECTORY | O_CLOEXEC)) < 0 ||
        (mkdirat(*root_fd, log_folder_name(attempt).text, 0777) < 0 && errno != EEXIST) ||
        open_file(&logs->of[STREAM_OUT]) != 0 || open_file(&logs->of[STREAM_ERR]) != 0)
        return -1;
    if (logs->limit_bytes == 0)
        close_fd(root_fd);
    return 0;
}

struct logs *logs_open(const char *root, int attempt, int rank, uint64_t limit_bytes) {
    struct logs *logs = allocate(1, sizeof *logs);
    *logs = (struct logs){.open_count = STREAM_COUNT,
                          .limit_bytes = limit_bytes,
                          .part_bytes =
                              min_u64(divide_up(limit_bytes, PARTS_IN_LIMIT), LARGEST_PART_BYTES),
                          .old = {.root_fd = -1, .rank = rank}};
    for (int which = 0; which < STREAM_COUNT; which++)
        logs->of[which] = (struct log){.target = {write_log, close_log},
                                       .logs = logs,
                                       .file = {attempt, LAST_PART, which, 0},
                                       .fd = -1};
    if (open_files(logs, root, attempt) == 0)
        return logs;
    int error = errno;
    logs_discard(logs);
    errno = error;
    return NULL;
}

void logs_discard(struct logs *logs) {
    if (!logs)
        return;
    close_fd(&logs->of[STREAM_OUT].fd);
    close_fd(&logs->of[STREAM_ERR].fd);
    old_logs_free(&logs->old);
    free(logs);
}

struct sink_target *logs_target(struct logs *logs, int which) {
    return &logs->of[which].target;
}
