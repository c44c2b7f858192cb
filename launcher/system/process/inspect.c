#include "launcher/system/process/inspect.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "config/base/clock.h"
#include "config/base/files.h"
#include "config/base/words.h"

enum { DEEPEST_WRAPPING = 8 };

static struct path proc_file(pid_t pid, const char *name) {
    char folder[32];
    snprintf(folder, sizeof folder, "/proc/%d", (int)pid);
    return path_join(folder, name);
}

static const char *field(const struct buffer *status, const char *label) {
    const char *found = strstr(buffer_text(status), label);
    return found ? found + strlen(label) : "";
}

struct process_status inspect_status(pid_t pid) {
    struct buffer text = {0};
    file_read(proc_file(pid, "status").text, 1 << 16, &text);
    struct process_status status = {.stopped = *field(&text, "\nState:\t") == 'T',
                                    .traced = strtol(field(&text, "\nTracerPid:\t"), NULL, 10) > 0,
                                    .caught = strtoull(field(&text, "\nSigCgt:\t"), NULL, 16)};
    const char *name = field(&text, "Name:\t");
    snprintf(status.name, sizeof status.name, "%.*s", (int)strcspn(name, "\n"), name);
    buffer_free(&text);
    return status;
}

static struct path executable_of(pid_t pid) {
    struct path path = {{0}};
    if (readlink(proc_file(pid, "exe").text, path.text, sizeof path.text - 1) < 0)
        path.text[0] = '\0';
    return path;
}

static bool is_shell(pid_t pid) {
    static const char *const shells[] = {"sh", "bash", "dash", "zsh", "ksh", "busybox"};
    struct path path = executable_of(pid);
    for (size_t i = 0; i < COUNT_OF(shells); i++)
        if (strcmp(path_last_part(path.text), shells[i]) == 0)
            return true;
    return false;
}

bool inspect_is_python(pid_t pid) {
    return starts_with(path_last_part(executable_of(pid).text), "python");
}

/* Of several children, as in `python train.py | tee log`, the one with the most memory. */
static pid_t largest_child(pid_t parent) {
    char name[64];
    snprintf(name, sizeof name, "task/%d/children", (int)parent);
    struct buffer children = {0};
    file_read(proc_file(parent, name).text, 1 << 16, &children);
    pid_t largest = 0;
    uint64_t most = 0;
    for (char *next = children.data; next;) {
        pid_t child = (pid_t)strtol(next, &next, 10);
        if (child <= 0)
            break;
        uint64_t resident = file_figure(proc_file(child, "status").text, "\nVmRSS:", 0);
        if (resident > most) {
            largest = child;
            most = resident;
        }
    }
    buffer_free(&children);
    return largest;
}

pid_t inspect_behind_shells(pid_t pid, int signal) {
    for (int depth = 0; depth < DEEPEST_WRAPPING && is_shell(pid); depth++) {
        bool trapped = signal > 0 && (inspect_status(pid).caught >> (signal - 1) & 1);
        pid_t child = trapped ? 0 : largest_child(pid);
        if (child == 0)
            break;
        pid = child;
    }
    return pid;
}

bool inspect_killed_for_memory(pid_t pid, int64_t not_before_ns) {
    char wanted[48], record[8192];
    snprintf(wanted, sizeof wanted, "Killed process %d ", (int)pid);
    int fd = open("/dev/kmsg", O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    bool found = false;
    while (fd >= 0 && !found) {
        ssize_t size = read(fd, record, sizeof record - 1);
        if (size < 0 && errno == EPIPE) /* the oldest records were just overwritten */
            continue;
        if (size <= 0)
            break;
        record[size] = '\0';
        /* "priority,sequence,microseconds,flags;text", on a clock close to ours. */
        const char *sequence = strchr(record, ','),
                   *time = sequence ? strchr(sequence + 1, ',') : NULL;
        found = time && strstr(record, wanted) &&
                strtoll(time + 1, NULL, 10) * 1000 >= not_before_ns - NS_PER_S;
    }
    close_fd(&fd);
    return found;
}
