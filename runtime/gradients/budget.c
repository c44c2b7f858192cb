#include "runtime/gradients/budget.h"

#include <inttypes.h>

#include "config/base/number.h"
#include "runtime/protocol/result.h"

int budget_count(struct budget *budget, const struct exchange_plan *plan, struct group *group,
                 struct fault *fault) {
    const struct link *link = group->link;
    struct collective *collective = &group->collective;
    uint64_t own =
        plan_bytes(plan) - sizeof(float) * min_u64(plan->of.lent_floats, plan->mean_floats);
    buffer_append(collective_prepare(collective, (struct call){.kind = CALL_START}), &own,
                  sizeof own);
    *budget = (struct budget){plan, link, 0};
    int result = collective_all_gather(collective, fault);
    for (int rank = 0; result == 0 && rank < link->members.count; rank++) {
        const uint64_t *theirs = collective_part(collective, rank, NULL);
        bool is_here = rank >= link->members.first_local &&
                       rank - link->members.first_local < link->members.local_count;
        if (plan->of.on_gpu ? rank == link->members.index : is_here)
            budget->bytes = min_u64(budget->bytes + *theirs, INT64_MAX);
    }
    return result;
}

int budget_check(const struct budget *budget, struct device *device, struct fault *fault) {
    const struct exchange_plan *plan = budget->plan;
    uint64_t available = device->ops->available(device);
    if (budget->bytes > available)
        return fail_as(ACCEL_ERROR_MEMORY, fault, "%s is available",
                       number_format_bytes(available).text);
    /* Such a program may hold a whole gradient of its own: until the end of a backward pass that
     * cannot hand the parts over early, or as a copy of the mean in another type. */
    uint64_t leaves =
        sizeof(float) * plan->of.floats * (uint64_t)(plan->of.on_gpu ? 1 : plan->workers_here);
    if (plan->of.lends_mean && leaves > available - budget->bytes && plan->worker == 0 &&
        budget->link->members.group == 0)
        link_say(budget->link,
                 "the gradient's buffers leave %s free, and PyTorch's own gradients may need up to "
                 "%s; see accel-gradients(7)",
                 number_format_bytes(available - budget->bytes).text,
                 number_format_bytes(leaves).text);
    return 0;
}

void budget_explain(const struct budget *budget, struct fault *fault) {
    const struct plan_request *request = &budget->plan->of;
    const char *advice = "use fewer workers on a machine, or train fewer parameters";
    if (request->exact && !plan_has_rounds(budget->plan))
        advice = "dealing in rounds needs less (see training.dealing), and so does "
                 "training.reduction = fast";
    else if (request->on_gpu)
        advice = "train fewer parameters";
    bool could_shard = request->copies == 0 && topology_workers(request->topology) > 1;
    fault_set(fault, "the gradient's buffers on this %s need %" PRIu64 " bytes (%s), but %s; %s%s",
              request->on_gpu ? "GPU" : "machine", budget->bytes,
              number_format_bytes(budget->bytes).text, fault->text, advice,
              could_shard ? "; training.shard = optimizer saves memory too" : "");
}
