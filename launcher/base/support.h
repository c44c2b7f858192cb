/* Small things that the whole launcher uses. */
#pragma once

#include "config/base/buffer.h"
#include "config/base/files.h"
#include "config/base/words.h"
#include <jansson.h>
#include <stdlib.h>

enum { HOST_BYTES = 80 }; /* as messages show a name */
enum { STREAM_OUT, STREAM_ERR, STREAM_COUNT };

enum exit_status {
    EXIT_WRONG_SETTING = 2,
    EXIT_PREEMPTED = 75,
    EXIT_HANG = 124,
    EXIT_CANNOT_RUN = 126,
    EXIT_NOT_FOUND = 127,
    EXIT_SIGNAL_BASE = 128,
};

/* As a shell gives it, for the wait status of a process that has ended. */
int exit_status_of(int wait_status);

/* The launcher's allocations are small. If one fails it ends, and its keeper ends the workers. */
void *must_have(void *memory) __attribute__((returns_nonnull));
/* Has the same hold for buffers and JSON, which would otherwise come out short without a word. */
void end_when_memory_runs_out(void);
void *allocate(size_t count, size_t size) __attribute__((returns_nonnull));
char *format_text(const char *format, ...) PRINTF_LIKE(1, 2) __attribute__((returns_nonnull));
/* A copy, with toupper or tolower applied. */
char *in_case(const char *text, int (*to_case)(int)) __attribute__((returns_nonnull));

/* A line on stderr, for when no job is running. */
void complain(const char *format, ...) PRINTF_LIKE(1, 2);

/* "rank 2" or "ranks 0-1,3". Returns how many are chosen; with none it appends nothing. */
int append_ranks(struct buffer *out, const bool *chosen, int count);
void append_command(struct buffer *out, char *const *words, int count);

struct short_text {
    char text[32];
};
/* "SIGSEGV" */
struct short_text signal_name(int signal);
/* "2.5 s", "62 s", "10 min" */
struct short_text duration_text(int64_t ns);

/* Whether `fd` is a terminal that understands escape sequences. */
bool is_smart_terminal(int fd);
/* `code`, such as BOLD, or nothing where `fd` is no such terminal or NO_COLOR is set. */
const char *style(int fd, const char *code);
#define BOLD "\033[1m"
#define PLAIN "\033[0m"

/* For `complain`. */
extern const char *program_name;
/* Says that there is no such command, and returns the status for that. */
int refuse_command(const struct suggestion *near);
/* Any bytes, made valid. */
json_t *json_text(const char *text, size_t size);
/* A file of this installation, such as "lib/libaccel.so.0", wherever that has been moved to. */
struct path installed_file(const char *name);
/* $TMPDIR, or /tmp. */
const char *temporary_folder(void);
/* With all that is in it. Only for a temporary folder of our own. */
void folder_remove(const char *path);
