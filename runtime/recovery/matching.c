#include "runtime/recovery/matching.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "runtime/protocol/result.h"
#include "runtime/recovery/capture.h"

#define refuse(...) fail_as(ACCEL_ERROR_CHECKPOINT, __VA_ARGS__)

bool matching_find(const struct checkpoint *checkpoint, const accel_tensor *tensor, int rank,
                   struct stored_tensor *stored) {
    bool found = catalog_find(checkpoint->catalogs[kind_of(tensor)],
                              stored_name_of(tensor, rank).text, stored);
    stored->name = NULL;
    return found;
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

int matching_ignore_in_names(struct checkpoint *checkpoint, const json_t *parts,
                             struct fault *fault) {
    struct buffer plain = {0};
    int result = 0;
    for (size_t kind = 0; parts && result == 0 && kind < PART_KINDS; kind++) {
        json_t *saved = checkpoint->catalogs[kind], *renamed = json_object(), *entry = NULL;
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
        checkpoint->catalogs[kind] = renamed;
        json_decref(saved);
    }
    buffer_free(&plain);
    return result;
}

static int check_tensor(const struct checkpoint *checkpoint, const accel_tensor *tensor, int rank,
                        struct fault *fault) {
    static const char *const kinds[PART_KINDS] = {"its model", "its state", "its per-worker state"};
    struct stored_tensor stored;
    bool opaque = tensor_is_opaque(tensor);
    struct layout_text registered = layout_describe(&tensor->layout);
    if (!matching_find(checkpoint, tensor, rank, &stored))
        return tensor->optional
                   ? 0
                   : refuse(fault, "the program registers \"%s\" as %s, but %s has no such tensor",
                            tensor->name, opaque ? "bytes" : registered.text,
                            kinds[kind_of(tensor)]);
    if (opaque ? stored.layout.type != ACCEL_U8 : !layout_equal(&stored.layout, &tensor->layout))
        return refuse(fault, "\"%s\" was saved as %s, but the program registers it as %s",
                      tensor->name, layout_describe(&stored.layout).text,
                      opaque ? "bytes" : registered.text);
    return 0;
}

int matching_check(const struct checkpoint *checkpoint, const struct registry *registry,
                   int workers, struct fault *fault) {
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
    if (result < 0)
        fault_set(fault, "cannot resume from %s: %s", checkpoint->path.text, fault->text);
    return result;
}

int matching_check_nothing_is_left(const struct checkpoint *checkpoint,
                                   const struct registry *registry, const json_t *elsewhere,
                                   struct fault *fault) {
    for (size_t kind = 0; kind < PART_KINDS; kind++) {
        const char *name = NULL;
        json_t *entry = NULL;
        json_object_foreach (checkpoint->catalogs[kind], name, entry) {
            const char *slash = kind == PART_WORKERS ? strchr(name, '/') : NULL;
            if (!registry_find(registry, slash ? slash + 1 : name) &&
                !(kind == PART_STATE && json_object_get(elsewhere, name)))
                return refuse(fault,
                              "cannot resume from %s: it holds \"%.280s\", which the program does "
                              "not register",
                              checkpoint->path.text, name);
        }
    }
    return 0;
}
