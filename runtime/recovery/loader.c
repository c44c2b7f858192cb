#include "runtime/recovery/loader.h"

#include "runtime/protocol/result.h"
#include "runtime/recovery/capture.h"
#include "runtime/recovery/matching.h"
#include "runtime/recovery/transfer.h"
#include "runtime/store/resume_point.h"

/* Below this, rank 0 reads all that is replicated. */
#define LEAST_BYTES_TO_SHARE (UINT64_C(8) << 20)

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

int loader_run(const struct checkpoint *checkpoint, const struct registry *registry, json_t *owners,
               struct group *group, int readers, struct fault *fault) {
    struct loading loading = {.checkpoint = checkpoint, .group = group, .readers = readers};
    list_common(&loading, registry);
    if (checkpoint)
        list_sharded(&loading, registry, owners);
    int result = carry_out(&loading, fault);
    buffer_free(&loading.loads);
    return result;
}
