#include "launcher/base/stream.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "config/base/words.h"

enum { READ_BYTES = 64 * 1024, READS_TO_EMPTY_A_PIPE = 17 };

static void write_scratch(struct stream *stream) {
    struct console *console = stream->console;
    const struct outlet *outlet = stream->outlet;
    if (outlet->is_terminal && console->scratch.size > 0)
        console_clear_status(console);
    if (console->may_drop && sink_backlog(outlet->sink) > DROP_AT_BYTES)
        console->dropped_bytes += console->scratch.size;
    else
        sink_write(outlet->sink, outlet->fd, console->scratch.data, console->scratch.size);
    buffer_truncate(&console->scratch, 0);
}

static void mark_gap_in_log(struct stream *stream) {
    if (stream->unlogged_bytes == 0)
        return;
    char *mark = format_text("\n[accel-launch: %" PRIu64 " bytes of output are missing here]\n",
                             stream->unlogged_bytes);
    disk_sink_send(&stream->console->logs, stream->log, mark, strlen(mark));
    free(mark);
    stream->unlogged_bytes = 0;
}

static void write_log(struct stream *stream, const char *data, size_t size) {
    if (stream->log && disk_sink_admits(&stream->console->logs, size)) {
        mark_gap_in_log(stream);
        disk_sink_send(&stream->console->logs, stream->log, data, size);
    } else {
        stream->unlogged_bytes += size;
    }
}

static void close_log(struct stream *stream) {
    if (!stream->log)
        return;
    mark_gap_in_log(stream);
    disk_sink_close_target(&stream->console->logs, stream->log);
    stream->log = NULL;
}

static void take_in(struct stream *stream, const char *data, size_t size) {
    stream->idle = false;
    stream->first_work = stream->last_work = 0;
    stream->bytes_read += size;
    stream->console->bytes_read += size;
    size_t kept = min_u64(size, TAIL_BYTES);
    if (stream->tail.size > TAIL_BYTES || kept < size) /* never with a gap in it */
        buffer_drop_front(&stream->tail, stream->tail.size + kept - TAIL_BYTES);
    buffer_append(&stream->tail, data + size - kept, kept);
    write_log(stream, data, size);
    if (stream->outlet) {
        lines_feed(&stream->lines, data, size, &stream->console->scratch);
        write_scratch(stream);
    }
}

void stream_finish_line(struct stream *stream) {
    if (stream->outlet) {
        lines_finish(&stream->lines, &stream->console->scratch);
        stream->lines.shown = 0;
        write_scratch(stream);
    }
}

static void end_input(struct stream *stream) {
    watch_close(&stream->pipe);
    stream->paused = false;
    stream_finish_line(stream);
}

/* True if there may be more. */
static bool read_once(struct stream *stream) {
    static char chunk[READ_BYTES];
    ssize_t size = stream->pipe ? read(stream->pipe->fd, chunk, sizeof chunk) : 0;
    if (size > 0)
        take_in(stream, chunk, (size_t)size);
    else if (stream->pipe && (size == 0 || errno != EAGAIN))
        end_input(stream);
    return size > 0;
}

static bool sinks_are_full(struct stream *stream) {
    struct console *console = stream->console;
    return (stream->log && disk_sink_is_behind(&console->logs)) ||
           (stream->outlet && !console->may_drop &&
            sink_backlog(stream->outlet->sink) > PAUSE_AT_BYTES);
}

static void on_readable(void *context) {
    struct stream *stream = context;
    stream->paused = sinks_are_full(stream);
    if (stream->paused)
        watch_pause(stream->pipe, true);
    else
        read_once(stream);
}

void stream_open(struct stream *stream, struct console *console, int which, bool hidden, int rank,
                 int fd) {
    *stream = (struct stream){.console = console,
                              .outlet = hidden ? NULL : &console->outlets[which],
                              .lines.screen = console->outlets[which].screen};
    if (rank >= 0)
        snprintf(stream->lines.label, sizeof stream->lines.label, "[rank %d] ", rank);
    stream->pipe = watch_start(console->wake.loop, fd, on_readable, stream);
}

void stream_log_to(struct stream streams[STREAM_COUNT], struct logs *logs) {
    for (int which = 0; which < STREAM_COUNT; which++) {
        struct stream *stream = &streams[which];
        stream->log = logs_target(logs, which);
        stream->unlogged_bytes -= min_u64(stream->tail.size, stream->unlogged_bytes);
        write_log(stream, stream->tail.data, stream->tail.size);
        if (stream->closed)
            close_log(stream);
    }
}

void stream_resume(struct stream *stream) {
    if (stream->paused && !sinks_are_full(stream)) {
        stream->paused = false;
        watch_pause(stream->pipe, false);
    }
}

void stream_tick(struct stream *stream, bool has_stdin) {
    const struct buffer *line = &stream->lines.line;
    if (stream->idle && !stream->paused && stream->outlet && line->size > 0 &&
        (line->data[line->size - 1] == '\r' ||
         (has_stdin && (stream->outlet->is_terminal || lines_at_prompt(&stream->lines))))) {
        lines_show_unfinished(&stream->lines, &stream->console->scratch);
        write_scratch(stream);
    }
    stream->idle = true;
}

void stream_note_work(struct stream *stream, uint64_t work) {
    stream->last_work = work + 1;
    if (stream->first_work == 0)
        stream->first_work = stream->last_work;
}

bool stream_at_debugger_prompt(const struct stream *stream) {
    if (stream->last_work != stream->first_work)
        return false;
    const char *end =
        buffer_text(&stream->tail) + stream->tail.size - min_u64(stream->tail.size, 8);
    return ends_with(end, "(Pdb) ") || ends_with(end, "ipdb> ") || ends_with(end, "(gdb) ");
}

void stream_catch_up(struct stream *stream) {
    for (int reads = 0; reads < READS_TO_EMPTY_A_PIPE && read_once(stream); reads++) {
    }
}

void stream_close(struct stream *stream) {
    if (!stream->console)
        return;
    stream_catch_up(stream);
    if (stream->pipe)
        end_input(stream);
    close_log(stream);
    stream->closed = true;
}

void stream_free(struct stream *stream) {
    buffer_free(&stream->tail);
}
