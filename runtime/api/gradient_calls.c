/* The calls by which a program gives its gradients, and reads their mean. */
#include "runtime/api/managed.h"
#include "runtime/api/run.h"

/* Holds after an error too, so that a backward pass that is under way has somewhere to write. */
static bool parameter_usable(accel_tensor *parameter, enum run_state state, const char *call) {
    if (!parameter)
        return false;
    accel_run *run = parameter->run;
    if (parameter->trainable && run->state == state)
        return true;
    if (run_expect(run, state, call) == 0)
        run_refuse(run, "%s was called for \"%s\", which has no gradient", call, parameter->name);
    return false;
}

void *accel_gradient(accel_tensor *parameter) {
    if (!parameter_usable(parameter, RUN_IN_BATCH, __func__))
        return NULL;
    accel_run *run = parameter->run;
    struct gradients *gradients = run->group.gradients;
    if (gradients->parts[parameter->gradient.index].is_final && run->result >= 0)
        run_refuse(run, "%s was called for \"%s\" after accel_gradient_ready", __func__,
                   parameter->name);
    return gradients_buffer(gradients, parameter);
}

/* A failure of the exchange waits for accel_add, so that no rescue begins inside a
 * backward pass. */
static void send_early(accel_run *run) {
    struct fault later;
    gradients_send(run->group.gradients, &later);
}

accel_result accel_gradient_ready(accel_tensor *parameter) {
    if (!parameter)
        return ACCEL_ERROR_USAGE;
    accel_run *run = parameter->run;
    if (!parameter_usable(parameter, RUN_IN_BATCH, __func__) || run->result < 0)
        return run_expect(run, RUN_IN_BATCH, __func__);
    gradients_finish_part(run->group.gradients, parameter, step_open_leaf(&run->step)->items == 0);
    send_early(run);
    return ACCEL_OK;
}

const float *accel_mean_gradient(accel_tensor *parameter) {
    if (!parameter_usable(parameter, RUN_UPDATING, __func__))
        return NULL;
    if (!parameter->is_others)
        return gradients_mean(parameter->run->group.gradients, parameter);
    run_refuse(parameter->run, "%s was called for \"%s\", which rank %d does not own", __func__,
               parameter->name, parameter->run->link.rank);
    return NULL;
}

bool accel_has_gradient(accel_tensor *parameter) {
    return parameter_usable(parameter, RUN_UPDATING, __func__) &&
           parameter->run->group.gradients->given[parameter->gradient.index];
}

int64_t accel_hand_over(accel_run *run, uint64_t first, uint64_t count, const void *const *values,
                        const uint8_t *types, float factor) {
    int result = run_expect(run, RUN_IN_BATCH, __func__);
    if (result < 0)
        return result;
    struct gradients *gradients = run->group.gradients;
    for (uint64_t i = 0; i < count; i++) {
        if (first + i >= run->registry.trainable_count || gradients->parts[first + i].is_final)
            return run_refuse(run, "a gradient was handed over twice in one micro-batch");
        gradients_take_part(gradients, run->registry.trainable[first + i],
                            (struct leaf_part){values[i], (accel_type)types[i], .factor = factor});
    }
    send_early(run);
    return (int64_t)gradients_first_sent(gradients);
}

bool accel_describe_gradient(accel_run *run, uint64_t *offsets, const uint8_t **given) {
    if (run_expect(run, RUN_STARTED, __func__) < 0)
        return false;
    const struct registry *registry = &run->registry;
    for (size_t i = 0; i < registry->trainable_count; i++)
        offsets[i] = registry->trainable[i]->is_others
                         ? ACCEL_NOT_IN_MEAN
                         : gradients_place_in_mean(run->group.gradients, registry->trainable[i]);
    offsets[registry->trainable_count] = run->group.gradients->plan.mean_floats;
    *given = run->group.gradients->given;
    return plan_has_rounds(&run->group.gradients->plan);
}

accel_result accel_lend_mean(accel_run *run, float *memory) {
    int result =
        run_expect(run, RUN_BETWEEN_STEPS | RUN_UPDATING | RUN_IN_HOOKS | RUN_IN_STEP, __func__);
    if (result < 0)
        return result;
    struct gradients *gradients = run->group.gradients;
    if (gradients->rounds && rounds_have_begun(gradients->rounds))
        return run_refuse(run, "the mean cannot move while it is being summed");
    gradients->reducer.mean = memory;
    run->lent_floats = gradients->plan.mean_floats;
    return ACCEL_OK;
}
