#include "launcher/commands/stack/python.h"

#include <dirent.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "config/base/files.h"

#define FILE_PREFIX "/memfd:accel-python-frames-"
#define FRAME_PREFIX "  File "

enum { MOST_LOOKS = 50, LOOK_MS = 10, SHOWN_FRAMES = 40, MOST_BYTES = 1 << 20 };

/* Returns the open file, or -1. */
static int open_frames_file(pid_t pid, int *signal) {
    char folder[64], target[128];
    snprintf(folder, sizeof folder, "/proc/%d/fd", (int)pid);
    DIR *descriptors = opendir(folder);
    int fd = -1;
    for (struct dirent *entry = NULL; descriptors && fd < 0 && (entry = readdir(descriptors));) {
        ssize_t size = readlinkat(dirfd(descriptors), entry->d_name, target, sizeof target - 1);
        target[size < 0 ? 0 : size] = '\0';
        if (strncmp(target, FILE_PREFIX, strlen(FILE_PREFIX)) != 0)
            continue;
        *signal = (int)strtol(target + strlen(FILE_PREFIX), NULL, 10);
        fd = openat(dirfd(descriptors), entry->d_name, O_RDONLY | O_CLOEXEC);
    }
    if (descriptors)
        closedir(descriptors);
    return fd;
}

/* An exiting Python has taken its handler away, and the signal would kill it. */
static bool is_caught(pid_t pid, int signal) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/status", (int)pid);
    struct buffer status = {0};
    file_read(path, MOST_BYTES, &status);
    const char *mask = strstr(buffer_text(&status), "SigCgt:");
    bool caught = mask && signal >= SIGRTMIN && signal <= SIGRTMAX &&
                  (strtoull(mask + strlen("SigCgt:"), NULL, 16) >> (signal - 1) & 1);
    buffer_free(&status);
    return caught;
}

/* The handler writes in many small pieces and marks no end, so this waits for a pause. */
static void await_frames(int fd, struct buffer *text) {
    size_t before = 0;
    for (int look = 0; look < MOST_LOOKS; look++) {
        poll(NULL, 0, LOOK_MS);
        file_read_rest(fd, MOST_BYTES, text);
        if (before > 0 && text->size == before && text->data[before - 1] == '\n')
            return;
        before = text->size;
    }
}

void python_print_frames(pid_t pid) {
    int signal = 0, fd = open_frames_file(pid, &signal);
    struct buffer text = {0};
    if (fd >= 0 && is_caught(pid, signal) && lseek(fd, 0, SEEK_END) >= 0 &&
        syscall(SYS_tgkill, pid, pid, signal) == 0)
        await_frames(fd, &text);
    close_fd(&fd);
    int frames = 0;
    for (char *rest = text.data; rest;) {
        const char *line = strsep(&rest, "\n");
        if (strncmp(line, FRAME_PREFIX, strlen(FRAME_PREFIX)) == 0 && frames++ < SHOWN_FRAMES)
            puts(line + strspn(line, " "));
    }
    if (frames > SHOWN_FRAMES)
        puts("...");
    if (frames > 0)
        puts("and in native code:");
    buffer_free(&text);
}
