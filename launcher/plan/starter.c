#include "launcher/plan/starter.h"

#include <string.h>
#include <unistd.h>

#include "config/base/words.h"

#define add_words(words, ...) add_list(words, (const char *const[]){__VA_ARGS__, NULL})

static void add_list(struct buffer *words, const char *const *list) {
    for (; *list; list++)
        buffer_append(words, *list, strlen(*list) + 1);
}

/* Those that steer accel or bear on the result. ssh would leave them behind. */
static bool is_forwarded(const char *entry) {
    static const char *const prefixes[] = {
        "ACCEL_", "PET_",      "PATH=", "LD_LIBRARY_PATH=", "PYTHON", "OMP_",
        "MKL_",   "OPENBLAS_", "NCCL_", "CUBLAS_",          "TORCH_", "HF_HOME="};
    for (size_t i = 0; i < COUNT_OF(prefixes); i++)
        if (starts_with(entry, prefixes[i]))
            return true;
    return false;
}

static void add_mpirun(const struct placement *placement, struct buffer *words) {
    add_words(words, "mpirun", "--oversubscribe", "--bind-to", "none", "--map-by", "node", "--host",
              buffer_text(&placement->hosts), "-n");
    buffer_printf(words, "%d%c", placement->most_nodes, 0);
    if (geteuid() == 0)
        add_words(words, "--allow-run-as-root");
    /* By name only, so that the token stays out of the command line. */
    for (char **entry = environ; *entry; entry++)
        if (is_forwarded(*entry))
            buffer_printf(words, "-x%c%.*s%c", 0, (int)strcspn(*entry, "="), *entry, 0);
}

void starter_command(const struct plan *plan, struct buffer *words) {
    const char *cpus = getenv("SLURM_CPUS_PER_TASK");
    if (plan->placement.starter == TO_CALL_MPIRUN) {
        add_mpirun(&plan->placement, words);
    } else {
        add_words(words, "srun", "--mpi=none", "--kill-on-bad-exit=0", "--no-kill");
        buffer_printf(words, "--job-name=accel-%d%c", (int)getpid(), 0);
        int nodes = plan->placement.most_nodes +
                    (int)settings_count(&plan->request->settings, SLURM_SPARES);
        if (settings_has_number(&plan->request->settings, CLUSTER_NODES) && nodes > 1 &&
            nodes < plan->placement.slurm.job_nodes)
            buffer_printf(words, "--nodes=%d%c", nodes, 0);
        if (plan->placement.slurm.in_shell) /* whose step holds the job's CPUs and GPUs */
            add_words(words, "--overlap");
        if (cpus) /* srun does not inherit it */
            add_words(words, "--cpus-per-task", cpus);
    }
    add_words(words, installed_file("bin/accel-launch").text);
    add_list(words, (const char *const *)plan->request->argv + 1);
}
