#include "launcher/agent/hosting.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#include "launcher/agent/reporting.h"
#include "launcher/agent/signalling.h"
#include "launcher/agent/stacks.h"
#include "launcher/system/mpi/parameters.h"
#include "runtime/protocol/protocol.h"

/* Open MPI aborts by itself when a peer dies. That rank may yet rescue, once the death is known. */
enum { TICKS_TO_LEARN_OF_DEATH = TICKS_PER_S };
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

static bool is_set(const struct agent *agent, enum parameter parameter, struct buffer *where) {
    return mpi_parameter_is_set(&agent->plan->shared, agent->plan->program->path.text,
                                parameter_names[parameter], where);
}

static void on_fence(void *agent, const void *data, size_t size) {
    tell(agent, (struct message){.kind = MESSAGE_FENCE, .data = data, .size = size});
}

static void on_news(void *context, int rank, enum rank_news news, int status) {
    struct agent *agent = context;
    if (!attempt_has(&agent->attempt, rank))
        return;
    struct worker *worker = attempt_worker(&agent->attempt, rank);
    worker->facts.in_mpi = news != RANK_FINALISED;
    worker->facts.began_mpi = true;
    if (agent->plan->wants_mpi)
        tell_facts(agent, rank);
    if (news != RANK_ABORTED)
        return;
    worker->facts.mpi_abort_status = status & 0xff ? status & 0xff : EXIT_FAILURE;
    if (worker->link)
        return;
    /* Before the kill, since its peers abort too when their connections close. */
    tell_of_rank(agent, EVENT_ABANDONED, rank, 0, 0);
    worker_signal(&agent->attempt, rank, SIGKILL);
}

void hosting_tick(struct agent *agent) {
    struct attempt *attempt = &agent->attempt;
    for (int rank = attempt->first; rank < attempt->end && !attempt->aborted; rank++) {
        struct worker *worker = attempt_worker(attempt, rank);
        if (worker->facts.mpi_abort_status &&
            ++worker->ticks_since_mpi_abort == TICKS_TO_LEARN_OF_DEATH)
            worker_signal(attempt, rank, SIGKILL);
    }
}

int hosting_open(struct agent *agent, struct fault *fault) {
    const struct plan *plan = agent->plan;
    if (plan->placement.starter != STARTED_BY_HAND || plan->placement.slurm.in_step ||
        getenv("PMI_RANK") || getenv("PMI_PORT"))
        mpi_forget_outer_job();
    agent->mpi =
        mpi_host_open(agent->setup.services->loop, (struct mpi_calls){on_fence, on_news, agent});
    if (!plan->wants_mpi && plan->placement.most_nodes == 1)
        return 0;
    int result = mpi_host_start(agent->mpi, plan->request->hardware->host, fault);
    /* Once and before the loop runs, since the files may be on a slow server. */
    for (enum parameter parameter = 0; result == 0 && parameter < PARAMETER_COUNT; parameter++)
        agent->users_mpi_parameters |=
            (unsigned)is_set(agent, parameter,
                             parameter == INTERFACES ? &agent->network_choice : NULL)
            << parameter;
    agent->network =
        format_text("%s", result < 0 ? fault->text : installed_file(NETWORK_PLUGIN).text);
    return plan->wants_mpi && plan->linked_mpi != MPI_OF_MPICH ? result : 0;
}

/* A clause on which network MPI uses here and why, for when it cannot connect. */
static void tell_network(struct agent *agent) {
    const char *host = agent->plan->request->hardware->host,
               *interfaces = agent->attempt.start.interfaces.names;
    struct buffer text = {0};
    if (agent->plan->linked_mpi == MPI_OF_MPICH)
        buffer_puts(&text, ". MPICH chooses its own network, by UCX_NET_DEVICES or FI_TCP_IFACE");
    else if (agent->users_mpi_parameters >> INTERFACES & 1)
        buffer_printf(&text, ". On %s, Open MPI's network is chosen by %s", host,
                      buffer_text(&agent->network_choice));
    else if (*interfaces)
        buffer_printf(&text, ". On %s, Open MPI uses %s, where the launchers met", host,
                      interfaces);
    tell_text(agent, TEXT_NETWORK, agent->attempt.first, text.data, text.size);
    buffer_free(&text);
}

void hosting_begin_attempt(struct agent *agent, struct pmix_world *description,
                           struct mpi_world *world) {
    snprintf(world->name, sizeof world->name, "accel-%" PRIx64 "-%" PRIu64 "-%d",
             agent->instance ? agent->instance : (uint64_t)getpid(), agent->term,
             agent->attempt.number);
    description->name = world->name;
    /* Behind a script or an interpreter the library is not known, so both protocols are offered. */
    mpi_host_begin_world(agent->mpi, description, agent->plan->wants_mpi, world);
    if (agent->network && agent->attempt.start.place == 0)
        tell_network(agent);
}

/* Returns false, and does nothing, if the user or the site has set the parameter. */
static bool suggest(const struct agent *agent, struct environment *own, enum parameter parameter,
                    const char *value) {
    if (agent->users_mpi_parameters >> parameter & 1)
        return false;
    char *variable = format_text("OMPI_MCA_%s", parameter_names[parameter][0]);
    environment_set(own, variable, value, "default");
    free(variable);
    return true;
}

/* Open MPI would try every interface but loopback. It hangs on one such as Docker's bridge, which
 * has the same address on every machine. */
static void suggest_network(const struct agent *agent, struct environment *own) {
    if (!agent->attempt.start.interfaces.names[0] ||
        !suggest(agent, own, INTERFACES, agent->attempt.start.interfaces.names))
        return;
    /* Open MPI 5 prefers an interface's IPv6 address, which may lead nowhere. Where that is needed,
     * its usual test of routes finds none between two launchers of one machine. */
    if (strchr(agent->attempt.start.master, ':'))
        suggest(agent, own, REACHABLE, "weighted");
    else
        suggest(agent, own, FAMILY, "6");
}

static void suggest_parameters(const struct agent *agent, struct environment *own) {
    const struct plan *plan = agent->plan;
    suggest_network(agent, own);
    /* Open MPI would connect at a program's first message, where no deadline can tell a wait from
     * work.
     */
    if (plan->wants_mpi && agent->attempt.start.machines > 1 &&
        agent->attempt.start.world <= MOST_RANKS_PRECONNECTED)
        suggest(agent, own, PRECONNECT, "1");
    if (plan->workers > plan->request->hardware->cores)
        suggest(agent, own, YIELD, "1");
}

int hosting_add_rank(struct agent *agent, int rank, struct environment *own, int *inherited_fd,
                     struct fault *fault) {
    struct pmi_server *pmi = mpi_host_pmi(agent->mpi);
    environment_set(own, NETWORK_VARIABLE, agent->network, "the plan");
    *inherited_fd = pmi ? pmi_add_rank(pmi, rank, own) : -1;
    if (pmi && *inherited_fd < 0)
        return fail(fault, "cannot make a socket for MPI: %s", strerror(errno));
    /* MPICH 5 will not choose by itself between the two protocols. */
    if (pmi && !environment_get(&agent->plan->shared, "MPIR_CVAR_PMI_VERSION"))
        environment_set(own, "MPIR_CVAR_PMI_VERSION", "1", "default");
    if (agent->attempt.mpi_world.plugin)
        suggest_parameters(agent, own);
    return 0;
}

static void mark_overdue(struct agent *agent, int rank) {
    struct worker_facts *facts = &attempt_worker(&agent->attempt, rank)->facts;
    bool is_news = !facts->mpi_overdue;
    facts->mpi_overdue = true;
    if (is_news)
        tell_facts(agent, rank);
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
    struct agent *agent = context;
    struct attempt *attempt = &agent->attempt;
    for (int rank = attempt->first; rank < attempt->end; rank++)
        if (is_in_mpi_init(buffer_text(&attempt_worker(attempt, rank)->stack)))
            mark_overdue(agent, rank);
    stacks_forget(attempt);
}

/* The runtime says on its status page that it is starting MPI. Of a program that calls MPI_Init
 * itself, only the stack tells whether that call has returned. */
void hosting_check_start(struct agent *agent, bool excused) {
    struct attempt *attempt = &agent->attempt;
    int64_t now = agent_now(agent), timeout_ns = settings_ns(agent->settings, CLUSTER_JOIN_TIMEOUT);
    bool in_program = false;
    if (attempt->start.places == 1)
        return;
    for (int rank = attempt->first; rank < attempt->end; rank++) {
        struct worker *worker = attempt_worker(attempt, rank);
        bool in_runtime = worker->link && page_get(attempt_page(attempt, rank)->starting_mpi);
        if (has_waited(in_runtime && !excused, &worker->starting_mpi_since_ns, timeout_ns, now))
            mark_overdue(agent, rank);
        /* Reading a stack interrupts the program, and one machine has no network to doubt. */
        in_program |=
            worker->facts.in_mpi && !worker->facts.runtime_pid && attempt->start.machines > 1;
    }
    if (has_waited(in_program && !excused, &attempt->in_mpi_since_ns, timeout_ns, now) &&
        !attempt->has_read_mpi_stacks) {
        attempt->has_read_mpi_stacks = true;
        stacks_read_all(agent, on_stacks_read);
    }
}
