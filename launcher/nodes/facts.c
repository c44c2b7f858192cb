/* What node 0 needs to know of another machine's worker, to speak of it as of its own. */
#include <string.h>

#include "launcher/nodes/messages.h"

enum { TEXT_ERROR, TEXT_WHY_NO_RESCUE, TEXT_START_FAULT, TEXT_TAIL, TEXT_STACK, TEXT_COUNT };

/* Followed by the texts. */
struct facts {
    int32_t pid, runtime_pid, status, start_error, stopped_by, error_code, mpi_abort_status;
    uint32_t phase, stage;
    uint8_t exited, terminated, killed_for_memory, released, in_mpi, began_mpi, mpi_overdue;
    uint64_t step;
    uint64_t sizes[TEXT_COUNT];
};

void facts_pack(const struct job *job, int rank, bool in_full, struct buffer *out) {
    const struct attempt *attempt = &job->attempt;
    const struct worker *worker = &attempt->workers[rank];
    struct facts facts = {.pid = worker->pid,
                          .runtime_pid = worker->runtime_pid,
                          .status = worker->status,
                          .start_error = worker->start_error,
                          .stopped_by = worker->stopped_by,
                          .error_code = worker->error_code,
                          .mpi_abort_status = worker->mpi_abort_status,
                          .phase = worker->phase,
                          .stage = worker->stage,
                          .exited = worker->exited,
                          .terminated = worker->terminated,
                          .killed_for_memory = worker->killed_for_memory,
                          .released = worker->released,
                          .in_mpi = worker->in_mpi,
                          .began_mpi = worker->began_mpi,
                          .mpi_overdue = worker->mpi_overdue,
                          .step = worker->step};
    const struct buffer *tail = &worker->streams[STREAM_ERR].tail;
    const char *texts[TEXT_COUNT] = {worker->error, attempt->why_no_rescue,
                                     attempt->start_fault.text, tail->data, worker->stack.data};
    for (int i = 0; i < TEXT_TAIL; i++)
        facts.sizes[i] = texts[i] ? strlen(texts[i]) : 0;
    facts.sizes[TEXT_TAIL] = in_full ? tail->size : 0;
    facts.sizes[TEXT_STACK] = in_full ? worker->stack.size : 0;
    buffer_append(out, &facts, sizeof facts);
    for (int i = 0; i < TEXT_COUNT; i++)
        buffer_append(out, texts[i], facts.sizes[i]);
}

static void take_text(struct attempt *attempt, struct worker *worker, int which, const char *text,
                      size_t size) {
    char **string = which == TEXT_ERROR ? &worker->error : &attempt->why_no_rescue;
    struct buffer *lines = which == TEXT_TAIL ? &worker->streams[STREAM_ERR].tail : &worker->stack;
    if (which == TEXT_START_FAULT) {
        fault_set(&attempt->start_fault, "%.*s", (int)size, text);
    } else if (which >= TEXT_TAIL) {
        buffer_truncate(lines, 0);
        buffer_append(lines, text, size);
    } else if (!*string) {
        *string = format_text("%.*s", (int)size, text);
    }
}

bool facts_unpack(struct job *job, int rank, struct wire_message message) {
    struct worker *worker = &job->attempt.workers[rank];
    struct facts facts;
    if (!message_take(&message, &facts, sizeof facts) || facts.phase >= PHASE_COUNT)
        return false;
    worker->pid = facts.pid;
    worker->runtime_pid = facts.runtime_pid;
    worker->status = facts.status;
    worker->start_error = facts.start_error;
    worker->stopped_by = facts.stopped_by;
    worker->error_code = facts.error_code;
    worker->mpi_abort_status = facts.mpi_abort_status;
    worker->phase = facts.phase;
    worker->stage = facts.stage;
    worker->exited = facts.exited;
    worker->terminated = facts.terminated;
    worker->killed_for_memory = facts.killed_for_memory;
    worker->released = facts.released;
    worker->in_mpi = facts.in_mpi;
    worker->began_mpi = facts.began_mpi;
    worker->mpi_overdue = facts.mpi_overdue;
    worker->step = facts.step;
    for (int i = 0; i < TEXT_COUNT; i++) {
        if (facts.sizes[i] > message.size)
            return false;
        if (facts.sizes[i] > 0)
            take_text(&job->attempt, worker, i, message.payload, facts.sizes[i]);
        message.payload += facts.sizes[i];
        message.size -= facts.sizes[i];
    }
    return true;
}
