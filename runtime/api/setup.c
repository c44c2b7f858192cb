/* What a program declares before accel_start: defaults, tensors and groups. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/api/managed.h"
#include "runtime/api/overrides.h"
#include "runtime/api/run.h"

static int find_runtime_setting(accel_run *run, const char *name, const char *call) {
    int id = setting_find_dotted(name ? name : "", &run->fault);
    if (id < 0)
        return run_refuse(run, "%s: %s", call, run->fault.text);
    if (id < FIRST_RUNTIME_SETTING)
        return run_refuse(run, "%s: %s is the launcher's setting", call, name);
    return id;
}

static int find_open_setting(accel_run *run, const char *name, const char *call) {
    int result = run_expect(run, RUN_OPENED, call);
    int id = result < 0 ? result : find_runtime_setting(run, name, call);
    if ((id == TRAINING_SHARD || id == TRAINING_SHARD_COPIES) && run->registry.has_owners)
        return run_refuse(run, "%s for %s must come before accel_owns", call, name);
    return id;
}

accel_result accel_default(accel_run *run, const char *name, const char *value) {
    int id = find_open_setting(run, name, __func__);
    if (id < 0)
        return id;
    if (settings_set(&run->settings, (enum setting_id)id, value ? value : "", LAYER_PROGRAM,
                     "the program's default", &run->fault) < 0)
        return run_record(run, ACCEL_ERROR_SETTINGS);
    return ACCEL_OK;
}

accel_result accel_pin(accel_run *run, const char *name, const char *value, const char *why) {
    int found = find_open_setting(run, name, __func__);
    if (found < 0)
        return found;
    struct settings *settings = &run->settings;
    enum setting_id id = (enum setting_id)found;
    enum setting_id chosen = settings_has(settings, id) ? id : setting_rival(id);
    bool was_chosen = settings->of[chosen].layer > LAYER_DEFAULT;
    struct citation before = settings_cite(settings, chosen);
    struct value old = settings->of[chosen].value;
    if (settings_set(settings, id, value ? value : "", LAYER_PINNED, "pinned by the program",
                     &run->fault) < 0)
        return run_record(run, ACCEL_ERROR_SETTINGS);
    const struct value *pinned = &settings->of[id].value;
    if (!was_chosen || (chosen == id && old.word == pinned->word &&
                        old.integer == pinned->integer && old.real == pinned->real))
        return ACCEL_OK;
    return run_record(run, fail_as(ACCEL_ERROR_SETTINGS, &run->fault,
                                   "%s, but the program needs %s = %s%s%.300s; remove that setting",
                                   before.text, setting_table[id].name, pinned->text,
                                   why ? ", because " : "", why ? why : ""));
}

const char *accel_setting(accel_run *run, const char *name) {
    if (run_expect(run, RUN_ANY, __func__) < 0)
        return NULL;
    int found = find_runtime_setting(run, name, __func__);
    if (found < 0)
        return NULL;
    enum setting_id id = (enum setting_id)found;
    const json_t *resolved = json_object_get(run->recipe.resolved, setting_table[id].name);
    if (resolved)
        return json_string_value(resolved);
    return settings_has(&run->settings, id) ? settings_text(&run->settings, id) : NULL;
}

bool accel_is_chosen(accel_run *run, const char *name) {
    int found =
        run_expect(run, RUN_ANY, __func__) < 0 ? -1 : find_runtime_setting(run, name, __func__);
    return found >= 0 && overrides_include(&run->settings, (enum setting_id)found);
}

uint64_t accel_seed(const accel_run *run) {
    return run ? settings_count(&run->settings, TRAINING_SEED) : 0;
}

static accel_tensor *registered(accel_run *run, int result, accel_tensor *tensor) {
    if (run_settle(run, result) < 0 || !tensor)
        return NULL;
    tensor->run = run;
    return tensor;
}

static int find_device(accel_run *run, const accel_tensor_spec *spec, struct device **device) {
    int result = 0;
    if (spec->device == ACCEL_CUDA && !run->gpu && spec->data)
        result = gpu_open(spec->data, run->options.stream, &run->gpu, &run->fault);
    if (result == ACCEL_ERROR_USAGE)
        fault_set(&run->fault, "\"%.255s\" is ACCEL_CUDA, but %s", spec->name ? spec->name : "",
                  run->fault.text);
    *device = spec->device == ACCEL_CUDA && run->gpu ? run->gpu : &host_device;
    return result;
}

static accel_tensor *add_tensor(accel_run *run, const accel_tensor_spec *given, bool is_parameter,
                                const char *call) {
    if (!run)
        return NULL;
    bool may_be_late = run->options.adopt && !is_parameter;
    if (run_expect(run, RUN_OPENED | (may_be_late ? RUN_UPDATING : 0), call) < 0)
        return NULL;
    accel_tensor_spec spec;
    accel_tensor *tensor = NULL;
    int result = read_sized(&spec, sizeof spec, given, "accel_tensor_spec", &run->fault);
    struct device *device = NULL;
    if (result == 0)
        result = find_device(run, &spec, &device);
    if (result == 0)
        result =
            registry_add_tensor(&run->registry, &spec, device, is_parameter, &tensor, &run->fault);
    if (result == 0 && run->state == RUN_UPDATING)
        result = run_weigh_new_state(run, tensor);
    return registered(run, result, tensor);
}

accel_tensor *accel_parameter(accel_run *run, const accel_tensor_spec *spec) {
    return add_tensor(run, spec, true, __func__);
}

accel_tensor *accel_state(accel_run *run, const accel_tensor_spec *spec) {
    return add_tensor(run, spec, false, __func__);
}

accel_tensor *accel_optimizer_state(accel_tensor *parameter, const accel_tensor_spec *spec) {
    if (!run_knows_owners(parameter, __func__))
        return NULL;
    accel_run *run = parameter->run;
    if (parameter->is_others) {
        run_refuse(run, "%s was called for \"%s\", which rank %d does not own", __func__,
                   parameter->name, run->link.rank);
        return NULL;
    }
    accel_tensor *state = add_tensor(run, spec, false, __func__);
    if (state && tensor_depends_on_dealing(state)) {
        run_refuse(
            run, "\"%s\" is an optimizer's, so it must be replicated and change only in the update",
            state->name);
        return NULL;
    }
    if (state)
        registry_attach(&run->registry, state, parameter);
    return state;
}

accel_result accel_describe_model(accel_run *run, const char *config) {
    int result = run_expect(run, RUN_OPENED, __func__);
    if (result < 0)
        return result;
    free(run->model_config);
    run->model_config = strdup(config);
    return run->model_config ? ACCEL_OK : run_record(run, fail_memory(&run->fault));
}

accel_result accel_move(accel_tensor *tensor, void *data) {
    if (!tensor)
        return ACCEL_ERROR_USAGE;
    bool finishing = tensor->run->requests & ACCEL_REQUEST_FINISH;
    int result = run_expect(
        tensor->run, finishing ? RUN_STEP_OPEN : RUN_UPDATING | RUN_IN_HOOKS | RUN_ENDED, __func__);
    if (result < 0)
        return result;
    if (tensor->bytes > 0 && (!data || !tensor->device->ops->holds(tensor->device, data)))
        return run_refuse(tensor->run, "\"%s\" cannot move off its device", tensor->name);
    tensor->data = data;
    return ACCEL_OK;
}

void accel_follow_rank_0(accel_tensor *tensor) {
    if (tensor && run_expect(tensor->run, RUN_OPENED, __func__) == 0)
        tensor->follows_rank_0 = true;
}

accel_result accel_depends_on(accel_run *run, const char *what, const char *value) {
    int result = run_expect(run, RUN_OPENED, __func__);
    if (result < 0)
        return result;
    run->environment = run->environment ? run->environment : json_object();
    if (json_object_set_new(run->environment, what, json_string(value)) < 0)
        return run_refuse(run, "%s needs two texts of UTF-8", __func__);
    return ACCEL_OK;
}

accel_result accel_ignore_in_names(accel_run *run, const char *part) {
    int result = run_expect(run, RUN_OPENED, __func__);
    if (result < 0)
        return result;
    run->ignored_parts = run->ignored_parts ? run->ignored_parts : json_object();
    if (!part || !*part || strchr(part, '.') ||
        json_object_set_new(run->ignored_parts, part, json_true()) < 0)
        return run_refuse(run, "%s needs a part of a name, in UTF-8 and without a dot", __func__);
    return ACCEL_OK;
}

accel_tensor *accel_state_bytes(accel_run *run, const accel_bytes_spec *given) {
    if (run_expect(run, RUN_OPENED, __func__) < 0)
        return NULL;
    accel_bytes_spec spec;
    accel_tensor *tensor = NULL;
    int result = read_sized(&spec, sizeof spec, given, "accel_bytes_spec", &run->fault);
    if (result == 0)
        result = registry_add_bytes(&run->registry, &spec, &tensor, &run->fault);
    return registered(run, result, tensor);
}

accel_result accel_group_factor(accel_run *run, uint32_t group, double factor) {
    int result = run_expect(run, RUN_OPENED, __func__);
    if (result < 0)
        return result;
    if (group >= ACCEL_MAX_GROUPS || !isfinite(factor) || factor < 0)
        return run_refuse(run, "%s needs a group below %d and a factor of 0 or more, not %u and %g",
                          __func__, ACCEL_MAX_GROUPS, group, factor);
    if (!run->group_factors) {
        run->group_factors = calloc(ACCEL_MAX_GROUPS, sizeof *run->group_factors);
        if (!run->group_factors)
            return run_record(run, fail_memory(&run->fault));
        for (size_t i = 0; i < ACCEL_MAX_GROUPS; i++)
            run->group_factors[i] = 1;
    }
    run->group_factors[group] = factor;
    return ACCEL_OK;
}
