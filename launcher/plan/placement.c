#include "launcher/plan/placement.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/files.h"
#include "config/base/number.h"
#include "config/base/words.h"
#include "launcher/base/support.h"
#include "launcher/net/hostlist.h"

enum { DEFAULT_PORT = 29500 };
/* Below the range that Linux hands out, and apart from torchrun's. */
enum { FIRST_STEP_PORT = 20000, STEP_PORT_RANGE = 9000, STEP_PORTS = 8 };

/* Leaves them 0 for `auto`. */
static int read_node_range(struct placement *placement, const struct settings *settings,
                           struct fault *fault) {
    if (!settings_has_number(settings, CLUSTER_NODES))
        return 0;
    char *text = format_text("%s", settings_text(settings, CLUSTER_NODES)), *second = text;
    const char *first = strsep(&second, ":");
    int64_t least = 0, most = 0;
    bool valid =
        number_parse_count(first, &least) && number_parse_count(second ? second : first, &most);
    free(text);
    if (!valid || least < 1 || least > most || most > MOST_HOSTS)
        return fail(fault, "%s must be N or MIN:MAX, from 1 to %d",
                    settings_cite(settings, CLUSTER_NODES).text, MOST_HOSTS);
    placement->least_nodes = (int)least;
    placement->most_nodes = (int)most;
    return 0;
}

static int adopt_count(struct placement *placement, const struct settings *settings, int count,
                       const char *source, struct fault *fault) {
    if (placement->most_nodes > 0 &&
        (count < placement->least_nodes || count > placement->most_nodes))
        return fail(fault, "%s contradicts %s, which gives %d",
                    settings_cite(settings, CLUSTER_NODES).text, source, count);
    placement->least_nodes = placement->most_nodes > 0 ? placement->least_nodes : count;
    placement->most_nodes = count;
    return 0;
}

static int adopt_rank(struct placement *placement, const struct settings *settings, int rank,
                      const char *source, struct fault *fault) {
    if (placement->node_rank != ANY_NODE_RANK && placement->node_rank != rank)
        return fail(fault, "%s contradicts %s, which gives %d; leave it out",
                    settings_cite(settings, CLUSTER_NODE_RANK).text, source, rank);
    placement->node_rank = rank;
    return 0;
}

static int place_under_mpirun(struct placement *placement, const struct settings *settings,
                              struct fault *fault) {
    placement->starter = STARTED_BY_MPIRUN;
    placement->local_rank = count_variable("OMPI_COMM_WORLD_LOCAL_RANK", 0);
    placement->local_tasks = count_variable("OMPI_COMM_WORLD_LOCAL_SIZE", 1);
    placement->per_task = placement->local_tasks > 1;
    const char *name = getenv("PMIX_NAMESPACE");
    if (placement->local_tasks == count_variable("OMPI_COMM_WORLD_SIZE", 1))
        snprintf(placement->rendezvous.host, sizeof placement->rendezvous.host, "127.0.0.1");
    snprintf(placement->job_id, sizeof placement->job_id, "mpirun %.100s", name ? name : "");
    int size = (int)min_u64((uint64_t)count_variable("OMPI_COMM_WORLD_SIZE", 1), MOST_HOSTS);
    if (adopt_count(placement, settings, size, "OMPI_COMM_WORLD_SIZE", fault) < 0)
        return -1;
    return adopt_rank(placement, settings, count_variable("OMPI_COMM_WORLD_RANK", 0),
                      "OMPI_COMM_WORLD_RANK", fault);
}

static int place_under_srun(struct placement *placement, const struct settings *settings,
                            struct fault *fault) {
    const struct slurm *slurm = &placement->slurm;
    placement->starter = STARTED_BY_SRUN;
    placement->per_task = slurm->several_per_node;
    placement->local_rank = slurm->local_rank;
    placement->local_tasks = slurm->local_tasks;
    snprintf(placement->job_id, sizeof placement->job_id, "slurm %s.%d", slurm->job, slurm->step);
    snprintf(placement->rendezvous.host, sizeof placement->rendezvous.host, "%s",
             slurm->local_tasks == slurm->tasks ? "127.0.0.1" : slurm->first_host);
    uint64_t spread = (uint64_t)count_variable("SLURM_JOB_ID", 0) * 83 + (uint64_t)slurm->step;
    placement->rendezvous.port = FIRST_STEP_PORT + (int)(spread * STEP_PORTS % STEP_PORT_RANGE);
    placement->ports = STEP_PORTS;
    int spares = placement->most_nodes > 0 && slurm->hosts > placement->most_nodes
                     ? slurm->hosts - placement->most_nodes
                     : 0;
    if (spares > (int)settings_count(settings, SLURM_SPARES))
        spares = 0;
    if (adopt_count(placement, settings, slurm->hosts - spares, "SLURM_STEP_NODELIST", fault) < 0)
        return -1;
    /* From here on they count launchers. */
    placement->least_nodes = (int)((int64_t)placement->least_nodes * slurm->tasks / slurm->hosts);
    placement->most_nodes = slurm->tasks;
    placement->spare_nodes = (int)((int64_t)spares * slurm->tasks / slurm->hosts);
    return adopt_rank(placement, settings, slurm->position, "SLURM_NODEID", fault);
}

static int place_on_hosts(struct placement *placement, const struct settings *settings,
                          struct fault *fault) {
    const char *text = settings_text(settings, CLUSTER_HOSTS);
    struct hostlist hosts = {0};
    int result = strchr(text, '/') ? hostlist_read(&hosts, text, fault)
                                   : hostlist_expand(&hosts, text, fault);
    if (result == 0 && hosts.count == 0)
        result = fail(fault, "it names no host");
    for (size_t i = 0; i + 1 < hosts.names.size; i++)
        if (hosts.names.data[i] == '\0')
            hosts.names.data[i] = ',';
    placement->hosts = hosts.names;
    placement->starter = TO_CALL_MPIRUN;
    if (result < 0)
        return fail(fault, "%s: %s", settings_cite(settings, CLUSTER_HOSTS).text, fault->text);
    return adopt_count(placement, settings, hosts.count, "cluster.hosts", fault);
}

/* torchrun and Accelerate meet at the master's address and port. */
static int find_rendezvous(struct placement *placement, const struct settings *settings,
                           struct fault *fault) {
    enum setting_id id = CLUSTER_RENDEZVOUS;
    int port = DEFAULT_PORT;
    if (!settings_has(settings, id)) {
        id = LAUNCH_MASTER_ADDR;
        if (!settings_has_number(settings, id))
            return placement->starter != STARTED_BY_HAND
                       ? 0
                       : fail(fault,
                              "%s needs --rendezvous HOST:PORT, where HOST is one of the nodes",
                              settings_cite(settings, CLUSTER_NODES).text);
        if (settings_has_number(settings, LAUNCH_MASTER_PORT))
            port = (int)settings_count(settings, LAUNCH_MASTER_PORT);
        placement->rendezvous_is_master = true;
    }
    placement->ports = 1;
    if (endpoint_parse(settings_text(settings, id), port, &placement->rendezvous, fault) < 0)
        return fail(fault, "%s: %s", settings->of[id].origin, fault->text);
    return 0;
}

/* Whether the step's tasks are the launchers of one job. Those that srun itself starts on one
 * machine stay so under --standalone, since apart they could only be copies of each other. */
static bool joins_step(const struct slurm *slurm, bool standalone, bool meets_by_hand) {
    if (!slurm->in_step)
        return false;
    /* One-task steps may each start one node of a job that meets by hand. */
    if (slurm->tasks == 1)
        return !meets_by_hand;
    return !slurm->in_shell && (!standalone || (slurm->is_task && slurm->hosts == 1));
}

/* The machines over which a launcher that runs once would have to spread the job. */
static int allocated_machines(const struct slurm *slurm) {
    return !slurm->in_step ? slurm->job_nodes : slurm->in_shell ? slurm->hosts : 1;
}

/* MPICH's mpiexec and its relatives start several copies, and say nowhere where the first runs.
 * `srun --mpi=pmi2` sets PMI_SIZE too, but to the number of its own tasks. */
static bool is_one_of_pmi_copies(const struct slurm *slurm) {
    int size = count_variable("PMI_SIZE", 0);
    bool by_hydra = getenv("MPI_LOCALNRANKS"),
         as_step = size == count_variable("SLURM_STEP_NUM_TASKS", -1);
    if (size == 0) /* With -pmi-port, Hydra tells the size only to those who ask. */
        return by_hydra && getenv("PMI_PORT");
    return size > 1 && !(as_step && (!by_hydra || (slurm->in_step && !slurm->in_shell)));
}

static int choose_starter(struct placement *placement, const struct request *request,
                          struct fault *fault) {
    const struct settings *settings = &request->settings;
    const struct slurm *slurm = &placement->slurm;
    bool meets_by_hand = settings_has(settings, CLUSTER_RENDEZVOUS) || placement->most_nodes > 0;
    if (getenv("OMPI_COMM_WORLD_SIZE"))
        return place_under_mpirun(placement, settings, fault);
    bool by_pmi = is_one_of_pmi_copies(slurm);
    if (by_pmi && placement->most_nodes <= 1 && !request->standalone)
        return fail(fault,
                    "this launcher was started by the mpiexec of MPICH, Intel MPI or a relative "
                    "(%s is set), whose copies would each train alone; leave mpiexec out, or start "
                    "one copy per machine and give --nodes and --rendezvous",
                    getenv("PMI_SIZE") ? "PMI_SIZE" : "PMI_PORT");
    if (settings_has(settings, CLUSTER_HOSTS))
        return place_on_hosts(placement, settings, fault);
    if (!by_pmi && joins_step(slurm, request->standalone, meets_by_hand))
        return place_under_srun(placement, settings, fault);
    placement->ignores_other_tasks =
        request->standalone && (by_pmi || (slurm->tasks > 1 && !slurm->in_shell));
    if (!by_pmi && allocated_machines(slurm) > 1 &&
        (placement->most_nodes != 1 ||
         (!request->standalone && settings_count(settings, SLURM_SPARES) > 0)) &&
        placement->node_rank == ANY_NODE_RANK && !settings_has(settings, CLUSTER_RENDEZVOUS)) {
        placement->starter = TO_CALL_SRUN;
        return 0;
    }
    if (placement->most_nodes == 0 && meets_by_hand)
        return fail(fault, "%s needs --nodes", settings_cite(settings, CLUSTER_RENDEZVOUS).text);
    return 0;
}

static int check_mpirun(const struct placement *placement, const struct request *request,
                        struct fault *fault) {
    if (placement->starter != TO_CALL_MPIRUN && placement->starter != STARTED_BY_MPIRUN)
        return 0;
    if (placement->least_nodes < placement->most_nodes)
        return fail(fault,
                    "%s cannot hold, since mpirun ends a job that loses a machine; start each node "
                    "by hand, or use Slurm",
                    settings_cite(&request->settings, CLUSTER_NODES).text);
    for (int i = 1; placement->starter == TO_CALL_MPIRUN && i < request->argc; i++)
        if (strcmp(request->argv[i], ":") == 0)
            return fail(fault, "mpirun would take the argument \":\" for the start of a second "
                               "program; put the command in a script");
    return 0;
}

/* An interpreter's name says little about a job, and its script's says more. */
static const char *name_of_job(const struct request *request) {
    const char *name = path_last_part(request->argv[request->program_at]),
               *next = request->argv[request->program_at + 1];
    bool interprets =
        starts_with(name, "python") || strcmp(name, "sh") == 0 || strcmp(name, "bash") == 0;
    return interprets && next && *next != '-' ? path_last_part(next) : name;
}

int placement_make(struct placement *placement, const struct request *request,
                   struct fault *fault) {
    const struct settings *settings = &request->settings;
    *placement =
        (struct placement){.node_rank = settings_has_number(settings, CLUSTER_NODE_RANK)
                                            ? (int)settings_count(settings, CLUSTER_NODE_RANK)
                                            : ANY_NODE_RANK};
    const char *id = settings_text(settings, CLUSTER_JOB_ID);
    snprintf(placement->job_id, sizeof placement->job_id, "%.70s%s%.50s", name_of_job(request),
             id ? " " : "", id ? id : "");
    if (read_node_range(placement, settings, fault) < 0 ||
        slurm_detect(&placement->slurm, fault) < 0 ||
        choose_starter(placement, request, fault) < 0 ||
        check_mpirun(placement, request, fault) < 0)
        return -1;
    if (placement->most_nodes == 0)
        placement->least_nodes = placement->most_nodes = 1;
    if (placement->node_rank >= placement->most_nodes)
        return fail(fault, "%s, but the job has %d node%s; see --nodes",
                    settings_cite(settings, CLUSTER_NODE_RANK).text, placement->most_nodes,
                    plural((uint64_t)placement->most_nodes));
    return placement->most_nodes > 1 ? find_rendezvous(placement, settings, fault) : 0;
}

int placement_count_nodes(const struct settings *settings, struct fault *fault) {
    struct placement placement = {0};
    bool sound = read_node_range(&placement, settings, fault) == 0 &&
                 (!settings_has(settings, CLUSTER_RENDEZVOUS) ||
                  find_rendezvous(&placement, settings, fault) == 0) &&
                 (!settings_has(settings, CLUSTER_HOSTS) ||
                  place_on_hosts(&placement, settings, fault) == 0);
    placement_free(&placement);
    return sound ? placement.most_nodes + (placement.most_nodes == 0) : -1;
}

void placement_warn(const struct placement *placement) {
    int task = count_variable("PMI_RANK", placement->slurm.position);
    if (placement->ignores_other_tasks && task == 0)
        complain("with --standalone, each task that starts a launcher has a job of its own; leave "
                 "it out if the tasks are to train together");
}

void placement_free(struct placement *placement) {
    buffer_free(&placement->hosts);
}
