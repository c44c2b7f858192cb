#include "launcher/system/hook_process.h"

#include <errno.h>
#include <fcntl.h>
#include <spawn.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "launcher/base/environment.h"
#include "launcher/base/support.h"

enum { KEPT_BYTES = 1000, LINES_SHOWN = 5, READ_BYTES = 64 * 1024 };

/* One read at a time, so that a flood cannot keep the loop from its other work. */
static void read_output(void *context) {
    static char chunk[READ_BYTES];
    struct hook_process *process = context;
    ssize_t size = read(process->output->fd, chunk, sizeof chunk);
    if (size == 0 || (size < 0 && errno != EAGAIN))
        watch_close(&process->output);
    if (size <= 0)
        return;
    size_t kept = min_u64((size_t)size, KEPT_BYTES);
    buffer_append(&process->tail, chunk + (size_t)size - kept, kept);
    buffer_drop_front(&process->tail, process->tail.size - min_u64(process->tail.size, KEPT_BYTES));
}

/* A file in memory, since a pipe would need a reader. Returns -1 with errno set on failure. */
static int open_input(const char *input) {
    int fd = memfd_create("accel-event", MFD_CLOEXEC);
    if (fd >= 0 && (file_write_all(fd, input, strlen(input)) < 0 || lseek(fd, 0, SEEK_SET) < 0))
        close_fd(&fd);
    return fd;
}

/* Its own session keeps it from the terminal, and a Ctrl-C from it. Returns 0 or an errno. */
static int spawn_shell(pid_t *pid, const char *command, int input_fd, int output_fd) {
    struct environment private = {0};
    environment_set(&private, "ACCEL_TOKEN", NULL, "hooks");
    environment_set(&private, "ACCEL_DELEGATED", NULL, "hooks");
    char **variables = environment_compose(&private, &(struct environment){0});
    sigset_t none;
    sigemptyset(&none);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    int error = 0;
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO && !error; fd++)
        error = posix_spawn_file_actions_adddup2(&actions,
                                                 fd == STDIN_FILENO ? input_fd : output_fd, fd);
    if (!error)
        error = posix_spawn(pid, "/bin/sh", &actions, &attributes,
                            (char *[]){"sh", "-c", (char *)command, NULL}, variables);
    posix_spawn_file_actions_destroy(&actions);
    posix_spawnattr_destroy(&attributes);
    free((void *)variables);
    environment_free(&private);
    return error;
}

int hook_process_start(struct hook_process *process, uv_loop_t *loop, const char *command,
                       const char *input) {
    int input_fd = open_input(input), ends[2] = {-1, -1};
    pid_t pid = 0;
    int error = input_fd < 0 || pipe2(ends, O_CLOEXEC) < 0
                    ? errno
                    : spawn_shell(&pid, command, input_fd, ends[1]);
    close_fd(&input_fd);
    close_fd(&ends[1]);
    if (error)
        close_fd(&ends[0]);
    else
        *process = (struct hook_process){
            .pid = pid, .output = watch_start(loop, ends[0], read_output, process)};
    return error;
}

bool hook_process_remains(const struct hook_process *process) {
    siginfo_t info;
    return process->pid > 0 &&
           waitid(P_PGID, (id_t)process->pid, &info, WEXITED | WNOHANG | WNOWAIT) == 0;
}

bool hook_process_awaits_reaping(const struct hook_process *process) {
    siginfo_t info = {0};
    return waitid(P_PID, (id_t)process->pid, &info, WEXITED | WNOHANG | WNOWAIT) == 0 &&
           info.si_pid != 0;
}

static bool is_line_end(char letter) {
    return letter == '\n' || letter == '\r';
}

void hook_process_last_words(struct hook_process *process, struct buffer *out) {
    if (process->output)
        read_output(process);
    const char *text = buffer_text(&process->tail);
    size_t start = process->tail.size;
    for (int lines = 0; lines < LINES_SHOWN; lines++) {
        while (start > 0 && is_line_end(text[start - 1]))
            start--;
        while (start > 0 && !is_line_end(text[start - 1]))
            start--;
    }
    for (size_t at = start; at < process->tail.size; at++) {
        if (is_line_end(text[at]))
            continue;
        if (at == start || is_line_end(text[at - 1]))
            buffer_puts(out, "\n    ");
        /* A control character would act on the user's terminal. */
        buffer_append(out, (unsigned char)text[at] < ' ' || text[at] == 0x7f ? " " : text + at, 1);
    }
}

void hook_process_end(struct hook_process *process) {
    /* The group's number cannot have been reused while it has a child of ours. */
    if (hook_process_remains(process))
        kill(-process->pid, SIGKILL);
    watch_close(&process->output);
    buffer_free(&process->tail);
    process->pid = 0;
}
