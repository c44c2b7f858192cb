#include "launcher/base/old_logs.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "launcher/base/support.h"

/* What is kept of a file that is too large must be copied, while new output waits. */
enum { MOST_COPIED_BYTES = 1024 * 1024 };

struct log_name log_folder_name(int attempt) {
    struct log_name name;
    snprintf(name.text, sizeof name.text, "attempt-%d", attempt);
    return name;
}

static struct log_name name_with(int attempt, int rank, const char *ending) {
    struct log_name name = log_folder_name(attempt);
    size_t size = strlen(name.text);
    snprintf(name.text + size, sizeof name.text - size, "/rank-%d.%s", rank, ending);
    return name;
}

struct log_name log_file_name(int rank, const struct log_file *file) {
    const char *stream = file->which == STREAM_OUT ? "out" : "err";
    char numbered[24];
    snprintf(numbered, sizeof numbered, "%06d.%s", file->part, stream);
    return name_with(file->attempt, rank, file->part == LAST_PART ? stream : numbered);
}

static void add(struct old_logs *old, struct log_file file) {
    memcpy(must_have(buffer_extend(&old->files, sizeof file)), &file, sizeof file);
    old->bytes += file.bytes;
}

/* The number at the start of `text`, or `otherwise`. */
static int number_in(const char *text, int otherwise) {
    size_t digits = strspn(text, "0123456789");
    return digits > 0 && digits < 10 ? (int)strtol(text, NULL, 10) : otherwise;
}

/* Only a name that we would have written counts, so that a user's own files are left alone. */
static bool parse_name(const char *name, int rank, struct log_file *file) {
    const char *dot = strchr(name, '.');
    if (!dot || !starts_with(name, "rank-") || number_in(name + strlen("rank-"), -1) != rank)
        return false;
    file->part = number_in(dot + 1, LAST_PART);
    file->which = ends_with(name, ".out") ? STREAM_OUT : STREAM_ERR;
    return strcmp(name, path_last_part(log_file_name(rank, file).text)) == 0;
}

static DIR *open_folder(int root_fd, const char *name) {
    int fd = openat(root_fd, name, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    DIR *folder = fd < 0 ? NULL : fdopendir(fd);
    if (!folder)
        close_fd(&fd);
    return folder;
}

static void find_in_attempt(struct old_logs *old, int attempt, bool is_present) {
    DIR *folder = open_folder(old->root_fd, log_folder_name(attempt).text);
    if (!folder)
        return;
    for (const struct dirent *entry; (entry = readdir(folder));) {
        struct log_file file = {.attempt = attempt};
        struct stat status;
        if (!parse_name(entry->d_name, old->rank, &file) ||
            (is_present && file.part == LAST_PART) ||
            fstatat(dirfd(folder), entry->d_name, &status, AT_SYMLINK_NOFOLLOW) < 0)
            continue;
        if (is_present && file.part > old->parts)
            old->parts = file.part;
        file.bytes = (uint64_t)status.st_size;
        if (S_ISREG(status.st_mode) && file.bytes > 0)
            add(old, file);
    }
    closedir(folder);
}

/* Of an attempt's last two files, stderr goes last, since it says why the attempt ended. */
static int compare_ages(const void *first, const void *second) {
    const struct log_file *a = first, *b = second;
    if (a->attempt != b->attempt)
        return a->attempt - b->attempt;
    return a->part != b->part ? a->part - b->part : a->which - b->which;
}

int old_logs_find(struct old_logs *old, int present_attempt, struct sink *sink) {
    DIR *root = open_folder(old->root_fd, ".");
    if (!root)
        return errno;
    for (const struct dirent *entry; (entry = readdir(root));) {
        const char *dash = strchr(entry->d_name, '-');
        int attempt = dash ? number_in(dash + 1, -1) : -1;
        if (attempt >= 0 && strcmp(entry->d_name, log_folder_name(attempt).text) == 0)
            find_in_attempt(old, attempt, attempt == present_attempt);
        sink_note_progress(sink);
    }
    closedir(root);
    if (old->files.size > 0)
        qsort(old->files.data, old->files.size / sizeof(struct log_file), sizeof(struct log_file),
              compare_ages);
    return 0;
}

int old_logs_take(struct old_logs *old, struct log_file file) {
    struct log_name before = log_file_name(old->rank, &file);
    file.part = old->parts + 1;
    if (renameat(old->root_fd, before.text, old->root_fd, log_file_name(old->rank, &file).text) < 0)
        return errno;
    old->parts++;
    add(old, file);
    return 0;
}

/* The note begins with its count, which goes on from earlier jobs, and so it never gets shorter. */
static int note_loss(const struct old_logs *old, int attempt, uint64_t bytes) {
    int fd = openat(old->root_fd, name_with(attempt, old->rank, "dropped").text,
                    O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    char text[160] = "";
    if (fd >= 0 && pread(fd, text, sizeof text - 1, 0) > 0)
        bytes += strtoull(text, NULL, 10);
    snprintf(text, sizeof text,
             "%" PRIu64 " bytes of rank %d's oldest output were dropped from this folder, to keep "
             "within launch.log_limit_mib\n",
             bytes, old->rank);
    int error = fd < 0 || file_write_all(fd, text, strlen(text)) < 0 ? errno : 0;
    close_fd(&fd);
    return error;
}

/* Returns how many bytes it has kept, or 0 if the file is to be removed after all. The copy is made
 * in place, which needs no free space. */
static uint64_t cut_to_last_lines(const struct old_logs *old, const struct log_file *file,
                                  size_t most) {
    int fd = openat(old->root_fd, log_file_name(old->rank, file).text, O_RDWR | O_CLOEXEC);
    char *end = allocate(most, 1);
    size_t kept = 0;
    if (fd >= 0 && file_read_at(fd, end, most, file->bytes - most) == 0) {
        const char *newline = memchr(end, '\n', most - 1);
        kept = newline ? most - (size_t)(newline + 1 - end) : most;
        if (file_write_all(fd, end + most - kept, kept) < 0 || ftruncate(fd, (off_t)kept) < 0)
            kept = 0;
    }
    free(end);
    close_fd(&fd);
    return kept;
}

static int drop_from_oldest(struct old_logs *old, uint64_t largest_bytes) {
    struct log_file *file = (struct log_file *)old->files.data, before = *file;
    file->bytes = before.bytes > largest_bytes
                      ? cut_to_last_lines(old, file, min_u64(largest_bytes, MOST_COPIED_BYTES))
                      : 0;
    uint64_t lost = before.bytes - file->bytes;
    old->bytes -= lost;
    if (file->bytes == 0) {
        buffer_drop_front(&old->files, sizeof *file);
        if (unlinkat(old->root_fd, log_file_name(old->rank, &before).text, 0) < 0)
            return errno == ENOENT ? 0 : errno;
    }
    return note_loss(old, before.attempt, lost);
}

int old_logs_trim(struct old_logs *old, uint64_t room_bytes, uint64_t largest_bytes,
                  struct sink *sink) {
    int first_error = 0;
    while (old->bytes > room_bytes) {
        int error = drop_from_oldest(old, largest_bytes);
        first_error = first_error ? first_error : error;
        sink_note_progress(sink);
    }
    return first_error;
}

void old_logs_free(struct old_logs *old) {
    close_fd(&old->root_fd);
    buffer_free(&old->files);
}
