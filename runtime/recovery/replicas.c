#include "runtime/recovery/replicas.h"

#include "runtime/recovery/save_plan.h"

void replicas_note_start(const struct registry *registry) {
    for (size_t i = 0; i < registry->count; i++) {
        accel_tensor *tensor = registry->tensors[i];
        tensor->is_constant =
            tensor->is_parameter && !tensor->trainable && tensor_is_alike_everywhere(tensor);
        tensor->first_probe = tensor->is_constant ? tensor_probe(tensor) : 0;
    }
}

void replicas_look_alone(const struct registry *registry) {
    for (size_t i = 0; i < registry->count; i++) {
        accel_tensor *tensor = registry->tensors[i];
        tensor->is_constant = tensor->is_constant && tensor_probe(tensor) == tensor->first_probe;
    }
}

static const accel_tensor *first_difference(const struct registry *registry, const uint64_t *first,
                                            const uint64_t *other) {
    for (size_t i = 0; i < registry->count; i++)
        if (!registry->tensors[i]->is_sharded && *first++ != *other++)
            return registry->tensors[i];
    return NULL;
}

int replicas_compare(const struct registry *registry, struct collective *collective,
                     bool *has_warned, bool *are_equal, struct fault *fault) {
    const struct link *link = collective->channel->link;
    struct buffer *message = collective_prepare(collective, (struct call){.kind = CALL_SAVE});
    for (size_t i = 0; i < registry->count; i++)
        if (!registry->tensors[i]->is_sharded)
            buffer_append(message, &(uint64_t){tensor_probe(registry->tensors[i])},
                          sizeof(uint64_t));
    int result = collective_all_gather(collective, fault);
    if (result < 0)
        return result;
    const uint64_t *probes = collective_part(collective, 0, NULL);
    *are_equal = true;
    for (int rank = 1; *are_equal && rank < link->workers; rank++) {
        const accel_tensor *tensor =
            first_difference(registry, probes, collective_part(collective, rank, NULL));
        if (tensor && link->rank == 0 && !*has_warned)
            link_say(
                link,
                "\"%s\" is registered as replicated, but ranks 0 and %d hold different values; "
                "rank 0's are saved, and the result will depend on the workers",
                tensor->name, rank);
        *are_equal = !tensor;
    }
    *has_warned |= !*are_equal;
    for (size_t i = 0; i < registry->count; i++)
        if (!registry->tensors[i]->is_sharded)
            registry->tensors[i]->is_constant &= *probes++ == registry->tensors[i]->first_probe;
    return 0;
}
