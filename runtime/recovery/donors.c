#include "runtime/recovery/donors.h"

#include <string.h>

#include "runtime/protocol/result.h"
#include "runtime/recovery/capture.h"

static const struct members *members_of(const struct donors *donors) {
    return &donors->collective->channel->link->members;
}

static bool has_state(const struct donors *donors, int index) {
    return !donors->has_state || donors->has_state[index];
}

/* The first member that is to keep the shard, among those that have state or those that lack it. */
static int find_keeper(const struct donors *donors, int shard, bool with_state) {
    const struct members *members = members_of(donors);
    const struct registry *registry = donors->registry;
    if (shard == UNSHARDED) {
        for (int index = 0; index < members->count; index++)
            if (has_state(donors, index) == with_state)
                return index;
        return -1;
    }
    int owners[MOST_SHARD_COPIES];
    shard_owners(registry->topology, registry->copies, shard, owners);
    for (int copy = 0; copy < registry->copies; copy++)
        if (members_include(members, owners[copy]) &&
            has_state(donors, members_below(members, owners[copy])) == with_state)
            return members_below(members, owners[copy]);
    return -1;
}

int donors_find(const struct donors *donors, int shard) {
    return find_keeper(donors, shard, true);
}

static bool is_as_announced(const struct announced *own, const struct announced *theirs) {
    return strcmp(own->name, theirs->name) == 0 && own->is_opaque == theirs->is_opaque &&
           strcmp(layout_describe(&own->layout).text, layout_describe(&theirs->layout).text) == 0;
}

/* The order counts too, except within a shard, since the ranks must agree on it. */
static int make_room(const struct donors *donors, int shard, const struct buffer *list,
                     struct fault *fault) {
    const struct announced *theirs = (const struct announced *)list->data;
    size_t count = list->size / sizeof *theirs;
    for (size_t i = 0; i < count; i++)
        if (!registry_find(donors->registry, theirs[i].name) && !theirs[i].is_opaque)
            donors->adopt(donors->context, &theirs[i]);
    struct buffer registered = {0};
    transfer_announce(donors->registry, shard, &registered);
    const struct announced *own = (const struct announced *)registered.data;
    size_t own_count = registered.size / sizeof *own;
    const char *odd = own_count > count ? own[count].name : NULL;
    for (size_t i = count; i-- > 0;) {
        const accel_tensor *tensor = registry_find(donors->registry, theirs[i].name);
        if (shard == UNSHARDED ? i >= own_count || !is_as_announced(&own[i], &theirs[i])
                               : !tensor || tensor->bytes != theirs[i].bytes)
            odd = theirs[i].name;
    }
    int result = odd ? fail_as(ACCEL_ERROR_MISMATCH, fault,
                               "the replacement and its peers differ in what they register, first "
                               "at \"%s\"",
                               odd)
                     : 0;
    buffer_free(&registered);
    return result;
}

static int give_opaque(const struct donors *donors, const accel_tensor *tensor, int donor,
                       bool takes, struct fault *fault) {
    struct buffer bytes = {0};
    int result =
        members_of(donors)->index == donor ? tensor_append_bytes(tensor, &bytes, fault) : 0;
    if (result == 0)
        result = collective_broadcast(donors->collective, &bytes, donor, fault);
    if (result == 0 && takes) {
        buffer_append(donors->opaque, &(uint64_t){bytes.size}, sizeof(uint64_t));
        buffer_append(donors->opaque, bytes.data, bytes.size);
        result = donors->opaque->failed ? fail_memory(fault) : 0;
    }
    buffer_free(&bytes);
    return result;
}

static int give_shard(const struct donors *donors, int shard, struct fault *fault) {
    const struct registry *registry = donors->registry;
    int donor = donors_find(donors, shard), own = members_of(donors)->index;
    bool takes =
        !has_state(donors, own) && (shard == UNSHARDED || registry_owns_shard(registry, shard));
    struct buffer list = {0};
    if (own == donor)
        transfer_announce(registry, shard, &list);
    int result = collective_broadcast(donors->collective, &list, donor, fault);
    if (result == 0 && takes)
        result = make_room(donors, shard, &list, fault);
    const struct announced *tensors = (const struct announced *)list.data;
    for (size_t i = 0; result == 0 && i < list.size / sizeof *tensors; i++) {
        const accel_tensor *tensor = registry_find(registry, tensors[i].name);
        struct place place = {0};
        if (takes || own == donor)
            place = takes ? target_of(tensor) : source_of(tensor);
        result = tensors[i].is_opaque ? give_opaque(donors, tensor, donor, takes, fault)
                                      : transfer_tensor(donors->collective->channel, donor, place,
                                                        tensors[i].bytes, fault);
    }
    buffer_free(&list);
    return result;
}

int donors_give_state(const struct donors *donors, struct fault *fault) {
    const struct registry *registry = donors->registry;
    int shards = registry_is_sharded(registry) ? topology_workers(registry->topology) : 0;
    int result = 0;
    for (int shard = UNSHARDED; result == 0 && shard < shards; shard++)
        if (find_keeper(donors, shard, false) >= 0)
            result = give_shard(donors, shard, fault);
    return result;
}

int donors_load_opaque(const struct registry *registry, const struct buffer *opaque,
                       struct fault *fault) {
    char *next = opaque->data;
    int result = 0;
    for (size_t i = 0; result == 0 && i < registry->count; i++) {
        if (!tensor_is_opaque(registry->tensors[i]))
            continue;
        uint64_t size = 0;
        memcpy(&size, next, sizeof size);
        /* A copy is aligned and ends with a NUL, as what comes from a checkpoint does. */
        struct buffer bytes = {0};
        buffer_append(&bytes, next + sizeof size, size);
        result = bytes.failed ? fail_memory(fault)
                              : tensor_load_bytes(registry->tensors[i], &bytes, fault);
        buffer_free(&bytes);
        next += sizeof size + size;
    }
    return result;
}

int donors_share(const struct donors *donors, float *const *floats, struct fault *fault) {
    int result = 0;
    for (size_t i = 0; result == 0 && i < donors->registry->trainable_count; i++) {
        const accel_tensor *parameter = donors->registry->trainable[i];
        int donor = donors_find(donors, parameter->shard);
        struct place place = parameter->is_others ? target_of(parameter) : source_of(parameter);
        place.data = floats ? floats[i] : place.data;
        if (!parameter->is_others && members_of(donors)->index != donor)
            place = (struct place){0};
        result =
            transfer_tensor(donors->collective->channel, donor, place,
                            floats ? parameter->elements * sizeof(float) : parameter->bytes, fault);
    }
    return result;
}
