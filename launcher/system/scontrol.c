/* Slurm's library changes with each release, so its commands are run instead, and their text read.
 *
 * Slurm changes what a job excludes only while the job is pending, so that must follow the requeue,
 * and the commands must outlive the TERM that the requeue brings. Slurm also accepts an exclusion
 * that leaves the job pending for ever, so that is checked here, and before the requeue, since KILL
 * follows the TERM. */
#include "launcher/system/scontrol.h"

#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "config/base/clock.h"
#include "launcher/base/support.h"

/* A little more than the 10 s that Slurm itself allows for a message. */
enum { ANSWER_S = 12 };
/* Enough for the kernel to send its request for a connection three times. */
enum { SRUN_ANSWER_S = 5 };
enum { MOST_WORDS = 8, MOST_OUTPUT_BYTES = 16 << 20 };

#define WORDS(...) ((const char *const[]){__VA_ARGS__, NULL})

static int64_t due_in(int seconds) {
    return clock_now_ns() + seconds * NS_PER_S;
}

/* False if the time has run out. */
static bool await_events(struct pollfd *watched, size_t count, int64_t due_ns) {
    for (int64_t left_ns = 0; (left_ns = due_ns - clock_now_ns()) > 0;)
        if (poll(watched, count, (int)(left_ns / NS_PER_MS) + 1) > 0)
            return true;
    return false;
}

/* Running a command */

/* Ours, without a user's defaults for sinfo and scancel, which could hide a node or spare a job. */
static char **plain_environment(void) {
    size_t count = 0, kept = 0;
    while (environ[count])
        count++;
    char **variables = allocate(count + 1, sizeof *variables);
    for (size_t i = 0; i < count; i++)
        if (!starts_with(environ[i], "SINFO_") && !starts_with(environ[i], "SCANCEL_"))
            variables[kept++] = environ[i];
    return variables;
}

/* A shell runs the command, and prints its status on a last line. Signals are blocked until the
 * shell has ignored them, and the two get a process group to be killed by. Returns 0 or an errno.
 */
static int spawn(const char *const *words, int out, int err, pid_t *pid) {
    static const char script[] = "trap '' HUP INT TERM USR1 USR2; \"$@\"; printf '\\n%d\\n' $?";
    const char *argv[4 + MOST_WORDS + 1] = {"sh", "-c", script, "sh"};
    for (size_t i = 0; i < MOST_WORDS && words[i]; i++)
        argv[4 + i] = words[i];
    sigset_t blocked;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGCHLD);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &blocked);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETPGROUP);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    int error = posix_spawn_file_actions_adddup2(&actions, out, STDOUT_FILENO);
    if (!error)
        error = posix_spawn_file_actions_adddup2(&actions, err, STDERR_FILENO);
    if (!error)
        error = posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    char **variables = plain_environment();
    if (!error)
        error = posix_spawn(pid, "/bin/sh", &actions, &attributes, (char *const *)argv, variables);
    free(variables);
    posix_spawn_file_actions_destroy(&actions);
    posix_spawnattr_destroy(&attributes);
    return error;
}

/* Reads both pipes to their ends. False if the time runs out first. */
static bool collect(int out, int err, struct buffer said[STREAM_COUNT], int64_t due_ns) {
    struct pollfd pipes[STREAM_COUNT] = {
        [STREAM_OUT] = {.fd = out, .events = POLLIN}, [STREAM_ERR] = {.fd = err, .events = POLLIN}};
    while (pipes[STREAM_OUT].fd >= 0 || pipes[STREAM_ERR].fd >= 0) {
        if (!await_events(pipes, STREAM_COUNT, due_ns))
            return false;
        for (int i = 0; i < STREAM_COUNT; i++) {
            if (!pipes[i].revents)
                continue;
            char bytes[4096];
            ssize_t size = read(pipes[i].fd, bytes, sizeof bytes);
            if (size > 0 && said[i].size < MOST_OUTPUT_BYTES)
                buffer_append(&said[i], bytes, (size_t)size);
            else if (size == 0 || (size < 0 && errno != EINTR))
                pipes[i].fd = -1;
        }
    }
    return true;
}

/* The fault is the end of a sentence that begins with the command. */
static int capture(const char *const *words, struct buffer said[STREAM_COUNT], int64_t due_ns,
                   struct fault *fault) {
    int out[2] = {-1, -1}, err[2] = {-1, -1};
    pid_t pid = 0;
    int error = pipe2(out, O_CLOEXEC) < 0 || pipe2(err, O_CLOEXEC) < 0
                    ? errno
                    : spawn(words, out[1], err[1], &pid);
    close_fd(&out[1]);
    close_fd(&err[1]);
    int result = error ? fail(fault, "could not be started: %s", strerror(error)) : 0;
    if (pid > 0 && !collect(out[0], err[0], said, due_ns)) {
        /* The shell holds the pipes open, so it still lives, and the number is still its own. */
        kill(-pid, SIGKILL);
        result = fail(fault, "got no answer from Slurm within %d s", ANSWER_S);
    }
    close_fd(&out[0]);
    close_fd(&err[0]);
    return result;
}

/* Turns the lines into one, with `separator` between them. */
static void join_lines(struct buffer *text, char separator) {
    while (text->size > 0 && text->data[text->size - 1] == '\n')
        buffer_truncate(text, text->size - 1);
    for (size_t i = 0; i < text->size; i++)
        if (text->data[i] == '\n')
            text->data[i] = separator;
}

/* `output` may be NULL. If not, it is empty, and the caller frees it whatever the result. */
static int run(const char *const *words, struct buffer *output, int64_t due_ns,
               struct fault *fault) {
    static const char success[] = "\n0\n";
    struct buffer said[STREAM_COUNT] = {{0}};
    struct buffer *out = &said[STREAM_OUT], *err = &said[STREAM_ERR];
    int result = capture(words, said, due_ns, fault);
    if (result == 0 && !out->failed && ends_with(buffer_text(out), success)) {
        buffer_truncate(out, out->size - strlen(success));
    } else if (result == 0) {
        join_lines(err, ' ');
        result = fail(fault, "failed%s%s", err->size ? ": " : "", buffer_text(err));
    }
    if (result < 0) {
        struct buffer command = {0};
        for (size_t i = 0; words[i]; i++)
            buffer_printf(&command, "%s%s", i ? " " : "", words[i]);
        fault_set(fault, "`%.200s` %s", buffer_text(&command), fault->text);
        buffer_free(&command);
    }
    if (output)
        *output = *out;
    else
        buffer_free(out);
    buffer_free(err);
    return result;
}

/* Reading what `scontrol show` prints */

/* A copy of the value of NAME=value, which is empty if there is none. The first one counts, since
 * those that a user words freely come late. The exception is a job's name, on the first line. */
static char *field(const struct buffer *record, const char *name) {
    char *label = format_text(" %s=", name);
    const char *body = strchr(buffer_text(record), '\n');
    const char *value = body ? strstr(body, label) : NULL;
    value = value ? value + strlen(label) : "";
    free(label);
    return format_text("%.*s", starts_with(value, "(null)") ? 0 : (int)strcspn(value, " \n"),
                       value);
}

/* The number that the value starts with, or 0. */
static long field_number(const struct buffer *record, const char *name) {
    char *value = field(record, name);
    long number = strtol(value, NULL, 10);
    free(value);
    return number;
}

/* Reads [DAYS-]HH:MM:SS. Returns -1 for a word such as UNLIMITED. */
static int64_t field_seconds(const struct buffer *record, const char *name) {
    char *value = field(record, name), *rest = value;
    int64_t days = strchr(value, '-') ? strtol(value, &rest, 10) : 0, seconds = 0;
    int parts = 0;
    for (rest += *rest == '-'; parts < 3 && *rest >= '0' && *rest <= '9'; parts++) {
        seconds = seconds * 60 + strtol(rest, &rest, 10);
        rest += *rest == ':';
    }
    free(value);
    return parts == 3 ? days * 24 * 60 * 60 + seconds : -1;
}

static int show_job(const char *job, struct buffer *record, int64_t due_ns, struct fault *fault) {
    if (run(WORDS("scontrol", "show", "job", job), record, due_ns, fault) < 0)
        return -1;
    return strstr(buffer_text(record), " JobState=")
               ? 0
               : fail(fault, "`scontrol show job %s` did not describe the job", job);
}

int scontrol_describe(const char *job, struct slurm_job *description, struct fault *fault) {
    struct buffer record = {0};
    int result = show_job(job, &record, due_in(ANSWER_S), fault);
    int64_t limit_s = field_seconds(&record, "TimeLimit");
    int64_t used_s = field_seconds(&record, "RunTime");
    int64_t left_s = used_s < 0 ? limit_s : used_s < limit_s ? limit_s - used_s : 0;
    *description = (struct slurm_job){
        .is_running = strstr(buffer_text(&record), " JobState=RUNNING ") != NULL,
        .restarts = (int)field_number(&record, "Restarts"),
        .can_requeue = field_number(&record, "BatchFlag") && field_number(&record, "Requeue"),
        .left_ns = limit_s < 0 || left_s > NEVER / NS_PER_S ? NEVER : left_s * NS_PER_S};
    buffer_free(&record);
    return result;
}

/* Deciding whether a job can do without some nodes. The lists here have an item on each line. */

static const char *next_line(const char *line) {
    line += strcspn(line, "\n");
    return line + (*line == '\n');
}

static bool is_listed(const struct buffer *list, const char *item, size_t size) {
    for (const char *line = buffer_text(list); *line; line = next_line(line))
        if (strcspn(line, "\n") == size && memcmp(line, item, size) == 0)
            return true;
    return false;
}

struct inquiry {
    int64_t due_ns;
    struct buffer record;                   /* of the job */
    struct buffer held, required, excluded; /* names; the last includes those to avoid */
    struct buffer candidates;               /* "NAME EQUIPMENT" for each node that it may use */
};

/* Lists the nodes of one of the job's fields, and those of `more`. */
static int list_nodes(const struct inquiry *inquiry, const char *name, const char *more,
                      struct buffer *list, struct fault *fault) {
    char *value = field(&inquiry->record, name);
    char *nodes = format_text("%s%s%s", value, *value && *more ? "," : "", more);
    int result =
        *nodes ? run(WORDS("scontrol", "show", "hostnames", nodes), list, inquiry->due_ns, fault)
               : 0;
    free(nodes);
    free(value);
    return result;
}

/* Those of its partition, and of its reservation if it has one. Nodes that are down are among them,
 * since they come back. */
static int list_candidates(struct inquiry *inquiry, struct fault *fault) {
    char *partition = field(&inquiry->record, "Partition");
    char *features = field(&inquiry->record, "Features");
    char *name = field(&inquiry->record, "Reservation");
    struct buffer reservation = {0};
    int result = *name ? run(WORDS("scontrol", "show", "reservation", name), &reservation,
                             inquiry->due_ns, fault)
                       : 0;
    char *reserved = field(&reservation, "Nodes");
    if (result == 0)
        result = run(WORDS("sinfo", "--noheader", "--Node",
                           *features ? "--format=%N %G %f" : "--format=%N %G", "--partition",
                           partition, *reserved ? "--nodes" : NULL, reserved),
                     &inquiry->candidates, inquiry->due_ns, fault);
    free(reserved);
    buffer_free(&reservation);
    free(name);
    free(features);
    free(partition);
    return result;
}

/* Only a node that is equipped like one that the job holds now is sure to suit it. */
static long count_usable(const struct inquiry *inquiry) {
    struct buffer suitable = {0};
    for (const char *line = buffer_text(&inquiry->candidates); *line; line = next_line(line)) {
        size_t name = strcspn(line, " \n"), rest = strcspn(line + name, "\n");
        if (is_listed(&inquiry->held, line, name) && !is_listed(&suitable, line + name, rest))
            buffer_printf(&suitable, "%.*s\n", (int)rest, line + name);
    }
    long count = 0;
    for (const char *line = buffer_text(&inquiry->candidates); *line; line = next_line(line)) {
        size_t name = strcspn(line, " \n"), rest = strcspn(line + name, "\n");
        count +=
            is_listed(&suitable, line + name, rest) && !is_listed(&inquiry->excluded, line, name);
    }
    buffer_free(&suitable);
    return count;
}

/* Slurm 22.05 does not show what a running job had asked for, so there it is taken to need all that
 * it was given. NumNodes alone would leave out those that have failed since. */
static long count_needed(const struct buffer *record) {
    char *request = field(record, "ReqTRES");
    const char *asked = strstr(request, ",node="), *text = getenv("SLURM_JOB_NUM_NODES");
    long least = asked ? strtol(asked + strlen(",node="), NULL, 10) : 0;
    long held = field_number(record, "NumNodes"), given = text ? strtol(text, NULL, 10) : 0;
    free(request);
    return least > 0 ? least : given > held ? given : held;
}

static int check_exclusion(const struct inquiry *inquiry, struct fault *fault) {
    for (const char *line = buffer_text(&inquiry->required); *line; line = next_line(line)) {
        size_t size = strcspn(line, "\n");
        if (is_listed(&inquiry->excluded, line, size))
            return fail(fault, "the job asks for %.*s by name", (int)size, line);
    }
    long usable = count_usable(inquiry), needed = count_needed(&inquiry->record);
    return usable < needed
               ? fail(fault, "that would leave the job %ld of the %ld nodes that it needs", usable,
                      needed)
               : 0;
}

/* Appends the "ExcNodeList=..." that would add `avoid`, unless the job could then never start. */
static int plan_exclusion(const char *job, const char *avoid, struct buffer *setting,
                          struct fault *fault) {
    struct inquiry inquiry = {.due_ns = due_in(ANSWER_S)};
    bool possible = show_job(job, &inquiry.record, inquiry.due_ns, fault) == 0 &&
                    list_nodes(&inquiry, "NodeList", "", &inquiry.held, fault) == 0 &&
                    list_nodes(&inquiry, "ReqNodeList", "", &inquiry.required, fault) == 0 &&
                    list_nodes(&inquiry, "ExcNodeList", avoid, &inquiry.excluded, fault) == 0 &&
                    list_candidates(&inquiry, fault) == 0 && check_exclusion(&inquiry, fault) == 0;
    if (possible) {
        char *before = field(&inquiry.record, "ExcNodeList");
        buffer_printf(setting, "ExcNodeList=%s%s%s", before, *before ? "," : "", avoid);
        free(before);
    }
    buffer_free(&inquiry.record);
    buffer_free(&inquiry.held);
    buffer_free(&inquiry.required);
    buffer_free(&inquiry.excluded);
    buffer_free(&inquiry.candidates);
    return possible ? 0 : -1;
}

int scontrol_requeue(const char *job, const char *avoid, struct fault *fault) {
    struct buffer setting = {0};
    struct fault obstacle;
    int excluded = *avoid ? plan_exclusion(job, avoid, &setting, &obstacle) : 0;
    int result = run(WORDS("scontrol", "requeue", job), NULL, due_in(ANSWER_S), fault);
    if (result == 0 && *avoid && excluded == 0) {
        char *which = format_text("JobId=%s", job);
        excluded = run(WORDS("scontrol", "update", which, buffer_text(&setting)), NULL,
                       due_in(ANSWER_S), &obstacle);
        free(which);
    }
    buffer_free(&setting);
    if (result < 0 || excluded == 0)
        return result;
    fault_set(fault, "cannot keep Slurm job %s away from %.200s: %s", job, avoid, obstacle.text);
    return 1;
}

int scontrol_cancel(const char *job, struct fault *fault) {
    return run(WORDS("scancel", "--state=RUNNING", job), NULL, due_in(ANSWER_S), fault);
}

/* Returns 0 if the address takes connections, or an errno. srun complains of a connection that
 * brings no message, so the handshake's last packet is held back, and a reset sent in its place. */
static int knock(const struct addrinfo *address, int64_t due_ns) {
    int fd = socket(address->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return errno;
    setsockopt(fd, IPPROTO_TCP, TCP_QUICKACK, &(int){0}, sizeof(int));
    setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){.l_onoff = 1}, sizeof(struct linger));
    int error = connect(fd, address->ai_addr, address->ai_addrlen) < 0 ? errno : 0;
    if (error == EINPROGRESS) {
        error = ETIMEDOUT;
        if (await_events(&(struct pollfd){.fd = fd, .events = POLLOUT}, 1, due_ns))
            getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error});
    }
    close_fd(&fd);
    return error;
}

bool srun_is_gone(int64_t patience_ns) {
    const char *host = getenv("SLURM_SRUN_COMM_HOST"), *port = getenv("SLURM_SRUN_COMM_PORT");
    /* Slurm gives an address. Looking up a name could take any time. */
    struct addrinfo *address = NULL, hints = {.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV,
                                              .ai_socktype = SOCK_STREAM};
    if (!host || !port || getaddrinfo(host, port, &hints, &address) != 0)
        return false;
    int64_t due_ns = clock_now_ns() + patience_ns, latest_ns = due_in(SRUN_ANSWER_S);
    int error = knock(address, due_ns < latest_ns ? due_ns : latest_ns);
    freeaddrinfo(address);
    return error == ECONNREFUSED || error == EHOSTUNREACH || error == ETIMEDOUT;
}
