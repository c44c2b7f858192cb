#include "launcher/agent/signalling.h"

#include <unistd.h>

#include "launcher/system/process/inspect.h"

pid_t worker_process(const struct attempt *attempt, int rank, int signal) {
    const struct worker *worker = attempt_worker(attempt, rank);
    const struct worker_facts *facts = &worker->facts;
    if (worker->link)
        return facts->runtime_pid;
    return facts->exited || facts->pid == 0 ? 0 : inspect_behind_shells(facts->pid, signal);
}

static void send_signal(struct attempt *attempt, int rank, int signal) {
    const struct worker *worker = attempt_worker(attempt, rank);
    const struct worker_facts *facts = &worker->facts;
    keeper_order(&attempt->keeper, ORDER_SIGNAL, rank - attempt->first, signal);
    /* The trainer may have left its wrapper's group. Its open link shows that the pid is still its.
     */
    if (signal != SIGINT && signal != SIGTERM && worker->link && facts->runtime_pid != facts->pid &&
        getpgid(facts->runtime_pid) != facts->pid)
        kill(facts->runtime_pid, signal);
}

/* A SIGCONT that is not needed can do harm: it cancels the stop that a tracer is waiting for, and
 * LeakSanitizer traces every sanitized program at its exit. */
void worker_wake(struct attempt *attempt, int rank) {
    const struct worker_facts *facts = &attempt_worker(attempt, rank)->facts;
    if ((!facts->exited && inspect_status(facts->pid).stopped) ||
        inspect_status(worker_process(attempt, rank, 0)).stopped)
        send_signal(attempt, rank, SIGCONT);
}

void worker_signal(struct attempt *attempt, int rank, int signal) {
    struct worker *worker = attempt_worker(attempt, rank);
    bool ends = signal == SIGINT || signal == SIGTERM;
    worker->facts.terminated |= ends && !worker->facts.exited;
    worker->killed |= signal == SIGKILL;
    send_signal(attempt, rank, signal);
    if (ends) /* A stopped process would not act on it. */
        worker_wake(attempt, rank);
}
