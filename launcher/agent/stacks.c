#include "launcher/agent/stacks.h"

#include <errno.h>
#include <fcntl.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "config/base/clock.h"
#include "launcher/agent/signalling.h"

#define HELPER "libexec/accel/accel-stack"
#define TIME_LIMIT_NS (8 * NS_PER_S)

struct stack_reader {
    struct agent *agent;
    pid_t helper; /* 0 once reaped */
    struct watch *pipe;
    struct buffer text;
    pid_t *pids;
    bool crashed;
    int64_t deadline_ns;
    void (*done)(void *context);
    void *context;
    struct stack_reader *next;
};

static void hand_out(const struct stack_reader *reader) {
    struct agent *agent = reader->agent;
    struct buffer *stack = NULL;
    for (char *rest = reader->text.data; rest && *rest;) {
        const char *line = strsep(&rest, "\n");
        if (line[0] != '=') {
            if (stack)
                buffer_printf(stack, "%s\n", line);
            continue;
        }
        pid_t pid = (pid_t)strtol(line + 1, NULL, 10);
        stack = NULL;
        for (int rank = 0; rank < agent->attempt.start.workers; rank++) {
            struct worker *worker = &agent->attempt.workers[rank];
            if (reader->pids[rank] != pid)
                continue;
            stack = &worker->stack;
            buffer_truncate(stack, 0);
            /* The worker may have outlived that crash, and failed for another reason. */
            if (reader->crashed && pid != worker->facts.pid && pid != worker->facts.runtime_pid)
                buffer_puts(stack, "(from the crash of a process that it started)\n");
        }
    }
}

static void finish(struct stack_reader *reader) {
    struct stack_reader **place = &reader->agent->attempt.stack_readers;
    while (*place != reader)
        place = &(*place)->next;
    *place = reader->next;
    if (reader->helper > 0)
        kill(reader->helper, SIGKILL);
    hand_out(reader);
    watch_close(&reader->pipe);
    reader->done(reader->context);
    buffer_free(&reader->text);
    free(reader->pids);
    free(reader);
}

static void on_output(void *context) {
    struct stack_reader *reader = context;
    if (file_read_rest(reader->pipe->fd, SIZE_MAX, &reader->text) == 0 || errno != EAGAIN)
        finish(reader);
}

/* The ranks to blame go first, in case time runs out. */
static char **helper_arguments(const struct agent *agent, const pid_t *pids, pid_t thread) {
    char **argv = allocate((size_t)agent->attempt.start.workers + 2, sizeof *argv);
    size_t count = 0;
    argv[count++] = format_text("%s", installed_file(HELPER).text);
    for (int blamed = 1; blamed >= 0; blamed--)
        for (int rank = 0; rank < agent->attempt.start.workers; rank++)
            if (pids[rank] > 0 && agent->attempt.workers[rank].blamed == blamed)
                argv[count++] = format_text("%d:%d", (int)pids[rank], (int)thread);
    return argv;
}

/* With an empty environment, so that libdw asks no debuginfod server. Returns its output, or -1. */
static int start_helper(char **argv, pid_t *helper) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) < 0)
        return -1;
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
    if (posix_spawn(helper, argv[0], &actions, NULL, argv, (char *[]){NULL}) != 0)
        close_fd(&ends[0]);
    posix_spawn_file_actions_destroy(&actions);
    close_fd(&ends[1]);
    return ends[0];
}

void stacks_read(struct agent *agent, const pid_t *pids, pid_t thread, void (*done)(void *),
                 void *context) {
    char **argv = helper_arguments(agent, pids, thread);
    pid_t helper = 0;
    int fd = start_helper(argv, &helper);
    for (char **word = argv; *word; word++)
        free(*word);
    free((void *)argv);
    if (fd < 0) {
        done(context);
        return;
    }
    size_t count = (size_t)agent->attempt.start.workers;
    struct stack_reader *reader = allocate(1, sizeof *reader);
    *reader = (struct stack_reader){
        .agent = agent,
        .helper = helper,
        .pipe = watch_start(agent->setup.services->loop, fd, on_output, reader),
        .pids = memcpy(allocate(count, sizeof *pids), pids, count * sizeof *pids),
        .crashed = thread != 0,
        .deadline_ns = agent_now(agent) + TIME_LIMIT_NS,
        .done = done,
        .context = context,
        .next = agent->attempt.stack_readers};
    agent->attempt.stack_readers = reader;
}

void stacks_read_all(struct agent *agent, void (*done)(void *agent)) {
    pid_t *pids = allocate((size_t)agent->attempt.start.workers, sizeof *pids);
    for (int rank = agent->attempt.first; rank < agent->attempt.end; rank++)
        pids[rank - agent->attempt.first] = worker_process(&agent->attempt, rank, 0);
    stacks_read(agent, pids, 0, done, agent);
    free(pids);
}

void stacks_forget(struct attempt *attempt) {
    for (int i = 0; !attempt->diagnosing && !attempt->crashes_read && i < attempt->start.workers;
         i++)
        buffer_free(&attempt->workers[i].stack);
}

void stacks_tick(struct agent *agent) {
    for (struct stack_reader *reader = agent->attempt.stack_readers; reader; reader = reader->next)
        if (reader->helper > 0 && agent_now(agent) > reader->deadline_ns)
            kill(reader->helper, SIGKILL);
}

void stacks_cancel(struct agent *agent) {
    for (struct stack_reader *next = agent->attempt.stack_readers; next;) {
        struct stack_reader *reader = next;
        next = reader->next;
        finish(reader);
    }
}

void stacks_on_exit(struct agent *agent, pid_t pid) {
    for (struct stack_reader *reader = agent->attempt.stack_readers; reader; reader = reader->next)
        if (reader->helper == pid)
            reader->helper = 0;
}
