/* When the job's workers are MPI ranks: for the program's own sake, or because the runtime may need
 * MPI to reach other machines. In the second case a missing MPI is an error only once it does. */
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "launcher/job/state.h"
#include "launcher/nodes/nodes.h"
#include "launcher/system/mpi/parameters.h"
#include "runtime/protocol/protocol.h"

/* Open MPI aborts by itself when a peer dies. That rank may yet rescue, once the death is known. */
enum { TICKS_TO_LEARN_OF_DEATH = 5 };
/* Connecting every pair of ranks costs each a socket for every other. */
enum { MOST_RANKS_PRECONNECTED = 128 };

/* The parameters that the launcher suggests. Each gives way to any of the names in its row. */
enum parameter { INTERFACES, REACHABLE, FAMILY, PRECONNECT, YIELD, PARAMETER_COUNT };
static const char *const parameter_names[PARAMETER_COUNT][3] = {
    [INTERFACES] = {"btl_tcp_if_include", "btl_tcp_if_exclude"},
    [REACHABLE] = {"reachable"},
    [FAMILY] = {"btl_tcp_disable_family"},
    [PRECONNECT] = {"mpi_preconnect_all", "mpi_preconnect_mpi"},
    [YIELD] = {"mpi_yield_when_idle"}};

static bool is_set(const struct job *job, enum parameter parameter, struct buffer *where) {
    return mpi_parameter_is_set(&job->plan->shared, job->plan->program->path.text,
                                parameter_names[parameter], where);
}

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
    worker->began_mpi = true;
    if (job->following && job->plan->wants_mpi)
        follower_send_facts(job, rank);
    if (news != RANK_ABORTED)
        return;
    worker->mpi_abort_status = status & 0xff ? status & 0xff : EXIT_FAILURE;
    if (worker->link)
        return;
    /* Before the kill, since its peers abort too when their connections close. */
    job_event(job, (struct event){.kind = EVENT_ABANDONED, .rank = rank});
    attempt_signal(job, rank, SIGKILL);
}

void hosting_tick(struct job *job) {
    for (int rank = job->attempt.first; rank < job->attempt.end && !job->attempt.aborted; rank++) {
        struct worker *worker = &job->attempt.workers[rank];
        if (worker->mpi_abort_status && ++worker->ticks_since_mpi_abort == TICKS_TO_LEARN_OF_DEATH)
            attempt_signal(job, rank, SIGKILL);
    }
}

static struct mpi_calls calls_for(struct job *job) {
    return (struct mpi_calls){on_fence, on_news, job};
}

int hosting_open(struct job *job, struct fault *fault) {
    const struct plan *plan = job->plan;
    if (plan->placement.starter != STARTED_BY_HAND || plan->placement.slurm.in_step ||
        getenv("PMI_RANK") || getenv("PMI_PORT"))
        mpi_forget_outer_job();
    if (!plan->wants_mpi && plan->placement.most_nodes == 1)
        return 0;
    int result =
        mpi_host_start(&job->mpi, &job->loop, plan->request->hardware->host, calls_for(job), fault);
    /* Once and before the loop runs, since the files may be on a slow server. */
    for (enum parameter parameter = 0; result == 0 && parameter < PARAMETER_COUNT; parameter++)
        job->users_mpi_parameters |= (unsigned)is_set(job, parameter, NULL) << parameter;
    job->network =
        format_text("%s", result < 0 ? fault->text : installed_file(NETWORK_PLUGIN).text);
    return plan->wants_mpi && plan->linked_mpi != MPI_OF_MPICH ? result : 0;
}

int hosting_begin_attempt(struct job *job, struct fault *fault) {
    char name[64];
    snprintf(name, sizeof name, "accel-%" PRIx64 "-%d",
             job->seat.job_instance ? job->seat.job_instance : (uint64_t)getpid(),
             job->attempt_number);
    struct pmix_world world = {.name = name,
                               .counts = job->rank_counts ? job->rank_counts : &job->plan->workers,
                               .nodes = job->seat.places,
                               .node = job->seat.place};
    /* Behind a script or an interpreter the library is not known, so both protocols are offered. */
    if (job->plan->wants_mpi)
        job->mpi.pmi = pmi_open(&job->loop, &world, calls_for(job));
    return job->mpi.plugin ? mpi_host_begin_world(&job->mpi, world, fault) : 0;
}

/* Returns false, and does nothing, if the user or the site has set the parameter. */
static bool suggest(const struct job *job, struct environment *own, enum parameter parameter,
                    const char *value) {
    if (job->users_mpi_parameters >> parameter & 1)
        return false;
    char *variable = format_text("OMPI_MCA_%s", parameter_names[parameter][0]);
    environment_set(own, variable, value, "default");
    free(variable);
    return true;
}

/* Open MPI would try every interface but loopback. It hangs on one such as Docker's bridge, which
 * has the same address on every machine. */
static void suggest_network(const struct job *job, struct environment *own) {
    if (!job->interfaces.names[0] || !suggest(job, own, INTERFACES, job->interfaces.names))
        return;
    /* Open MPI 5 prefers an interface's IPv6 address, which may lead nowhere. Where that is needed,
     * its usual test of routes finds none between two launchers of one machine. */
    if (strchr(job->master, ':'))
        suggest(job, own, REACHABLE, "weighted");
    else
        suggest(job, own, FAMILY, "6");
}

static void suggest_parameters(const struct job *job, struct environment *own) {
    const struct plan *plan = job->plan;
    suggest_network(job, own);
    /* Open MPI would connect at a program's first message, where no deadline can tell a wait from
     * work.
     */
    if (plan->wants_mpi && job->seat.machines > 1 && job->seat.world <= MOST_RANKS_PRECONNECTED)
        suggest(job, own, PRECONNECT, "1");
    if (plan->workers > plan->request->hardware->cores)
        suggest(job, own, YIELD, "1");
}

int hosting_add_rank(struct job *job, int rank, struct environment *own, int *inherited_fd,
                     struct fault *fault) {
    environment_set(own, NETWORK_VARIABLE, job->network, "the plan");
    *inherited_fd = job->mpi.pmi ? pmi_add_rank(job->mpi.pmi, rank, own) : -1;
    if (job->mpi.pmi && *inherited_fd < 0)
        return fail(fault, "cannot make a socket for MPI: %s", strerror(errno));
    /* MPICH 5 will not choose by itself between the two protocols. */
    if (job->mpi.pmi && !environment_get(&job->plan->shared, "MPIR_CVAR_PMI_VERSION"))
        environment_set(own, "MPIR_CVAR_PMI_VERSION", "1", "default");
    if (!job->mpi.plugin)
        return 0;
    suggest_parameters(job, own);
    return mpi_host_add_rank(&job->mpi, rank, own, fault);
}

void hosting_describe_network(const struct job *job, struct buffer *out) {
    const char *host = job->plan->request->hardware->host;
    struct buffer choice = {0};
    if (job->plan->linked_mpi == MPI_OF_MPICH)
        buffer_puts(out, ". MPICH chooses its own network, by UCX_NET_DEVICES or FI_TCP_IFACE");
    else if (is_set(job, INTERFACES, &choice))
        buffer_printf(out, ". On %s, Open MPI's network is chosen by %s", host,
                      buffer_text(&choice));
    else if (job->interfaces.names[0])
        buffer_printf(out, ". On %s, Open MPI uses %s, where the launchers met", host,
                      job->interfaces.names);
    buffer_free(&choice);
}
