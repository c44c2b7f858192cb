#include "launcher/agent/diagnosis.h"

#include <string.h>

#include "launcher/agent/reporting.h"
#include "launcher/agent/signalling.h"
#include "launcher/agent/stacks.h"
#include "launcher/system/process/inspect.h"

enum { TICKS_FOR_PYTHON_DUMP = 2 * TICKS_PER_S };

/* Only Python can print its own frames: faulthandler does so on SIGABRT, and then dies. */
static bool ask_python_for_stack(const struct attempt *attempt, int rank) {
    pid_t pid = worker_process(attempt, rank, 0);
    if (pid <= 0 || !inspect_is_python(pid))
        return false;
    prlimit(pid, RLIMIT_CORE, &(struct rlimit){0, 0}, NULL);
    return kill(pid, SIGABRT) == 0 && kill(pid, SIGCONT) == 0;
}

static void on_hung_stacks_read(void *context) {
    struct agent *agent = context;
    struct attempt *attempt = &agent->attempt;
    bool any = false;
    for (int rank = attempt->first; rank < attempt->end; rank++) {
        struct worker *worker = attempt_worker(attempt, rank);
        worker->dumping = worker->blamed && ask_python_for_stack(attempt, rank);
        any |= worker->dumping;
    }
    if (any)
        console_say(agent->setup.services->console, "sent SIGABRT to make Python print its stack");
    attempt->dump_ticks_left = any ? TICKS_FOR_PYTHON_DUMP : 1;
}

void diagnosis_begin(struct agent *agent, const char *blamed, size_t size) {
    struct attempt *attempt = &agent->attempt;
    for (size_t i = 0; i < size && i < (size_t)attempt->start.workers; i++)
        attempt->workers[i].blamed = blamed[i] != 0;
    attempt->diagnosing = true;
    stacks_read_all(agent, on_hung_stacks_read);
}

void diagnosis_end(struct attempt *attempt) {
    attempt->diagnosing = false;
    attempt->dump_ticks_left = 0;
    for (int i = 0; i < attempt->start.workers; i++)
        if (!attempt->workers[i].blamed)
            buffer_free(&attempt->workers[i].stack);
}

static bool any_is_dumping(const struct attempt *attempt) {
    for (int i = 0; i < attempt->start.workers; i++)
        if (attempt->workers[i].dumping && !attempt->workers[i].facts.exited)
            return true;
    return false;
}

void diagnosis_tick(struct agent *agent) {
    struct attempt *attempt = &agent->attempt;
    if (attempt->dump_ticks_left == 0 ||
        (--attempt->dump_ticks_left > 0 && any_is_dumping(attempt)))
        return;
    attempt->dump_ticks_left = 0;
    tell_event(agent, (struct event){.kind = EVENT_DIAGNOSED});
}

static void on_wanted_stacks_read(void *context) {
    struct agent *agent = context;
    struct attempt *attempt = &agent->attempt;
    struct buffer text = {0};
    for (int first = attempt->first, rank = first; rank < attempt->end; rank++) {
        const char *stack = buffer_text(&attempt_worker(attempt, rank)->stack);
        if (rank + 1 < attempt->end &&
            strcmp(stack, buffer_text(&attempt_worker(attempt, rank + 1)->stack)) == 0)
            continue;
        if (first == rank)
            buffer_printf(&text, "rank %d", rank);
        else
            buffer_printf(&text, "ranks %d-%d", first, rank);
        buffer_printf(&text, " on %s, innermost call first:\n%s\n",
                      agent->plan->request->hardware->host, stack);
        first = rank + 1;
    }
    stacks_forget(attempt);
    tell(agent, message_with_text(REPORT_STACKS, buffer_text(&text)));
    buffer_free(&text);
}

void diagnosis_show_stacks(struct agent *agent) {
    stacks_read_all(agent, on_wanted_stacks_read);
}
