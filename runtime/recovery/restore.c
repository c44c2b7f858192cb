#include "runtime/recovery/restore.h"

#include <stdlib.h>
#include <string.h>

#include "runtime/protocol/result.h"
#include "runtime/recovery/matching.h"

static json_t *pack_checkpoint(const struct checkpoint *checkpoint) {
    struct buffer manifest = {0};
    struct fault ignored;
    json_t *packed =
        manifest_encode(&checkpoint->manifest, &manifest, &ignored) < 0
            ? NULL
            : json_pack("[ssOOO]", path_last_part(checkpoint->path.text), manifest.data,
                        checkpoint->catalogs[PART_MODEL], checkpoint->catalogs[PART_STATE],
                        checkpoint->catalogs[PART_WORKERS]);
    buffer_free(&manifest);
    return packed;
}

static int unpack_checkpoint(json_t *packed, const char *checkpoints, struct checkpoint *checkpoint,
                             struct fault *fault) {
    const char *name = NULL, *manifest = NULL;
    if (json_unpack(packed, "[ssOOO]", &name, &manifest, &checkpoint->catalogs[PART_MODEL],
                    &checkpoint->catalogs[PART_STATE], &checkpoint->catalogs[PART_WORKERS]) < 0 ||
        manifest_decode(&checkpoint->manifest, manifest, strlen(manifest), fault) < 0)
        return fail_memory(fault);
    checkpoint->path = path_join(checkpoints, name);
    return 0;
}

int restore_share(const struct checkpoint *own, const char *checkpoints, struct checkpoint *shared,
                  struct collective *collective, struct fault *fault) {
    json_t *packed = own ? pack_checkpoint(own) : NULL;
    struct buffer text = {.data = json_dumps(packed, JSON_COMPACT)};
    text.size = text.capacity = text.data ? strlen(text.data) : 0;
    int result =
        own && !text.data ? fail_memory(fault) : collective_broadcast(collective, &text, 0, fault);
    if (!own && result == 0 && text.size > 0)
        packed = json_loadb(text.data, text.size, 0, NULL);
    if (result == 0 && text.size > 0)
        result = unpack_checkpoint(packed, checkpoints, shared, fault);
    json_decref(packed);
    buffer_free(&text);
    return result;
}

/* Makes an object from the name of each tensor in a shard to that shard's first owner. */
static int gather_sharded(const struct registry *registry, struct collective *collective,
                          json_t *owners, struct fault *fault) {
    const struct link *link = collective->channel->link;
    struct buffer *message = collective_prepare(collective, (struct call){.kind = CALL_START});
    for (size_t i = 0; i < registry->count; i++) {
        const accel_tensor *tensor = registry->tensors[i];
        if (tensor->is_sharded && tensor->shard == link->rank)
            buffer_append(message, tensor->name, strlen(tensor->name) + 1);
    }
    int result = collective_all_gather(collective, fault);
    for (int rank = 0; result == 0 && rank < link->workers; rank++) {
        uint64_t size = 0;
        const char *names = collective_part(collective, rank, &size);
        for (const char *name = names; result == 0 && name < names + size; name += strlen(name) + 1)
            if (json_object_get(owners, name))
                result = fail_as(ACCEL_ERROR_USAGE, fault, "\"%s\" is registered twice", name);
            else if (json_object_set_new(owners, name, json_integer(rank)) < 0)
                result = fail_memory(fault);
    }
    return result;
}

/* A second owner that lacked a tensor would go on with state of its own. */
static int check_shards_are_whole(const struct checkpoint *checkpoint,
                                  const struct registry *registry, json_t *owners, int rank,
                                  struct fault *fault) {
    const char *name = NULL;
    json_t *owner = NULL;
    for (size_t i = 0; i < registry->count; i++)
        if (registry->tensors[i]->is_sharded &&
            !json_object_get(owners, registry->tensors[i]->name))
            name = registry->tensors[i]->name;
    if (name)
        return fail_as(ACCEL_ERROR_MISMATCH, fault,
                       "rank %d registers \"%s\", but its first owner does not", rank, name);
    json_object_foreach (owners, name, owner) {
        if (registry_owns_shard(registry, (int)json_integer_value(owner)) &&
            !registry_find(registry, name))
            return fail_as(ACCEL_ERROR_MISMATCH, fault,
                           "rank %d does not register \"%s\", but its first owner does", rank,
                           name);
    }
    return checkpoint ? matching_check_nothing_is_left(checkpoint, registry, owners, fault) : 0;
}

int restore_check(const struct checkpoint *checkpoint, const struct registry *registry,
                  struct collective *collective, struct fault *fault) {
    const struct link *link = collective->channel->link;
    json_t *owners = json_object();
    int result = gather_sharded(registry, collective, owners, fault);
    if (result == 0 && checkpoint)
        result = matching_check(checkpoint, registry, link->workers, fault);
    if (result == 0)
        result = check_shards_are_whole(checkpoint, registry, owners, link->rank, fault);
    json_decref(owners);
    return collective_agree(collective, CALL_START, result, fault);
}

int restore_tensors(const struct checkpoint *checkpoint, const struct registry *registry,
                    struct group *group, bool shares_storage, struct fault *fault) {
    json_t *owners = json_object();
    int result = checkpoint ? gather_sharded(registry, &group->collective, owners, fault) : 0;
    if (result == 0)
        result =
            loader_run(checkpoint, registry, owners, group,
                       shares_storage ? group->link->workers : group->topology.firsts[1], fault);
    json_decref(owners);
    return result;
}
