/* When the job's workers are MPI ranks: for the program's own sake, or because the runtime may need
 * MPI to reach other machines. In the second case a missing MPI is an error only once it does. */
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "launcher/job/state.h"
#include "launcher/nodes/nodes.h"
#include "runtime/protocol/protocol.h"

/* Open MPI aborts by itself when a peer dies. That rank may yet rescue, once the death is known. */
enum { TICKS_TO_LEARN_OF_DEATH = 5 };

static void on_fence(void *context, const void *data, size_t size) {
    struct job *job = context;
    if (job->seat.places == 1)
        mpi_host_finish_fence(&job->mpi, data, size);
    else if (job->coordinator)
        coordinator_take_fence(job, data, size);
    else
        follower_send_fence(job, data, size);
}

static void on_news(void *context, int rank, enum rank_news news, int status) {
    struct job *job = context;
    if (!attempt_has(&job->attempt, rank))
        return;
    struct worker *worker = &job->attempt.workers[rank];

    worker->in_mpi = news != RANK_FINALISED;
    if (news != RANK_ABORTED)
        return;
    worker->mpi_abort_status = status & 0xff ? status & 0xff : EXIT_FAILURE;
    if (!worker->link)
        attempt_signal(job, rank, SIGKILL);
}

void hosting_tick(struct job *job) {
    for (int rank = job->attempt.first; rank < job->attempt.end && !job->attempt.aborted; rank++) {
        struct worker *worker = &job->attempt.workers[rank];
        if (worker->mpi_abort_status && ++worker->ticks_since_mpi_abort == TICKS_TO_LEARN_OF_DEATH)
            attempt_signal(job, rank, SIGKILL);
    }
}

int hosting_open(struct job *job, struct fault *fault) {
    const struct plan *plan = job->plan;
    if (plan->placement.starter != STARTED_BY_HAND)
        mpi_forget_outer_job();
    if (!plan->wants_mpi && plan->placement.most_nodes == 1)
        return 0;
    int result = mpi_host_start(&job->mpi, &job->loop, plan->request->hardware->host,
                                (struct mpi_calls){on_fence, on_news, job}, fault);
    job->network =
        format_text("%s", result < 0 ? fault->text : installed_file(NETWORK_PLUGIN).text);
    return plan->wants_mpi ? result : 0;
}

int hosting_begin_attempt(struct job *job, struct fault *fault) {
    if (!job->mpi.plugin)
        return 0;
    char name[64];
    snprintf(name, sizeof name, "accel-%" PRIx64 "-%d",
             job->seat.job_instance ? job->seat.job_instance : (uint64_t)getpid(),
             job->attempt_number);
    struct pmix_world world = {.name = name,
                               .counts = job->rank_counts ? job->rank_counts : &job->plan->workers,
                               .nodes = job->seat.places,
                               .node = job->seat.place};
    return mpi_host_begin_world(&job->mpi, world, fault);
}

static void suggest(const struct job *job, struct environment *own, const char *name,
                    const char *value) {
    if (!environment_get(&job->plan->shared, name))
        environment_set(own, name, value, "default");
}

int hosting_add_rank(struct job *job, int rank, struct environment *own, struct fault *fault) {
    const struct plan *plan = job->plan;
    environment_set(own, NETWORK_VARIABLE, job->network, "the plan");
    if (!job->mpi.plugin)
        return 0;
    /* Open MPI leaves loopback out, though it may be all that these launchers have. */
    if (endpoint_is_loopback(&plan->placement.rendezvous) &&
        !environment_get(&plan->shared, "OMPI_MCA_btl_tcp_if_exclude"))
        suggest(job, own, "OMPI_MCA_btl_tcp_if_include", "lo");
    if (plan->workers > plan->request->hardware->cores)
        suggest(job, own, "OMPI_MCA_mpi_yield_when_idle", "1");
    return mpi_host_add_rank(&job->mpi, rank, own, fault);
}
