#include "launcher/base/console.h"
#include "launcher/base/support.h"
#include "runtime/protocol/run_folder.h"

#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

static bool streams_are_one_file(void) {
    struct stat out, err;
    return fstat(STDOUT_FILENO, &out) == 0 && fstat(STDERR_FILENO, &err) == 0 &&
           out.st_dev == err.st_dev && out.st_ino == err.st_ino;
}

static void warn(void *context, const char *text) {
    struct console *console = context;
    if (console->on_warning)
        console->on_warning(console->wake.data, text);
    else
        console_say(console, "%s", text);
}

static void check_thread(struct console *console, const struct sink *sink) {
    if (!sink->thread_error || console->warned_of_threads)
        return;
    console->warned_of_threads = true;
    char *text = format_text("cannot start a thread for writing: %s; the job goes on, but a slow "
                             "disk or reader can hold up the launcher. Check ulimit -u and the "
                             "cgroup's pids.max",
                             strerror(sink->thread_error));
    warn(console, text);
    free(text);
}

static void check_files(struct console *console, struct sink *sink) {
    int error = sink_take_error(sink);
    if (error && !console->warned_of_files)
        console_say(console, "cannot write the logs or events: %s; the job goes on",
                    strerror(error));
    console->warned_of_files |= error != 0;
    check_thread(console, sink);
}

static void on_wake(uv_async_t *wake) {
    struct console *console = (struct console *)wake;
    check_thread(console, &console->sinks[STREAM_OUT]);
    check_thread(console, &console->sinks[STREAM_ERR]);
    check_files(console, console->records.sink);
    check_files(console, console->logs.sink);
    console->on_drained(wake);
}

void console_open(struct console *console, uv_loop_t *loop, uv_async_cb on_drained, void *context) {
    *console = (struct console){.on_drained = on_drained};
    uv_async_init(loop, &console->wake, on_wake);
    console->wake.data = context;
    disk_sink_open(&console->records, &console->wake, EVENTS_FILE, warn, console);
    disk_sink_open(&console->logs, &console->wake, "the logs", warn, console);
    bool shared = streams_are_one_file();
    /* What goes into a pipe may come out on the same terminal, behind our back. */
    struct stat out;
    console->has_status = is_smart_terminal(STDERR_FILENO) &&
                          (shared || (fstat(STDOUT_FILENO, &out) == 0 && !S_ISFIFO(out.st_mode)));
    for (int stream = 0; stream < STREAM_COUNT; stream++) {
        int fd = STDOUT_FILENO + stream, index = shared ? 0 : stream;
        sink_init(&console->sinks[stream], &console->wake);
        console->outlets[stream] =
            (struct outlet){fd, &console->sinks[index], &console->screens[index], isatty(fd)};
    }
}

bool console_is_drained(struct console *console) {
    return sink_backlog(&console->sinks[STREAM_OUT]) == 0 &&
           sink_backlog(&console->sinks[STREAM_ERR]) == 0 &&
           disk_sink_is_settled(&console->records) && disk_sink_is_settled(&console->logs);
}

void console_close(struct console *console) {
    sink_free(&console->sinks[STREAM_OUT]);
    sink_free(&console->sinks[STREAM_ERR]);
    disk_sink_close(&console->records);
    disk_sink_close(&console->logs);
    buffer_free(&console->scratch);
    uv_close((uv_handle_t *)&console->wake, NULL);
}

void console_say(struct console *console, const char *format, ...) {
    const struct outlet *outlet = &console->outlets[STREAM_ERR];
    struct buffer text = {0};
    console_clear_status(console);
    screen_interrupt(outlet->screen, &text);
    buffer_puts(&text, "accel-launch: ");
    va_list arguments;
    va_start(arguments, format);
    buffer_vprintf(&text, format, arguments);
    va_end(arguments);
    buffer_puts(&text, "\n");
    sink_write(outlet->sink, outlet->fd, text.data, text.size);
    buffer_free(&text);
}

void console_hold(struct console *console, bool held) {
    sink_hold(console->outlets[STREAM_ERR].sink, held);
}

#define ERASE "\r\033[K"

void console_show_status(struct console *console, const char *text) {
    const struct outlet *outlet = &console->outlets[STREAM_ERR];
    pid_t foreground = tcgetpgrp(outlet->fd);
    if (outlet->screen->owner || sink_backlog(outlet->sink) > 0 ||
        (foreground >= 0 && foreground != getpgrp()))
        return;
    struct winsize size = {0};
    ioctl(outlet->fd, TIOCGWINSZ, &size);
    /* A line that wrapped could not be erased. */
    char *line =
        format_text(ERASE "%s%.*s%s", style(outlet->fd, BOLD),
                    size.ws_col > 0 ? size.ws_col - 1 : 79, text, style(outlet->fd, PLAIN));
    sink_write(outlet->sink, outlet->fd, line, strlen(line));
    free(line);
    console->shows_status = true;
}

void console_clear_status(struct console *console) {
    const struct outlet *outlet = &console->outlets[STREAM_ERR];
    if (console->shows_status)
        sink_write(outlet->sink, outlet->fd, ERASE, strlen(ERASE));
    console->shows_status = false;
}
