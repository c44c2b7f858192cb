/* MPI's start has a deadline, cluster.join_timeout, since MPI itself waits for ever: for a rank
 * that never calls MPI_Init, and for a connection that cannot be made.
 *
 * Each launcher finds which of its workers are overdue. The runtime says on its status page that it
 * is starting MPI. Of a program that calls MPI_Init itself, only the stack tells whether that call
 * has returned. Node 0 then ends the attempt as it does a hang. */
#include <string.h>

#include "launcher/job/state.h"
#include "launcher/nodes/nodes.h"

static int64_t timeout_ns(const struct job *job) {
    return ns_from_seconds(settings_real(job->settings, CLUSTER_JOIN_TIMEOUT));
}

/* Keeps `*since_ns` at the time when `waiting` became true. */
static bool is_overdue(const struct job *job, bool waiting, int64_t *since_ns) {
    int64_t now = job_now(job);
    *since_ns = !waiting ? 0 : *since_ns ? *since_ns : now;
    return waiting && now - *since_ns >= timeout_ns(job);
}

static void mark_overdue(struct job *job, int rank) {
    struct worker *worker = &job->attempt.workers[rank];
    bool is_news = !worker->mpi_overdue;
    worker->mpi_overdue = true;
    if (is_news && job->following)
        follower_send_facts(job, rank);
}

/* Each line begins with a function's name. */
static bool is_in_mpi_init(const char *stack) {
    for (; *stack; stack += strcspn(stack, "\n"), stack += *stack == '\n') {
        char name[24];
        snprintf(name, sizeof name, "%.*s", (int)strcspn(stack, " \n"), stack);
        if (is_among(name, " MPI_Init PMPI_Init MPI_Init_thread PMPI_Init_thread "))
            return true;
    }
    return false;
}

static void on_stacks_read(void *context) {
    struct job *job = context;
    struct attempt *attempt = &job->attempt;
    for (int rank = attempt->first; rank < attempt->end; rank++) {
        struct buffer *stack = &attempt->workers[rank].stack;
        if (is_in_mpi_init(buffer_text(stack)))
            mark_overdue(job, rank);
        if (!attempt->diagnosing && !attempt->crashes_read) /* or it would pass for a failure's */
            buffer_free(stack);
    }
}

static void look_at_own_workers(struct job *job, bool excused) {
    struct attempt *attempt = &job->attempt;
    struct mpi_start *start = &attempt->mpi_start;
    bool in_program = false;
    for (int rank = attempt->first; rank < attempt->end; rank++) {
        struct worker *worker = &attempt->workers[rank];
        bool in_runtime = worker->link && page_get(attempt_page(attempt, rank)->starting_mpi);
        if (is_overdue(job, in_runtime && !excused, &worker->starting_mpi_since_ns))
            mark_overdue(job, rank);
        /* Reading a stack interrupts the program, and one machine has no network to doubt. */
        in_program |= worker->in_mpi && !worker->runtime_pid && job->seat.machines > 1;
    }
    if (is_overdue(job, in_program && !excused, &start->in_program_since_ns) &&
        !start->has_read_stacks) {
        start->has_read_stacks = true;
        stacks_read_all(job, on_stacks_read);
    }
}

static void describe_absence(const struct job *job, struct buffer *out) {
    int count = append_ranks(out, job->attempt.health.blamed, job->attempt.world);
    buffer_printf(
        out,
        " %s not called MPI_Init, in which the others wait; call it sooner on every rank, "
        "or raise that setting",
        count > 1 ? "have" : "has");
}

static void describe_network(const struct job *job, struct buffer *out) {
    append_ranks(out, job->attempt.health.blamed, job->attempt.world);
    buffer_puts(out, " could not connect to the others");
    hosting_describe_network(job, out);
    buffer_puts(out,
                "; let every machine reach every other on any TCP port, or name a network that "
                "allows it, for Open MPI in OMPI_MCA_btl_tcp_if_include");
}

static void give_up(struct job *job, void (*describe)(const struct job *, struct buffer *)) {
    struct attempt *attempt = &job->attempt;
    buffer_printf(&attempt->hang, "MPI has not started within cluster.join_timeout (%s): ",
                  duration_text(timeout_ns(job)).text);
    describe(job, &attempt->hang);
    job_announce(job, "%s", buffer_text(&attempt->hang));
    checkup_blame_each(job, EVENT_HUNG);
}

static void judge(struct job *job, bool excused) {
    struct attempt *attempt = &job->attempt;
    int waiting = 0, absent = 0, overdue = 0, gone = -1;
    for (int rank = 0; rank < attempt->world; rank++) {
        const struct worker *worker = &attempt->workers[rank];
        waiting += worker->in_mpi && !worker->exited;
        absent += !worker->began_mpi;
        overdue += worker->mpi_overdue;
        gone = gone < 0 && worker->exited && !worker->began_mpi ? rank : gone;
    }
    bool awaited = job->plan->wants_mpi && waiting > 0 && absent > 0;
    if (awaited && gone >= 0) {
        records_say(job, "warning", "rank %d exited without MPI_Init", gone);
        job_supervise(job, (struct event){.kind = EVENT_ABANDONED, .rank = gone});
        return;
    }
    if (!is_overdue(job, awaited && !excused, &attempt->mpi_start.absent_since_ns) &&
        (overdue == 0 || excused))
        return;
    for (int rank = 0; rank < attempt->world; rank++)
        attempt->health.blamed[rank] =
            awaited ? !attempt->workers[rank].began_mpi : attempt->workers[rank].mpi_overdue;
    give_up(job, awaited ? describe_absence : describe_network);
}

void mpi_start_check(struct job *job, bool excused) {
    if (!job->network)
        return;
    if (job->seat.places > 1)
        look_at_own_workers(job, excused);
    if (!job->following && supervisor_is_calm(&job->supervisor))
        judge(job, excused || job->attempt.excused_elsewhere > 0);
}
