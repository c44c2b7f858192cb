#include "runtime/recovery/collect.h"

#include <stdio.h>
#include <stdlib.h>

#include "runtime/protocol/result.h"
#include "runtime/recovery/capture.h"
#include "runtime/recovery/transfer.h"

/* `part` is NULL on the other ranks. */
static int collect_tensor(struct channel *channel, const accel_tensor *tensor,
                          struct snapshot *snapshot, struct part *part, struct fault *fault) {
    struct buffer own = {0};
    struct gathered all = {0};
    int result = tensor_append_bytes(tensor, &own, fault);
    if (result == 0 && part && !gathered_init(&all, channel->link->workers))
        result = fail_memory(fault);
    if (result == 0)
        result = channel->ops->gather(channel, own.data, own.size, part ? &all : NULL, fault);
    for (int rank = 0; result == 0 && part && rank < channel->link->workers; rank++) {
        struct place place = {.data = all.bytes.data + all.offsets[rank]};
        result = part_refer_as(snapshot, part, stored_name_of(tensor, rank).text,
                               stored_as(tensor, place, all.sizes[rank]), fault);
    }
    if (result == 0 && part) {
        result = snapshot_own(snapshot, all.bytes.data, fault);
        all.bytes = (struct buffer){0};
    }
    buffer_free(&own);
    gathered_free(&all);
    return result;
}

int collect_per_worker(struct collective *collective, const struct registry *registry,
                       struct snapshot *snapshot, struct fault *fault) {
    struct part *part = NULL;
    int result = 0;
    for (size_t i = 0; result == 0 && i < registry->count; i++) {
        if (!registry->tensors[i]->per_worker)
            continue;
        if (collective->channel->link->rank == 0 && !part &&
            !(part = snapshot_add(snapshot, part_name(PART_WORKERS, 1, 1))))
            return fail_memory(fault);
        result = collect_tensor(collective->channel, registry->tensors[i], snapshot, part, fault);
    }
    return result;
}

static int make_room(struct snapshot *snapshot, struct part *part, const struct announced *tensor,
                     struct place *place, struct fault *fault) {
    place->data = malloc(tensor->bytes + 1);
    if (snapshot_own(snapshot, place->data, fault) < 0)
        return ACCEL_ERROR_MEMORY;
    struct stored_tensor stored = {
        .layout = tensor->layout, .bytes = tensor->bytes, .place = *place};
    return part_refer_as(snapshot, part, tensor->name, stored, fault);
}

int collect_shard(struct collective *collective, const struct registry *registry,
                  struct snapshot *snapshot, int shard, int writer, struct fault *fault) {
    int rank = collective->channel->link->rank;
    struct part *part = rank == writer ? snapshot_add(snapshot, part_name_of_shard(shard)) : NULL;
    struct buffer list = {0};
    if (rank == shard)
        transfer_announce(registry, shard, &list);
    int result = snapshot->parts.failed ? fail_memory(fault)
                                        : collective_broadcast(collective, &list, shard, fault);
    const struct announced *tensors = (const struct announced *)list.data;
    for (size_t i = 0; result == 0 && i < list.size / sizeof *tensors; i++) {
        struct place place = {0};
        if (rank == shard)
            place = source_of(registry_find(registry, tensors[i].name));
        else if (part)
            result = make_room(snapshot, part, &tensors[i], &place, fault);
        if (result == 0)
            result = transfer_tensor(collective->channel, shard, place, tensors[i].bytes, fault);
    }
    buffer_free(&list);
    return result;
}
