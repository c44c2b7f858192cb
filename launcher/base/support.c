#include "launcher/base/support.h"

#include <ftw.h>
#include <libgen.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "config/base/clock.h"

const char *program_name = "accel-launch";

static _Noreturn void run_out_of_memory(void) {
    fputs(program_name, stderr);
    fputs(": out of memory; see ulimit -v, and the cgroup's memory.max\n", stderr);
    _exit(EXIT_FAILURE);
}

void *must_have(void *memory) {
    if (!memory)
        run_out_of_memory();
    return memory;
}

static void *allocate_for_json(size_t size) {
    return must_have(malloc(size));
}

void end_when_memory_runs_out(void) {
    buffer_on_exhaustion = run_out_of_memory;
    json_set_alloc_funcs(allocate_for_json, free);
}

void *allocate(size_t count, size_t size) {
    return must_have(calloc(max_u64(count, 1), size));
}

char *format_text(const char *format, ...) {
    struct buffer text = {0};
    va_list arguments;
    va_start(arguments, format);
    buffer_vprintf(&text, format, arguments);
    va_end(arguments);
    return must_have(text.data);
}

char *in_case(const char *text, int (*to_case)(int)) {
    char *copy = format_text("%s", text);
    for (char *letter = copy; *letter; letter++)
        *letter = (char)to_case((unsigned char)*letter);
    return copy;
}

void complain(const char *format, ...) {
    struct buffer text = {0};
    va_list arguments;
    va_start(arguments, format);
    buffer_vprintf(&text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "%s: %s\n", program_name, buffer_text(&text));
    buffer_free(&text);
}

int append_ranks(struct buffer *out, const bool *chosen, int count) {
    int total = 0;
    for (int rank = 0; rank < count; rank++)
        total += chosen[rank];
    const char *before = total == 1 ? "rank " : "ranks ";
    for (int rank = 0; rank < count; rank++) {
        bool first = rank == 0 || !chosen[rank - 1], last = rank + 1 == count || !chosen[rank + 1];
        if (chosen[rank] && (first || last)) {
            buffer_printf(out, "%s%d", first ? before : "-", rank);
            before = ",";
        }
    }
    return total;
}

void append_command(struct buffer *out, char *const *words, int count) {
    for (int i = 0; i < count; i++) {
        buffer_puts(out, i > 0 ? " " : "");
        buffer_shell_word(out, words[i]);
    }
}

int exit_status_of(int wait_status) {
    return WIFSIGNALED(wait_status) ? EXIT_SIGNAL_BASE + WTERMSIG(wait_status)
                                    : WEXITSTATUS(wait_status);
}

struct short_text signal_name(int signal) {
#define NAME(constant) [constant] = #constant
    static const char *const names[] = {
        NAME(SIGHUP),  NAME(SIGINT),  NAME(SIGQUIT), NAME(SIGILL),  NAME(SIGTRAP), NAME(SIGABRT),
        NAME(SIGBUS),  NAME(SIGFPE),  NAME(SIGKILL), NAME(SIGUSR1), NAME(SIGSEGV), NAME(SIGUSR2),
        NAME(SIGPIPE), NAME(SIGALRM), NAME(SIGTERM), NAME(SIGSTOP), NAME(SIGTSTP), NAME(SIGTTIN),
        NAME(SIGTTOU), NAME(SIGXCPU), NAME(SIGXFSZ), NAME(SIGSYS)};
#undef NAME
    struct short_text name;
    if ((size_t)signal < COUNT_OF(names) && names[signal])
        snprintf(name.text, sizeof name.text, "%s", names[signal]);
    else
        snprintf(name.text, sizeof name.text, "signal %d", signal);
    return name;
}

struct short_text duration_text(int64_t ns) {
    struct short_text duration;
    double seconds = seconds_from_ns(ns);
    if (seconds < 10)
        snprintf(duration.text, sizeof duration.text, "%.2g s", seconds);
    else if (seconds < 300)
        snprintf(duration.text, sizeof duration.text, "%.0f s", seconds);
    else if (seconds < 3 * 3600)
        snprintf(duration.text, sizeof duration.text, "%.0f min", seconds / 60);
    else
        snprintf(duration.text, sizeof duration.text, "%.1f h", seconds / 3600);
    return duration;
}

bool is_smart_terminal(int fd) {
    const char *name = getenv("TERM");
    return name && *name && strcmp(name, "dumb") != 0 && isatty(fd);
}

const char *style(int fd, const char *code) {
    const char *refusal = getenv("NO_COLOR");
    return (refusal && *refusal) || !is_smart_terminal(fd) ? "" : code;
}

int refuse_command(const struct suggestion *near) {
    if (near->best)
        complain("unknown command \"%.80s\"; did you mean \"%s\"?", near->typed, near->best);
    else
        complain("\"%.80s\" is no command; --help lists them", near->typed);
    return EXIT_WRONG_SETTING;
}

json_t *json_text(const char *text, size_t size) {
    struct buffer repaired = {0};
    utf8_append_repaired(&repaired, text, size);
    json_t *string = json_stringn(buffer_text(&repaired), repaired.size);
    buffer_free(&repaired);
    return string;
}

const char *temporary_folder(void) {
    const char *named = getenv("TMPDIR");
    return named && *named ? named : "/tmp";
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
    (void)status, (void)kind, (void)place;
    remove(path);
    return 0;
}

void folder_remove(const char *path) {
    nftw(path, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

struct path installed_file(const char *name) {
    struct path self = {{0}};
    if (readlink("/proc/self/exe", self.text, sizeof self.text - 1) < 0)
        return self;
    return path_join(dirname(dirname(self.text)), name);
}
