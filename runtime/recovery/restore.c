#include "runtime/recovery/restore.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "runtime/protocol/result.h"
#include "runtime/recovery/capture.h"

#define refuse(...) fail_as(ACCEL_ERROR_CHECKPOINT, __VA_ARGS__)

/* The stored name is not kept. */
static bool find(const struct checkpoint *checkpoint, const accel_tensor *tensor, int rank,
                 struct stored_tensor *stored) {
    bool found = catalog_find(&checkpoint->catalogs[file_of(tensor)],
                              stored_name_of(tensor, rank).text, stored);
    stored->name = NULL;
    return found;
}

static bool is_left_as_it_is(const struct checkpoint *checkpoint, const accel_tensor *tensor) {
    return tensor->optional && !find(checkpoint, tensor, 0, &(struct stored_tensor){0});
}

static void append_without_parts(struct buffer *out, const char *name, const json_t *parts) {
    for (const char *dot = ""; name;) {
        size_t size = strcspn(name, ".");
        char part[sizeof(struct stored_name)];
        snprintf(part, sizeof part, "%.*s", (int)size, name);
        if (!json_object_get(parts, part)) {
            buffer_printf(out, "%s%.*s", dot, (int)size, name);
            dot = ".";
        }
        name = name[size] ? name + size + 1 : NULL;
    }
}

int restore_ignore_in_names(struct checkpoint *checkpoint, const json_t *parts,
                            struct fault *fault) {
    struct buffer plain = {0};
    int result = 0;
    for (size_t file = 0; parts && result == 0 && file < FILE_COUNT; file++) {
        json_t *saved = checkpoint->catalogs[file].entries, *renamed = json_object(), *entry = NULL;
        const char *name = NULL;
        json_object_foreach (saved, name, entry) {
            buffer_truncate(&plain, 0);
            append_without_parts(&plain, name, parts);
            if (json_object_get(renamed, buffer_text(&plain)))
                result =
                    refuse(fault, "cannot resume from %s: two of its tensors would be \"%.280s\"",
                           checkpoint->path.text, buffer_text(&plain));
            else if (plain.failed || json_object_set(renamed, buffer_text(&plain), entry) < 0)
                result = fail_memory(fault);
        }
        checkpoint->catalogs[file].entries = renamed;
        json_decref(saved);
    }
    buffer_free(&plain);
    return result;
}

static int check_tensor(const struct checkpoint *checkpoint, const accel_tensor *tensor, int rank,
                        struct fault *fault) {
    if (is_left_as_it_is(checkpoint, tensor))
        return 0;
    struct stored_tensor stored;
    bool opaque = tensor_is_opaque(tensor);
    struct layout_text registered = layout_describe(&tensor->layout);
    if (!find(checkpoint, tensor, rank, &stored))
        return refuse(fault, "the program registers \"%s\" as %s, but %s has no such tensor",
                      tensor->name, opaque ? "bytes" : registered.text,
                      tensor_file_names[file_of(tensor)]);
    if (opaque ? stored.layout.type != ACCEL_U8 : !layout_equal(&stored.layout, &tensor->layout))
        return refuse(fault, "\"%s\" was saved as %s, but the program registers it as %s",
                      tensor->name, layout_describe(&stored.layout).text,
                      opaque ? "bytes" : registered.text);
    return 0;
}

/* Dropping saved state, such as an optimizer's, would change the result without a sign. */
static int check_nothing_is_left(const struct checkpoint *checkpoint,
                                 const struct registry *registry, struct fault *fault) {
    for (size_t file = 0; file < FILE_COUNT; file++) {
        const char *name = NULL;
        json_t *entry = NULL;
        json_object_foreach (checkpoint->catalogs[file].entries, name, entry) {
            const char *slash = file == FILE_WORKERS ? strchr(name, '/') : NULL;
            if (!json_object_get(registry->names, slash ? slash + 1 : name))
                return refuse(fault, "it holds \"%.280s\", which the program does not register",
                              name);
        }
    }
    return 0;
}

void restore_list_unknown(const struct checkpoint *checkpoint, const struct registry *registry,
                          struct buffer *list) {
    const struct catalog *catalog = &checkpoint->catalogs[FILE_STATE];
    const char *name = NULL;
    json_t *entry = NULL;
    json_object_foreach (catalog->entries, name, entry) {
        struct stored_tensor stored;
        if (json_object_get(registry->names, name) || !catalog_find(catalog, name, &stored))
            continue;
        struct unknown_tensor unknown = {.layout = stored.layout};
        snprintf(unknown.name, sizeof unknown.name, "%s", name);
        buffer_append(list, &unknown, sizeof unknown);
    }
}

int restore_check(const struct checkpoint *checkpoint, const struct registry *registry, int workers,
                  struct fault *fault) {
    int result = 0;
    for (size_t i = 0; result == 0 && i < registry->count; i++) {
        const accel_tensor *tensor = registry->tensors[i];
        if (tensor->per_worker && checkpoint->manifest.workers != (uint64_t)workers)
            result = refuse(fault,
                            "\"%s\" is per worker, and it was saved by %" PRIu64
                            " workers but this job has %d",
                            tensor->name, checkpoint->manifest.workers, workers);
        for (int rank = 0; result == 0 && rank < (tensor->per_worker ? workers : 1); rank++)
            result = check_tensor(checkpoint, tensor, rank, fault);
    }
    if (result == 0)
        result = check_nothing_is_left(checkpoint, registry, fault);
    if (result < 0)
        fault_set(fault, "cannot resume from %s: %s", checkpoint->path.text, fault->text);
    return result;
}

/* Into `bytes`, or with NULL straight into the tensor. */
static int read_tensor(const struct checkpoint *checkpoint, accel_tensor *tensor, int rank,
                       struct buffer *bytes, struct fault *fault) {
    struct stored_tensor stored;
    find(checkpoint, tensor, rank, &stored);
    void *data = bytes ? buffer_extend(bytes, stored.bytes) : tensor->data;
    if (bytes && !data)
        return fail_memory(fault);
    return checkpoint_read(checkpoint, file_of(tensor), &stored, data, fault) < 0
               ? ACCEL_ERROR_CHECKPOINT
               : 0;
}

/* `owner` matters only for per-worker state. */
static int restore_through_copy(const struct checkpoint *checkpoint, bool resuming,
                                accel_tensor *tensor, int owner, struct collective *collective,
                                struct fault *fault) {
    int rank = collective->channel->link->rank, result = 0;
    struct buffer bytes = {0};
    if (rank == 0)
        result = resuming && !is_left_as_it_is(checkpoint, tensor)
                     ? read_tensor(checkpoint, tensor, owner, &bytes, fault)
                     : tensor_append_bytes(tensor, &bytes, fault);
    if (result == 0)
        result = collective_broadcast(collective, &bytes, 0, fault);
    if (result == 0 && (tensor->per_worker ? rank == owner : resuming || rank > 0))
        result = tensor_load_bytes(tensor, &bytes, fault);
    buffer_free(&bytes);
    return result;
}

int restore_tensors(const struct checkpoint *checkpoint, bool resuming, struct registry *registry,
                    struct collective *collective, struct fault *fault) {
    struct channel *channel = collective->channel;
    int result = 0;
    for (size_t i = 0; result == 0 && i < registry->count; i++) {
        accel_tensor *tensor = registry->tensors[i];
        if (tensor->per_worker) {
            for (int owner = 0; result == 0 && resuming && owner < channel->link->workers; owner++)
                result = restore_through_copy(checkpoint, true, tensor, owner, collective, fault);
        } else if (tensor_is_opaque(tensor) || !tensor_is_on_host(tensor)) {
            result = restore_through_copy(checkpoint, resuming, tensor, 0, collective, fault);
        } else {
            if (resuming && channel->link->rank == 0 && !is_left_as_it_is(checkpoint, tensor))
                result = read_tensor(checkpoint, tensor, 0, NULL, fault);
            if (result == 0)
                result = channel->ops->broadcast(channel, tensor->data, tensor->bytes, 0, fault);
        }
        link_progress(channel->link);
    }
    return result;
}
