#include "runtime/gradients/budget.h"

#include <inttypes.h>

#include "config/base/number.h"
#include "runtime/protocol/result.h"

struct need {
    uint64_t bytes, dealing;
};

int budget_count(struct budget *budget, const struct exchange_plan *plan, struct group *group,
                 struct fault *fault) {
    const struct link *link = group->link;
    struct collective *collective = &group->collective;
    struct need own = {plan_bytes(plan), plan->of.dealing};
    buffer_append(collective_prepare(collective, (struct call){.kind = CALL_START}), &own,
                  sizeof own);
    *budget = (struct budget){plan, link, 0};
    int result = collective_all_gather(collective, fault);
    for (int rank = 0; result == 0 && rank < link->workers; rank++) {
        const struct need *theirs = collective_part(collective, rank, NULL);
        bool is_here = rank >= link->first_local && rank - link->first_local < link->local_workers;
        if (plan->of.on_gpu ? rank == link->rank : is_here)
            budget->bytes = min_u64(budget->bytes + theirs->bytes, INT64_MAX);
        if (theirs->dealing != own.dealing)
            result =
                fail_as(ACCEL_ERROR_MISMATCH, fault,
                        "ranks %d and %d would deal the micro-batches differently, since only one "
                        "has a process group or has initialised MPI; set training.dealing = ranges",
                        link->rank, rank);
    }
    return result;
}

int budget_check(const struct budget *budget, struct device *device, struct fault *fault) {
    const struct exchange_plan *plan = budget->plan;
    uint64_t available = device->ops->available(device);
    if (budget->bytes > available)
        return fail_as(ACCEL_ERROR_MEMORY, fault, "%s is available",
                       number_format_bytes(available).text);
    /* Such a program keeps a whole gradient of its own when it cannot hand the parts over early. */
    uint64_t leaves =
        sizeof(float) * plan->of.floats * (uint64_t)(plan->of.on_gpu ? 1 : plan->workers_here);
    if (plan->of.lends_mean && leaves > available - budget->bytes && plan->worker == 0)
        link_say(budget->link,
                 "the gradient's buffers leave %s free, and a backward pass that cannot hand its "
                 "gradients over early needs up to %s for them",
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
    fault_set(fault, "the gradient's buffers on this %s need %" PRIu64 " bytes (%s), but %s; %s",
              request->on_gpu ? "GPU" : "machine", budget->bytes,
              number_format_bytes(budget->bytes).text, fault->text, advice);
}
