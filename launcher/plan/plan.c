#include "launcher/plan/plan.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "config/base/number.h"
#include "launcher/base/support.h"

enum { BOTH_STREAMS = 3 };

/* The count is the machine's, as it is without tasks; but 1 can only mean one for each. */
static int divide_among_tasks(struct plan *plan, const char *asked, struct fault *fault) {
    const struct placement *placement = &plan->placement;
    int tasks = placement->local_tasks, most = devices_of_task(plan);
    if (plan->workers > 1 && (plan->workers % tasks != 0 || plan->workers / tasks > most))
        return fail(
            fault, "%s contradicts %s, which gives this machine %d task%s of %s%d worker%s each",
            asked,
            placement->starter == STARTED_BY_SRUN ? "SLURM_STEP_TASKS_PER_NODE"
                                                  : "OMPI_COMM_WORLD_LOCAL_SIZE",
            tasks, plural((uint64_t)tasks), most > 1 ? "up to " : "", most, plural((uint64_t)most));
    if (plan->workers == 0)
        plan->workers = placement->slurm.gpus_per_task > 0 || tasks == 1 ? most : 1;
    else if (plan->workers > 1)
        plan->workers /= tasks;
    return 0;
}

/* Turns the workers that were asked for into this launcher's. */
static int divide_workers(struct plan *plan, struct fault *fault) {
    const struct placement *placement = &plan->placement;
    struct citation asked = settings_cite(&plan->request->settings, LAUNCH_WORKERS);
    int nodes = placement->most_nodes - placement->spare_nodes;
    if (plan->request->workers_are_total) {
        if (placement->least_nodes != nodes || plan->workers % nodes != 0)
            return fail(fault,
                        "%s cannot be shared evenly among %s%d machines; give each its own with -n",
                        asked.text, placement->least_nodes != nodes ? "up to " : "", nodes);
        plan->workers /= nodes;
    }
    return placement->per_task ? divide_among_tasks(plan, asked.text, fault) : 0;
}

static int count_workers(struct plan *plan, struct fault *fault) {
    const struct settings *settings = &plan->request->settings;
    if (devices_find(plan, fault) < 0)
        return -1;
    if (plan->workers == 0) { /* A resize has given this launcher's own share. */
        plan->workers = (int)settings_count(settings, LAUNCH_WORKERS);
        if (divide_workers(plan, fault) < 0)
            return -1;
    }
    if (plan->workers == 0)
        plan->workers = (int)min_u64(max_u64((uint64_t)plan->gpus, 1), MOST_WORKERS);
    if (plan->gpus > 0 && plan->workers > plan->gpus)
        return fail(fault, "%s is more than the %d visible GPU%s; use fewer workers, or --cpu",
                    settings_cite(settings, LAUNCH_WORKERS).text, plan->gpus,
                    plural((uint64_t)plan->gpus));
    return devices_assign(plan, fault);
}

/* torchrun's "3" for every rank, or "0:1,2:3". With `ranks_only` it is a list such as "0,2". */
static int parse_streams(const char *text, const char *flag, bool ranks_only, int workers,
                         uint8_t *streams, struct fault *fault) {
    char *copy = format_text("%s", text), *rest = copy;
    bool valid = true;
    while (valid && rest) {
        char *mask_text = strsep(&rest, ","), *rank_text = strsep(&mask_text, ":");
        int64_t rank = 0, mask = BOTH_STREAMS;
        valid = number_parse_count(rank_text + strspn(rank_text, " "), &rank);
        if (!ranks_only && !strpbrk(text, ":,")) {
            valid = valid && rank <= BOTH_STREAMS;
            memset(streams, (int)rank, (size_t)workers);
            break;
        }
        valid = valid && (ranks_only ? !mask_text
                                     : mask_text && number_parse_count(mask_text, &mask) &&
                                           mask <= BOTH_STREAMS);
        if (valid && rank < workers)
            streams[rank] = (uint8_t)mask;
    }
    free(copy);
    if (valid)
        return 0;
    return fail(fault, "%s needs %s, not \"%.80s\"", flag,
                ranks_only ? "ranks such as 0,2" : "0 to 3, or pairs such as 0:1,1:3", text);
}

static int route_output(struct plan *plan, struct fault *fault) {
    const struct request *request = plan->request;
    size_t count = (size_t)plan->workers;
    bool filtered = request->shown_ranks && *request->shown_ranks;
    uint8_t *teed = allocate(count, 1), *shown = allocate(count, 1);
    plan->hidden = allocate(count, 1);
    int result = 0;
    if (request->redirects)
        result = parse_streams(request->redirects, "--redirects", false, plan->workers,
                               plan->hidden, fault);
    if (result == 0 && request->tee)
        result = parse_streams(request->tee, "--tee", false, plan->workers, teed, fault);
    if (result == 0 && filtered)
        result = parse_streams(request->shown_ranks, "--local-ranks-filter", true, plan->workers,
                               shown, fault);
    for (size_t rank = 0; rank < count; rank++) {
        plan->needs_logs |= plan->hidden[rank] || teed[rank];
        plan->hidden[rank] &= (uint8_t)~teed[rank];
        if (filtered && !shown[rank])
            plan->hidden[rank] = BOTH_STREAMS;
    }
    free(teed);
    free(shown);
    return result;
}

static int choose_mode(struct plan *plan, struct fault *fault) {
    int mode = settings_word(&plan->request->settings, LAUNCH_MODE);
    const char *path = plan->program->path.text;
    if (mode == MODE_AUTO || mode == MODE_MPI)
        plan->linked_mpi = program_linked_mpi(path);
    plan->wants_mpi = mode == MODE_MPI || plan->linked_mpi != NO_MPI;
    if (plan->linked_mpi == MPI_OF_CRAY && (plan->workers > 1 || plan->placement.most_nodes > 1))
        return fail(fault,
                    "%s links Cray MPICH, whose ranks only Cray's own starters can join; start it "
                    "without accel-launch, or build it with Open MPI or MPICH. If it never calls "
                    "MPI, set launch.mode = rendezvous",
                    path);
    return 0;
}

static int fill_in(struct plan *plan, struct fault *fault) {
    const struct request *request = plan->request;
    if (placement_make(&plan->placement, request, fault) < 0)
        return -1;
    if (placement_delegates(&plan->placement))
        return 0;
    if (count_workers(plan, fault) < 0 || choose_mode(plan, fault) < 0 ||
        devices_bind(plan, fault) < 0 || variables_choose(plan, fault) < 0)
        return -1;
    return route_output(plan, fault);
}

int plan_make(struct plan *plan, const struct request *request, const struct program *program,
              const char *runtime, struct fault *fault) {
    *plan = (struct plan){.request = request, .program = program, .runtime = runtime};
    return fill_in(plan, fault);
}

int plan_resize(struct plan *plan, const struct plan *old, int workers, struct fault *fault) {
    *plan = (struct plan){.request = old->request,
                          .program = old->program,
                          .runtime = old->runtime,
                          .workers = workers};
    return fill_in(plan, fault);
}

/* Each worker has two pipes, two logs, and first the pipes' other ends and then a link. An MPI
 * rank has a socket for PMI and one for PMIx as well, and a limit on the logs takes one more. */
uint64_t plan_open_files(const struct plan *plan, int workers) {
    uint64_t each = (plan->wants_mpi ? 8U : 6U) +
                    settings_has_number(&plan->request->settings, LAUNCH_LOG_LIMIT_MIB);
    return each * (uint64_t)workers + 48;
}

int plan_check_workers(const struct plan *plan, int workers, struct fault *fault) {
    struct rlimit files = {0};
    getrlimit(RLIMIT_NOFILE, &files);
    if (plan_open_files(plan, workers) > files.rlim_max)
        return fail(fault, "%d workers need %lu open files, but the hard limit (ulimit -Hn) is %lu",
                    workers, (unsigned long)plan_open_files(plan, workers),
                    (unsigned long)files.rlim_max);
    if (workers == plan->workers)
        return 0;
    if (workers > MOST_WORKERS)
        return fail(fault, "a machine has 1 to %d workers", MOST_WORKERS);
    if (plan->gpus > 0 && workers > plan->gpus)
        return fail(fault, "the job has only %d GPU%s", plan->gpus, plural((uint64_t)plan->gpus));
    if (plan->wants_mpi)
        return fail(fault, "the program uses MPI itself, so stop it and start it again");
    if (plan->placement.per_task)
        return fail(fault, "the job has several tasks on a machine, whose workers are fixed; start "
                           "it with one task per machine");
    return 0;
}

int plan_most_workers(const struct plan *plan) {
    struct fault fault;
    int most = plan->workers;
    for (int step = MOST_WORKERS; step > 0; step /= 2)
        if (plan_check_workers(plan, most + step, &fault) == 0)
            most += step;
    return most;
}

int plan_warning_signal(const struct plan *plan) {
    const struct settings *settings = &plan->request->settings;
    if (!plan->placement.slurm.in_job || settings_is(settings, SLURM_WARNING_SIGNAL, "off"))
        return 0;
    return settings_is(settings, SLURM_WARNING_SIGNAL, "USR1") ? SIGUSR1 : SIGUSR2;
}

void plan_free(struct plan *plan) {
    environment_free(&plan->shared);
    placement_free(&plan->placement);
    free(plan->hidden);
    free(plan->cards);
    free(plan->processors);
}
