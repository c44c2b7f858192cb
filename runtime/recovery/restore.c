#include "runtime/recovery/restore.h"

#include <stdlib.h>
#include <string.h>

#include "runtime/protocol/result.h"
#include "runtime/recovery/capture.h"
#include "runtime/recovery/matching.h"
#include "runtime/recovery/transfer.h"
#include "runtime/store/resume_point.h"

/* Below this, rank 0 reads all that is replicated. */
#define LEAST_BYTES_TO_SHARE (UINT64_C(8) << 20)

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

/* One tensor's way. Every rank has the same list, but for what it wants itself. */
struct load {
    struct stored_tensor stored; /* with no `file`, the source's present value is sent */
    int source;
    bool is_sent;
    accel_tensor *tensor; /* NULL if this worker does not want it */
    struct buffer held;   /* opaque bytes, until all is known to be sound */
};

struct loading {
    const struct checkpoint *checkpoint;
    struct group *group;
    int readers; /* the ranks below this can reach the checkpoint */
    struct buffer loads;
    int verdict; /* on the first tensor that could not be read */
    struct fault problem;
};

static size_t count_of(const struct loading *loading) {
    return loading->loads.size / sizeof(struct load);
}

static struct load *load_at(const struct loading *loading, size_t index) {
    return (struct load *)loading->loads.data + index;
}

static void add_load(struct loading *loading, struct load load) {
    buffer_append(&loading->loads, &load, sizeof load);
}

static void list_common(struct loading *loading, const struct registry *registry) {
    const struct link *link = loading->group->link;
    uint64_t bytes = 0, before = 0;
    for (size_t i = 0; i < registry->count; i++)
        bytes += registry->tensors[i]->is_sharded ? 0 : registry->tensors[i]->bytes;
    uint64_t each = bytes / (uint64_t)(bytes < LEAST_BYTES_TO_SHARE ? 1 : loading->readers) + 1;
    for (size_t i = 0; i < registry->count; i++) {
        accel_tensor *tensor = registry->tensors[i];
        if (tensor->is_sharded || (tensor->per_worker && !loading->checkpoint))
            continue;
        for (int rank = 0; rank < (tensor->per_worker ? link->workers : 1); rank++) {
            struct load load = {.is_sent = true,
                                .tensor = tensor->per_worker && rank != link->rank ? NULL : tensor};
            if (loading->checkpoint &&
                matching_find(loading->checkpoint, tensor, rank, &load.stored))
                load.source = tensor->per_worker ? rank % loading->readers : (int)(before / each);
            else
                load.stored = (struct stored_tensor){.bytes = tensor->bytes};
            add_load(loading, load);
        }
        before += tensor->bytes;
    }
}

/* Where there is nothing to load, each owner keeps what it has. */
static void list_sharded(struct loading *loading, const struct registry *registry, json_t *owners) {
    const char *name = NULL;
    json_t *entry = NULL;
    json_object_foreach (owners, name, entry) {
        int owner = (int)json_integer_value(entry);
        struct load load = {.source = owner % loading->readers,
                            .tensor = registry_find(registry, name)};
        load.is_sent = registry->copies > 1 || load.source != owner;
        if (catalog_find(loading->checkpoint->catalogs[PART_STATE], name, &load.stored))
            add_load(loading, load);
    }
}

static void read_into(struct loading *loading, const struct load *load, struct place place) {
    if (loading->verdict == 0)
        loading->verdict = checkpoint_read(loading->checkpoint, &load->stored, place,
                                           loading->group->link->page, &loading->problem);
}

/* Opaque bytes are held in memory, and so is a tensor that its reader only passes on. */
static int find_place(struct load *load, bool is_source, bool sends, struct place *place,
                      struct fault *fault) {
    *place = (struct place){0};
    if (load->tensor && !tensor_is_opaque(load->tensor))
        *place = sends ? source_of(load->tensor) : target_of(load->tensor);
    else if (load->tensor || is_source)
        place->data =
            load->held.data ? load->held.data : buffer_extend(&load->held, load->stored.bytes);
    return load->held.failed ? fail_memory(fault) : 0;
}

static int read_own(struct loading *loading, struct fault *fault) {
    const struct link *link = loading->group->link;
    uint64_t bytes = 0;
    for (size_t i = 0; i < count_of(loading); i++)
        if (load_at(loading, i)->source == link->rank && load_at(loading, i)->stored.file)
            bytes += load_at(loading, i)->stored.bytes;
    page_begin_disk_work(link->page, loading->checkpoint ? DISK_LOADING : DISK_IDLE, bytes);
    for (size_t i = 0; i < count_of(loading); i++) {
        struct load *load = load_at(loading, i);
        struct place place;
        if (load->source != link->rank || !load->stored.file || !load->tensor)
            continue;
        if (find_place(load, true, false, &place, fault) < 0)
            return ACCEL_ERROR_MEMORY;
        read_into(loading, load, place);
    }
    return 0;
}

static int pass_on(struct loading *loading, struct load *load, struct fault *fault) {
    struct group *group = loading->group;
    bool is_source = load->source == group->link->rank;
    if (!load->stored.file && tensor_is_opaque(load->tensor)) {
        int result = is_source ? tensor_append_bytes(load->tensor, &load->held, fault) : 0;
        return result < 0 ? result
                          : collective_broadcast(&group->collective, &load->held, 0, fault);
    }
    struct place place;
    int result = find_place(load, is_source, is_source, &place, fault);
    if (result == 0 && is_source && !load->tensor)
        read_into(loading, load, place);
    if (result == 0)
        result = transfer_tensor(group->channel, load->source, place, load->stored.bytes, fault);
    if (!load->tensor)
        buffer_free(&load->held);
    return result;
}

static int agree_on_verdict(struct loading *loading, struct fault *fault) {
    enum { DAMAGE = -100 }; /* only an error travels, and this is none of accel.h's */
    int result = loading->verdict == CHECKPOINT_DAMAGED ? DAMAGE : 0;
    if (loading->verdict < 0)
        *fault = loading->problem;
    if (loading->verdict == CHECKPOINT_UNREADABLE)
        result = fail_unreadable(loading->checkpoint->path.text, fault);
    result = collective_agree(&loading->group->collective, CALL_START, result, fault);
    return result == DAMAGE ? RESTORE_DAMAGED : result;
}

static int carry_out(struct loading *loading, struct fault *fault) {
    const struct link *link = loading->group->link;
    int result = loading->loads.failed ? fail_memory(fault) : read_own(loading, fault);
    for (size_t i = 0; result == 0 && i < count_of(loading); i++)
        if (load_at(loading, i)->is_sent)
            result = pass_on(loading, load_at(loading, i), fault);
    page_set(link->page->disk_work, DISK_IDLE);
    if (result == 0)
        result = agree_on_verdict(loading, fault);
    for (size_t i = 0; i < count_of(loading); i++) {
        struct load *load = load_at(loading, i);
        if (result == 0 && load->tensor && tensor_is_opaque(load->tensor) &&
            (loading->checkpoint || link->rank > 0))
            result = tensor_load_bytes(load->tensor, &load->held, fault);
        buffer_free(&load->held);
    }
    return result;
}

int restore_tensors(const struct checkpoint *checkpoint, const struct registry *registry,
                    struct group *group, bool shares_storage, struct fault *fault) {
    struct loading loading = {.checkpoint = checkpoint,
                              .group = group,
                              .readers = shares_storage ? group->link->workers
                                                        : group->topology.firsts[1]};
    json_t *owners = json_object();
    int result = checkpoint ? gather_sharded(registry, &group->collective, owners, fault) : 0;
    list_common(&loading, registry);
    list_sharded(&loading, registry, owners);
    if (result == 0)
        result = carry_out(&loading, fault);
    json_decref(owners);
    buffer_free(&loading.loads);
    return result;
}
