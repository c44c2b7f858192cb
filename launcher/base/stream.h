/* One worker's stdout or stderr: read from its pipe, to the console, its log and a short memory.
 * When a reader falls behind, the pipe is left unread, and so the worker waits. */
#pragma once

#include "launcher/base/console.h"
#include "launcher/base/logs.h"
#include "launcher/base/watch.h"

enum { TAIL_BYTES = 32 * 1024 };

struct stream {
    struct console *console;
    const struct outlet *outlet; /* NULL if it stays off the console */
    struct watch *pipe;
    struct line_source lines;
    struct buffer tail;      /* at least the last TAIL_BYTES */
    struct sink_target *log; /* or NULL */
    uint64_t bytes_read;
    uint64_t unlogged_bytes; /* read since the last that went to the log */
    bool paused, closed;
    bool idle;                      /* nothing has come since the last stream_tick */
    uint64_t first_work, last_work; /* as noted since the last output, plus 1 */
};

/* `rank` is -1 for a lone worker, who gets no label. Takes `fd` over. */
void stream_open(struct stream *stream, struct console *console, int which, bool hidden, int rank,
                 int fd);
/* Gives one rank's two streams their logs, once, and takes `logs` over. Each log begins with the
 * tail. The streams must have been opened, and may have been closed since. */
void stream_log_to(struct stream streams[STREAM_COUNT], struct logs *logs);
/* Goes on reading if the sinks have room again. */
void stream_resume(struct stream *stream);
/* Shows an unfinished line that has been waiting, if somebody may need to answer it. */
void stream_tick(struct stream *stream, bool has_stdin);
/* `work` grows as the worker trains, which shows that a prompt has been answered. */
void stream_note_work(struct stream *stream, uint64_t work);
bool stream_at_debugger_prompt(const struct stream *stream);

/* Takes in what the pipe holds now. */
void stream_catch_up(struct stream *stream);
/* Its writer has exited, but the pipe stays open for a replacement. */
void stream_finish_line(struct stream *stream);
/* The tail stays until stream_free. */
void stream_close(struct stream *stream);
void stream_free(struct stream *stream);
