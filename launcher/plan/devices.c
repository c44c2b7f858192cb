/* The plan's part about GPUs and processors. */
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/thread.h"
#include "launcher/base/support.h"
#include "launcher/plan/plan.h"
#include "launcher/system/gpu/plugin/plugin.h"

struct local_place plan_local_place(const struct plan *plan, int local) {
    const struct placement *placement = &plan->placement;
    /* A task with several GPUs of its own counts from 0, so that LOCAL_RANK names a device. */
    bool among_tasks = placement->per_task && !(plan->isolated && plan->workers > 1);
    return (struct local_place){.rank = (among_tasks ? placement->local_rank * plan->workers : 0) +
                                        local,
                                .size = (among_tasks ? placement->local_tasks : 1) * plan->workers,
                                .device = plan->first_gpu + local};
}

int devices_find(struct plan *plan, struct fault *fault) {
    plan->cards = allocate(1, sizeof *plan->cards);
    if (hardware_find_gpus(plan->request->hardware, &plan->request->settings, plan->cards, fault) <
        0)
        return -1;
    plan->gpus = plan->cards->count;
    return 0;
}

/* Whether Slurm shows this task only the GPUs that are its own. */
static bool sees_only_own(const struct plan *plan) {
    return plan->gpus <= plan->placement.slurm.gpus_per_task || plan->gpus == 1;
}

int devices_of_task(const struct plan *plan) {
    int granted = plan->placement.slurm.gpus_per_task;
    int share = sees_only_own(plan) ? plan->gpus : plan->gpus / plan->placement.local_tasks;
    return share < 1 ? 1 : granted > 0 && granted < share ? granted : share;
}

int devices_assign(struct plan *plan, struct fault *fault) {
    const struct placement *placement = &plan->placement;
    if (!placement->per_task || plan->gpus == 0)
        return 0;
    if (plan->gpus >= placement->local_tasks * plan->workers)
        plan->first_gpu = placement->local_rank * plan->workers;
    else if (sees_only_own(plan))
        plan->isolated = true;
    else
        return fail(
            fault, "this machine's %d tasks are more than its %d visible GPUs; use fewer, or --cpu",
            placement->local_tasks, plan->gpus);
    return 0;
}

struct binding {
    struct plan *plan;
    struct fault *fault;
    int result;
};

static void *choose_processors(void *argument) {
    struct binding *binding = argument;
    struct plan *plan = binding->plan;
    void *library = dlopen(installed_file(BINDING_PLUGIN).text, RTLD_NOW);
    const struct binding_plugin *plugin = library ? dlsym(library, "accel_binding_plugin") : NULL;
    if (!plugin || !plugin->choose(plan->gpus > 0 ? plan->cards->list + plan->first_gpu : NULL,
                                   plan->workers, plan->processors))
        binding->result = fail(binding->fault, "%s, but %s",
                               settings_cite(&plan->request->settings, LAUNCH_BIND).text,
                               plugin ? "hwloc cannot read this machine's layout" : dlerror());
    return NULL;
}

int devices_bind(struct plan *plan, struct fault *fault) {
    if (settings_word(&plan->request->settings, LAUNCH_BIND) == WORD_OFF)
        return 0;
    plan->processors = allocate((size_t)plan->workers, sizeof *plan->processors);
    struct binding binding = {plan, fault, 0};
    thread_call(choose_processors, &binding); /* hwloc's plug-ins may load CUDA or OpenCL */
    return binding.result;
}

static void warn_of_tasks(const struct plan *plan) {
    int tasks = plan->placement.local_tasks, most = devices_of_task(plan);
    if (plan->isolated && plan->workers == 1)
        complain(
            "each task sees only its own GPU, as device 0, so a script's "
            "set_device(LOCAL_RANK) fails above local rank 0, and NCCL may be slow or fail "
            "between tasks; ask for GPUs with --gres or --gpus-per-node, not per task, or have "
            "the script use ACCEL_DEVICE");
    else if (plan->isolated)
        complain("each task sees only its own %d GPUs, so LOCAL_RANK counts from 0 in each, and "
                 "NCCL may be slow or fail between tasks; ask for GPUs with --gres or "
                 "--gpus-per-node, not per task",
                 plan->gpus);
    if (plan->workers < most && plan->placement.starter == STARTED_BY_SRUN)
        complain("this machine's %d tasks start %d worker%s each, which leaves GPUs idle; -n %d "
                 "would use them",
                 tasks, plan->workers, plural((uint64_t)plan->workers), tasks * most);
}

void devices_warn(const struct plan *plan) {
    if (plan->cards && plan->cards->warning.text[0])
        complain("%s", plan->cards->warning.text);
    if (plan->placement.per_task && plan->placement.local_rank == 0)
        warn_of_tasks(plan);
    for (int local = 0; plan->processors && local < plan->workers; local++)
        if (CPU_COUNT(&plan->processors[local]) == 0)
            complain(
                "local rank %d is not bound: none of this job's CPUs is known to be near its GPU",
                local);
}

void devices_name_sound_cards(struct plan *plan) {
    struct buffer list = {0};
    for (int i = 0; i < plan->gpus; i++)
        buffer_printf(&list, "%s%s", i ? "," : "", plan->cards->list[i].uuid);
    environment_set(&plan->shared, "CUDA_VISIBLE_DEVICES", buffer_text(&list), "the plan");
    buffer_free(&list);
}
