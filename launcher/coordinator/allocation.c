#include "launcher/coordinator/allocation.h"

#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "config/base/clock.h"
#include "launcher/net/hostlist.h"
#include "launcher/plan/starter.h"

/* A line with the job's id for each. Slurm's own count includes those for the time limit, of which
 * a long run has many. */
#define REQUEUES_FILE "requeues"

/* A busy controller may leave one question unanswered. */
enum { MOST_TRIES = 3 };

static int count_requeues(const struct plan *plan, int folder) {
    if (folder < 0)
        return count_variable("SLURM_RESTART_COUNT", 0);
    struct buffer text = {0};
    int fd = openat(folder, REQUEUES_FILE, O_RDONLY | O_CLOEXEC), count = 0;
    if (fd >= 0)
        file_read_rest(fd, SIZE_MAX, &text);
    for (char *rest = text.data; rest;)
        count += strcmp(strsep(&rest, "\n"), plan->placement.slurm.job) == 0;
    close_fd(&fd);
    buffer_free(&text);
    return count;
}

void allocation_count_requeue(const struct plan *plan, int folder) {
    int fd = openat(folder, REQUEUES_FILE, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    if (fd >= 0)
        dprintf(fd, "%s\n", plan->placement.slurm.job);
    close_fd(&fd);
}

static bool describe_job(const struct plan *plan, int tries, struct slurm_job *job) {
    struct fault ignored;
    while (tries-- > 0)
        if (scontrol_describe(plan->placement.slurm.job, job, &ignored) == 0)
            return true;
    return false;
}

bool allocation_has_lost_script(const struct plan *plan) {
    return srun_is_gone(settings_ns(&plan->request->settings, CLUSTER_PEER_TIMEOUT));
}

struct allocation allocation_inspect(const struct plan *plan, int folder, bool has_doubts,
                                     bool insists) {
    struct allocation allocation = {.requeues = count_requeues(plan, folder),
                                    .has_lost_script =
                                        has_doubts && allocation_has_lost_script(plan)};
    const struct slurm_job *job = &allocation.job;
    /* A requeued job keeps its id, so a launcher that is left over must not touch it. */
    if (!describe_job(plan, insists ? MOST_TRIES : 1, &allocation.job))
        allocation.job = (struct slurm_job){.left_ns = NEVER};
    else if (!job->is_running || job->restarts > count_variable("SLURM_RESTART_COUNT", 0))
        allocation = (struct allocation){.job.left_ns = NEVER};
    return allocation;
}

bool allocation_can_requeue(const struct allocation *allocation, const struct plan *plan) {
    const struct settings *settings = &plan->request->settings;
    return allocation->job.can_requeue && settings_word(settings, SLURM_REQUEUE) == WORD_ON &&
           (uint64_t)allocation->requeues < settings_count(settings, SLURM_MAX_REQUEUES);
}

void allocation_list_unsound(const bool *sound, int node_ranks, struct buffer *out) {
    const char *list = getenv("SLURM_STEP_NODELIST");
    struct hostlist hosts = {0};
    struct fault ignored;
    hostlist_expand(&hosts, list ? list : "", &ignored);
    const char *name = buffer_text(&hosts.names);
    for (int node = 0, rank = 0; node < hosts.count; node++, name += strlen(name) + 1) {
        bool all_sound = true;
        for (int tasks = slurm_tasks_on(node); tasks > 0 && rank < node_ranks; tasks--)
            all_sound &= sound[rank++];
        if (!all_sound)
            buffer_printf(out, "%s%s", out->size > 0 ? "," : "", name);
    }
    buffer_free(&hosts.names);
}

void allocation_abandon(const struct plan *plan, int folder, bool was_stopped) {
    const char *job = plan->placement.slurm.job;
    struct allocation allocation = allocation_inspect(plan, folder, true, true);
    struct fault ignored; /* There is no console left to tell. */
    if (!allocation.has_lost_script)
        return;
    bool requeues = !was_stopped && allocation_can_requeue(&allocation, plan);
    if (requeues)
        allocation_count_requeue(plan, folder);
    if (!requeues || scontrol_requeue(job, plan->placement.slurm.first_host, &ignored) < 0)
        scontrol_cancel(job, &ignored);
}

void allocation_tell_verdict(int status) {
    const char *path = getenv(DELEGATED_VARIABLE);
    int fd = path ? open(path, O_WRONLY | O_CLOEXEC) : -1;
    if (fd >= 0)
        dprintf(fd, "status %d\n", status);
    close_fd(&fd);
}
