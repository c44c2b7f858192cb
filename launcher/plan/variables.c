/* The plan's part about the workers' environment. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "launcher/base/support.h"
#include "launcher/net/token.h"
#include "launcher/plan/plan.h"
#include "launcher/plan/starter.h"
#include "runtime/protocol/protocol.h"

/* Given LOCAL_RANK, Accelerate wraps even a lone worker's model in DDP. A managed script has no
 * DDP, and its process group needs the variables. */
bool plan_has_ranks(const struct plan *plan) {
    const struct settings *settings = &plan->request->settings;
    return plan->workers > 1 || plan->placement.most_nodes > 1 || plan->wants_mpi ||
           settings_is(settings, LAUNCH_RANK_VARIABLES, "always") ||
           settings_word(settings, LAUNCH_MANAGED) == WORD_ON;
}

static void add_rank_variables(const struct plan *plan, int local,
                               const struct attempt_facts *facts, struct environment *own) {
    const struct settings *settings = &plan->request->settings;
    const struct placement *placement = &plan->placement;
    int rank = facts->first + local;
    struct local_place place = plan_local_place(plan, local);
    const struct {
        const char *name, *for_mpi;
        int value;
    } numbers[] = {
        {"RANK", "OMPI_COMM_WORLD_RANK", rank},
        {"WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", facts->world},
        {"LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", place.rank},
        {"LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", place.size},
        {"ROLE_RANK", NULL, rank},
        {"ROLE_WORLD_SIZE", NULL, facts->world},
        {"GROUP_RANK", NULL, facts->machine},
        {"GROUP_WORLD_SIZE", NULL, facts->machines},
        {"MASTER_PORT", NULL, facts->port},
    };
    for (size_t i = 0; i < COUNT_OF(numbers); i++) {
        environment_set_number(own, numbers[i].name, numbers[i].value);
        if (plan->wants_mpi && numbers[i].for_mpi)
            environment_set_number(own, numbers[i].for_mpi, numbers[i].value);
    }
    bool named = settings_has_number(settings, LAUNCH_MASTER_ADDR) &&
                 !placement->rendezvous_is_master && !facts->master_has_moved;
    environment_set(own, "MASTER_ADDR",
                    named ? settings_text(settings, LAUNCH_MASTER_ADDR) : facts->master,
                    "the plan");
}

void plan_rank_environment(const struct plan *plan, int local, const struct attempt_facts *facts,
                           struct environment *own) {
    if (plan_has_ranks(plan))
        add_rank_variables(plan, local, facts, own);
    environment_set_number(own, "TORCHELASTIC_RESTART_COUNT", facts->number);
    environment_set_number(
        own, "TORCHELASTIC_MAX_RESTARTS",
        (int64_t)settings_count(&plan->request->settings, SUPERVISOR_MAX_RESTARTS));
    if (plan->gpus > 0)
        environment_set_number(own, DEVICE_VARIABLE, plan_local_place(plan, local).device);
    char *link = format_text("%s:%d", facts->link_name, facts->first + local);
    environment_set(own, LINK_VARIABLE, link, "the plan");
    free(link);
}

static int add_user_variables(struct plan *plan, struct fault *fault) {
    const struct settings *settings = &plan->request->settings;
    struct environment ours = {0};
    plan_rank_environment(plan, 0, &(struct attempt_facts){.link_name = "", .master = ""}, &ours);
    int result = 0;
    for (size_t i = 0; result == 0 && i < settings->variable_count; i++) {
        const struct variable *variable = &settings->variables[i];
        if (environment_mentions(&ours, variable->name))
            result = fail(fault, "%s: the launcher sets %s itself; %s", variable->setting.origin,
                          variable->name,
                          strstr(variable->name, "MASTER")
                              ? "use launch.master_addr and launch.master_port"
                              : "remove it");
        environment_set(&plan->shared, variable->name, variable->setting.value.text,
                        variable->setting.origin);
    }
    environment_free(&ours);
    return result;
}

static void add_accelerates_variables(struct plan *plan) {
    const struct buffer *list = &plan->request->accelerate.variables;
    for (const char *name = buffer_text(list); *name;) {
        const char *value = name + strlen(name) + 1;
        environment_set(&plan->shared, name, value, "Accelerate");
        name = value + strlen(value) + 1;
    }
}

static void suggest(struct plan *plan, const char *name, const char *value) {
    if (!environment_get(&plan->shared, name))
        environment_set(&plan->shared, name, value, "default");
}

static void add_usual_variables(struct plan *plan) {
    const struct settings *settings = &plan->request->settings;
    const struct hardware *hardware = plan->request->hardware;
    /* For one worker too: a sum's bits may depend on the threads, so they must not follow -n. */
    suggest(plan, "OMP_NUM_THREADS", "1");
    suggest(plan, "PYTHONUNBUFFERED", "1");
    suggest(plan, "PYTHONFAULTHANDLER", "1");
    if (plan_has_ranks(plan)) { /* Lightning takes the second to mean that the rest are set */
        suggest(plan, "ROLE_NAME", "default");
        suggest(plan, "TORCHELASTIC_RUN_ID", "none");
    }
    suggest(plan, "TORCH_NCCL_ASYNC_ERROR_HANDLING", "1");
    if (plan->gpus > 0) /* so that an index means what it does to nvidia-smi */
        suggest(plan, "CUDA_DEVICE_ORDER", "PCI_BUS_ID");
    /* If inherited, the workers would wait for a store that nobody hosts. */
    environment_set(&plan->shared, "TORCHELASTIC_USE_AGENT_STORE", "False", "the plan");

    if (plan->cards->warning.text[0] && !hardware_gpu_list(hardware, settings))
        devices_name_sound_cards(plan);
    if (!settings_is(settings, LAUNCH_GPUS, "all"))
        environment_set(&plan->shared, "CUDA_VISIBLE_DEVICES",
                        hardware_gpu_list(hardware, settings), settings->of[LAUNCH_GPUS].origin);
    if (settings_is(settings, LAUNCH_GPUS, "none") ||
        (plan->gpus == 0 && !hardware->other_accelerator)) {
        /* Without these, each of Accelerate's CPU workers silently trains alone. */
        suggest(plan, "ACCELERATE_USE_CPU", "true");
        suggest(plan, "ACCELERATE_TORCH_DEVICE", "cpu");
    }
}

static void add_to_list(struct plan *plan, const char *name, const char *item) {
    const char *others = environment_get(&plan->shared, name);
    char *list = others && *others ? format_text("%s:%s", others, item) : format_text("%s", item);
    environment_set(&plan->shared, name, list, "launch.inject");
    free(list);
}

/* Through the environment, so that it also reaches a Python behind a wrapper script. */
static int load_manager(struct plan *plan, struct fault *fault) {
    struct path folder = installed_file(PYTHON_FOLDER);
    const char *origin = plan->request->settings.of[LAUNCH_MANAGED].origin;
    if (strchr(folder.text, ':'))
        return fail(fault, "%s: PYTHONPATH cannot name %s; install accel in a path without a colon",
                    origin, folder.text);
    struct path hook = path_join(folder.text, "sitecustomize.py");
    if (access(hook.text, R_OK) < 0)
        return fail(fault, "%s: cannot read %s: %s; install accel again", origin, hook.text,
                    strerror(errno));
    const char *others = environment_get(&plan->shared, "PYTHONPATH");
    char *path = others && *others ? format_text("%s:%s", folder.text, others)
                                   : format_text("%s", folder.text);
    environment_set(&plan->shared, "PYTHONPATH", path, origin);
    environment_set(&plan->shared, "ACCEL_PYTHON_HOOK", "1", origin);
    free(path);
    return 0;
}

int variables_choose(struct plan *plan, struct fault *fault) {
    if (add_user_variables(plan, fault) < 0)
        return -1;
    add_accelerates_variables(plan);
    add_usual_variables(plan);
    environment_set(&plan->shared, TOKEN_VARIABLE, NULL, "the plan");
    environment_set(&plan->shared, DELEGATED_VARIABLE, NULL, "the plan");
    if (plan->runtime) {
        add_to_list(plan, "LD_PRELOAD", plan->runtime);
        /* AddressSanitizer would refuse to start behind a preloaded library. */
        add_to_list(plan, "ASAN_OPTIONS", "verify_asan_link_order=0");
    }
    bool managed = settings_word(&plan->request->settings, LAUNCH_MANAGED) == WORD_ON;
    return managed ? load_manager(plan, fault) : 0;
}
