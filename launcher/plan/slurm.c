#include "launcher/plan/slurm.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "config/base/files.h"
#include "config/base/number.h"
#include "config/base/words.h"
#include "launcher/net/hostlist.h"

int count_variable(const char *name, int otherwise) {
    const char *text = getenv(name);
    int64_t count = 0;
    return text && number_parse_count(text, &count) && count <= INT32_MAX ? (int)count : otherwise;
}

/* A script submitted from inside a step inherits that step's variables. Its daemon, the nearest
 * ancestor titled "slurmstepd: [JOB.STEP]", knows better. */
static bool runs_in_batch_step(void) {
    bool found = false, batch = false;
    for (uint64_t pid = (uint64_t)getppid(); pid > 1 && !found;) {
        char folder[32];
        snprintf(folder, sizeof folder, "/proc/%d", (int)pid);
        struct buffer title = {0};
        file_read(path_join(folder, "cmdline").text, 4096, &title);
        found = starts_with(buffer_text(&title), "slurmstepd: [");
        batch = found && strstr(title.data, ".batch");
        buffer_free(&title);
        pid = file_figure(path_join(folder, "status").text, "\nPPid:", 0);
    }
    return batch;
}

/* Reads "2(x3),1" up to this task's node. Returns the number of tasks in all, or -1. */
static int64_t locate_task(struct slurm *slurm, const char *counts, int node) {
    int64_t total = 0;
    for (char *rest = NULL; *counts; counts = rest + (*rest == ',')) {
        int64_t tasks = strtoll(counts, &rest, 10), nodes = 1;
        if (starts_with(rest, "(x")) {
            nodes = strtoll(rest + 2, &rest, 10);
            rest += *rest == ')';
        }
        if (tasks < 1 || tasks > MOST_HOSTS || nodes < 1 || nodes > MOST_HOSTS ||
            total > MOST_HOSTS)
            return -1;
        if (node >= 0 && node < nodes) {
            slurm->position =
                (int)min_u64((uint64_t)(total + node * tasks), MOST_HOSTS) + slurm->local_rank;
            slurm->local_tasks = (int)tasks;
        }
        node = node < nodes ? -1 : node - (int)nodes;
        slurm->several_per_node |= tasks > 1;
        total += tasks * nodes;
    }
    return total;
}

int slurm_tasks_on(int node) {
    const char *counts = getenv("SLURM_STEP_TASKS_PER_NODE");
    struct slurm slurm = {0};
    locate_task(&slurm, counts ? counts : "1", node);
    return slurm.local_tasks;
}

double slurm_warning_lead_s(const struct settings *settings) {
    return 95 + settings_real(settings, SUPERVISOR_GRACE);
}

/* A step that is started from the shell of --pty inherits its variables, but not its terminal. */
static bool has_terminal(void) {
    int terminal = open("/dev/tty", O_RDONLY | O_CLOEXEC);
    return terminal >= 0 && close(terminal) == 0;
}

/* With --pty every task still runs the command, so a script gives each its launcher. An interactive
 * shell differs from a script in giving its commands process groups of their own. */
static bool runs_in_shell(void) {
    if (!getenv("SLURM_PTY_PORT") || count_variable("SLURM_PROCID", 0) != 0)
        return false;
    pid_t task = count_variable("SLURM_TASK_PID", 0);
    pid_t group = task > 0 ? getpgid(task) : -1;
    /* A container may hide the task's process. */
    return group >= 0 ? group != getpgrp() && has_terminal() : task == 0 || isatty(STDIN_FILENO);
}

/* Which of these is set depends on Slurm's version, and on whether srun or sbatch had the flag. */
static int read_gpus_per_task(void) {
    static const struct {
        const char *name, *label;
    } sources[] = {{"SLURMD_TRES_BIND", "per_task:"},
                   {"SLURM_TRES_BIND", "per_task:"},
                   {"SLURM_TRES_PER_TASK", "gpu"},
                   {"SLURM_GPUS_PER_TASK", ""}};
    for (size_t i = 0; i < COUNT_OF(sources); i++) {
        const char *text = getenv(sources[i].name);
        text = text ? strstr(text, sources[i].label) : NULL;
        if (!text)
            continue;
        /* The count comes last, after a model if one is named: "gpu:a100:2" or "gpu:a100=2". */
        const char *count = text + strcspn(text, ",+;");
        while (count > text && !strchr(":=", count[-1]))
            count--;
        long gpus = strtol(count, NULL, 10);
        if (gpus > 0 && gpus <= MOST_HOSTS)
            return (int)gpus;
    }
    return 0;
}

static int read_step(struct slurm *slurm, struct fault *fault) {
    const char *counts = getenv("SLURM_STEP_TASKS_PER_NODE"), *list = getenv("SLURM_STEP_NODELIST");
    int node = count_variable("SLURM_NODEID", 0);
    slurm->tasks = count_variable("SLURM_STEP_NUM_TASKS", 1);
    slurm->local_rank = (int)min_u64((uint64_t)count_variable("SLURM_LOCALID", 0), MOST_HOSTS);
    slurm->is_task = count_variable("SLURM_TASK_PID", 0) == getpid();
    slurm->in_shell = runs_in_shell();
    slurm->gpus_per_task = read_gpus_per_task();
    counts = counts ? counts : "1";
    if (locate_task(slurm, counts, node) != slurm->tasks || slurm->local_rank >= slurm->local_tasks)
        return fail(fault,
                    "SLURM_STEP_TASKS_PER_NODE=%.80s contradicts SLURM_STEP_NUM_TASKS=%d, "
                    "SLURM_NODEID=%d or SLURM_LOCALID=%d",
                    counts, slurm->tasks, node, slurm->local_rank);
    struct hostlist hosts = {0};
    int result = hostlist_expand(&hosts, list ? list : "", fault);
    if (result == 0 && hosts.count <= node)
        result = fail(fault, "it has %d hosts, but SLURM_NODEID is %d", hosts.count, node);
    slurm->hosts = hosts.count;
    snprintf(slurm->first_host, sizeof slurm->first_host, "%s", buffer_text(&hosts.names));
    buffer_free(&hosts.names);
    return result < 0 ? fail(fault, "SLURM_STEP_NODELIST: %s", fault->text) : 0;
}

int slurm_detect(struct slurm *slurm, struct fault *fault) {
    int job = count_variable("SLURM_JOB_ID", -1), task = count_variable("SLURM_ARRAY_TASK_ID", -1);
    *slurm = (struct slurm){.in_job = job >= 0};
    if (!slurm->in_job)
        return 0;
    /* An array's last task has the array's own id, which alone would name them all. */
    if (task >= 0)
        snprintf(slurm->job, sizeof slurm->job, "%d_%d", count_variable("SLURM_ARRAY_JOB_ID", job),
                 task);
    else
        snprintf(slurm->job, sizeof slurm->job, "%d", job);
    slurm->job_nodes = count_variable("SLURM_JOB_NUM_NODES", 1);
    /* salloc's shell has a step id beyond INT32_MAX. Under mpirun the step is that of its daemons.
     */
    slurm->step = count_variable("SLURM_STEP_ID", -1);
    slurm->in_step = slurm->step >= 0 && !getenv("OMPI_COMM_WORLD_SIZE") && !runs_in_batch_step();
    return slurm->in_step ? read_step(slurm, fault) : 0;
}
