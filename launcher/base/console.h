/* All that the launcher writes while a job runs: its stdout and stderr, and the log files. */
#pragma once

#include "launcher/base/disk_sink.h"
#include "launcher/base/lines.h"
#include "launcher/base/support.h"

struct outlet {
    int fd;
    struct sink *sink;
    struct screen *screen;
    bool is_terminal;
};

struct console {
    uv_async_t wake; /* first, so that it leads back to the console */
    uv_async_cb on_drained;
    /* Takes the console's own warnings, with the context of console_open. If NULL, they are said.
     */
    void (*on_warning)(void *context, const char *text);
    struct sink sinks[STREAM_COUNT];
    /* The run folder's records have a sink of their own, since the logs may be on another disk. */
    struct disk_sink records, logs;
    bool warned_of_threads, warned_of_files;
    struct screen screens[STREAM_COUNT];
    struct outlet outlets[STREAM_COUNT]; /* they share a sink if they are the same file */
    struct buffer scratch;
    /* While a job ends, a stuck reader must not keep the workers from saving. */
    bool may_drop;
    bool has_status, shows_status; /* a line that is redrawn in place: possible, and there now */
    uint64_t dropped_bytes, bytes_read;
};

/* `on_drained` runs on the loop, with `context` as the handle's data. */
void console_open(struct console *console, uv_loop_t *loop, uv_async_cb on_drained, void *context);
/* A disk that has stalled for long is not waited for. */
bool console_is_drained(struct console *console);
/* Only once it is drained. */
void console_close(struct console *console);

/* A line of the launcher's own. */
void console_say(struct console *console, const char *format, ...) PRINTF_LIKE(2, 3);
/* Keeps what is said from now on back, in its order, until this is called with false. */
void console_hold(struct console *console, bool held);
/* Only with `has_status`. It gives way to any other output, and is not shown over an unfinished
 * line. */
void console_show_status(struct console *console, const char *text);
void console_clear_status(struct console *console);
