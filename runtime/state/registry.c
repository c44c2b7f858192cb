#include "runtime/state/registry.h"

#include <stdlib.h>
#include <string.h>

#include "config/base/words.h"
#include "runtime/math/kernels.h"
#include "runtime/protocol/result.h"
#include "runtime/store/checksum.h"

#define refuse(...) fail_as(ACCEL_ERROR_USAGE, __VA_ARGS__)

static int check_common(const struct registry *registry, const char *name, accel_scope scope,
                        struct fault *fault) {
    if (!name || !*name || strlen(name) > LONGEST_TENSOR_NAME || strchr(name, '\n') ||
        !utf8_valid(name, strlen(name)) || strcmp(name, "__metadata__") == 0)
        return refuse(fault, "\"%.80s\" is no name for a tensor: use 1 to %d bytes of UTF-8",
                      name ? name : "", LONGEST_TENSOR_NAME);
    if (json_object_get(registry->names, name))
        return refuse(fault, "\"%s\" is registered twice", name);
    if (scope != ACCEL_REPLICATED && scope != ACCEL_PER_WORKER)
        return refuse(fault, "\"%s\" has the unknown scope %d", name, (int)scope);
    if (registry->count == MOST_TENSORS)
        return refuse(fault, "\"%s\" is one more than the limit of %d tensors", name, MOST_TENSORS);
    return 0;
}

static bool grow(accel_tensor ***list, size_t capacity) {
    accel_tensor **larger = reallocarray((void *)*list, capacity, sizeof(accel_tensor *));
    if (larger)
        *list = larger;
    return larger != NULL;
}

static int append(struct registry *registry, const char *name, const accel_tensor *draft,
                  accel_tensor **added, struct fault *fault) {
    if (draft->optional && draft->per_worker)
        return refuse(fault, "\"%s\" is per worker, so it cannot be optional", name);
    if (registry->count == registry->capacity) {
        size_t capacity = 2 * registry->capacity + 16;
        if (!grow(&registry->tensors, capacity) || !grow(&registry->trainable, capacity))
            return fail_memory(fault);
        registry->capacity = capacity;
    }
    if (!registry->names)
        registry->names = json_object();
    accel_tensor *tensor = malloc(sizeof *tensor);
    if (!tensor)
        return fail_memory(fault);
    *tensor = *draft;
    tensor->name = strdup(name);
    tensor->name_hash = XXH3_64bits(name, strlen(name));
    *added = registry->tensors[registry->count++] = tensor;
    if (!tensor->name || json_object_set_new(registry->names, name,
                                             json_integer((json_int_t)registry->count - 1)) < 0)
        return fail_memory(fault);
    return 0;
}

static int read_layout(const accel_tensor_spec *spec, accel_tensor *tensor, struct fault *fault) {
    if ((unsigned)spec->type >= TYPE_COUNT)
        return refuse(fault, "\"%s\" has the unknown type %d", spec->name, (int)spec->type);
    if (spec->dimensions > ACCEL_MAX_DIMENSIONS)
        return refuse(fault, "\"%s\" has %u dimensions; the limit is %d", spec->name,
                      spec->dimensions, ACCEL_MAX_DIMENSIONS);
    struct layout *layout = &tensor->layout;
    *layout = (struct layout){.type = spec->type, .dimensions = spec->dimensions};
    memcpy(layout->shape, spec->shape, sizeof layout->shape);
    while (spec->dimensions == 0 && layout->dimensions < ACCEL_MAX_DIMENSIONS &&
           layout->shape[layout->dimensions] > 0)
        layout->dimensions++;
    for (uint32_t i = layout->dimensions; i < ACCEL_MAX_DIMENSIONS; i++)
        if (layout->shape[i] > 0)
            return refuse(fault,
                          "the shape of \"%s\" goes on after %u dimensions; set `dimensions`",
                          spec->name, layout->dimensions);
    if ((layout->dimensions == 0) != ((spec->flags & ACCEL_SCALAR) != 0))
        return refuse(fault, "\"%s\" needs either a shape or the flag ACCEL_SCALAR", spec->name);
    if (!layout_bytes(layout, &tensor->bytes))
        return refuse(fault, "\"%s\" is %s, which is over the limit of 64 TiB", spec->name,
                      layout_describe(layout).text);
    tensor->elements = tensor->bytes / type_size(layout->type);
    if (!spec->data && tensor->bytes > 0)
        return refuse(fault, "\"%s\" has no data", spec->name);
    return 0;
}

static int check_options(const accel_tensor_spec *spec, bool trainable, struct fault *fault) {
    if (spec->device != ACCEL_HOST && spec->device != ACCEL_CUDA)
        return refuse(fault, "\"%s\" is on the unknown device %d", spec->name, (int)spec->device);
    if (spec->flags & ~(ACCEL_FROZEN | ACCEL_CHANGES_IN_FORWARD | ACCEL_SCALAR | ACCEL_OPTIONAL))
        return refuse(fault, "\"%s\" has flags that this runtime does not know", spec->name);
    if (spec->group >= ACCEL_MAX_GROUPS)
        return refuse(fault, "\"%s\" is in group %u; the last is %d", spec->name, spec->group,
                      ACCEL_MAX_GROUPS - 1);
    if (trainable && (spec->scope != ACCEL_REPLICATED || spec->flags & ACCEL_CHANGES_IN_FORWARD))
        return refuse(fault,
                      "\"%s\" has a gradient, so it must be replicated and change only in "
                      "the update",
                      spec->name);
    if (!trainable && spec->gradient)
        return refuse(fault, "\"%s\" has a gradient buffer but is not trained", spec->name);
    if (spec->gradient_type != ACCEL_F32 && spec->gradient_type != ACCEL_F16 &&
        spec->gradient_type != ACCEL_BF16)
        return refuse(fault, "the gradient of \"%s\" must be F32, F16 or BF16", spec->name);
    return 0;
}

static int check_place(struct registry *registry, const accel_tensor_spec *spec,
                       const accel_tensor *tensor, struct fault *fault) {
    struct device *device = tensor->device;
    if (tensor->bytes == 0)
        return 0;
    if (!device->ops->holds(device, spec->data) ||
        (spec->gradient && !device->ops->holds(device, spec->gradient)))
        return refuse(fault, "\"%s\" or its gradient is not on the GPU of the tensors before it",
                      spec->name);
    if (tensor->trainable && registry->gradient_device && registry->gradient_device != device)
        return refuse(fault, "\"%s\" must be on the same device as the parameters before it",
                      spec->name);
    if (tensor->trainable)
        registry->gradient_device = device;
    return 0;
}

static int place_gradient(struct registry *registry, accel_tensor *tensor,
                          const accel_tensor_spec *spec, struct fault *fault) {
    tensor->gradient = (struct gradient){.type = spec->gradient_type,
                                         .index = registry->trainable_count,
                                         .offset = registry->gradient_floats,
                                         .apart = spec->gradient,
                                         .programs_own = spec->gradient != NULL};
    registry->trainable[registry->trainable_count++] = tensor;
    registry->gradient_floats += round_up(tensor->elements, LANES);
    if (registry->gradient_floats > LARGEST_TENSOR_BYTES)
        return refuse(fault, "with \"%s\" the parameters are over the limit of 2^46", spec->name);
    if (spec->gradient || spec->gradient_type == ACCEL_F32)
        return 0;
    tensor->gradient.apart = tensor->device->ops->allocate(
        tensor->device, tensor->elements * type_size(spec->gradient_type));
    return tensor->gradient.apart ? 0 : fail_memory(fault);
}

int registry_add_tensor(struct registry *registry, const accel_tensor_spec *spec,
                        struct device *device, bool is_parameter, accel_tensor **added,
                        struct fault *fault) {
    accel_tensor draft = {.data = spec->data,
                          .device = device,
                          .is_parameter = is_parameter,
                          .trainable = is_parameter && !(spec->flags & ACCEL_FROZEN),
                          .per_worker = spec->scope == ACCEL_PER_WORKER,
                          .changes_in_forward = spec->flags & ACCEL_CHANGES_IN_FORWARD,
                          .optional = spec->flags & ACCEL_OPTIONAL};
    if (check_common(registry, spec->name, spec->scope, fault) < 0 ||
        read_layout(spec, &draft, fault) < 0 || check_options(spec, draft.trainable, fault) < 0 ||
        check_place(registry, spec, &draft, fault) < 0)
        return ACCEL_ERROR_USAGE;
    if (draft.trainable && registry->has_owners)
        return refuse(fault,
                      "\"%s\" is registered after accel_owns or accel_optimizer_state; register "
                      "every trained parameter first",
                      spec->name);
    int result = append(registry, spec->name, &draft, added, fault);
    return result == 0 && draft.trainable ? place_gradient(registry, *added, spec, fault) : result;
}

int registry_add_bytes(struct registry *registry, const accel_bytes_spec *spec,
                       accel_tensor **added, struct fault *fault) {
    if (check_common(registry, spec->name, spec->scope, fault) < 0)
        return ACCEL_ERROR_USAGE;
    if (!spec->save || !spec->load)
        return refuse(fault, "\"%s\" needs both a save and a load function", spec->name);
    if (spec->flags & ~(ACCEL_CHANGES_IN_FORWARD | ACCEL_OPTIONAL))
        return refuse(fault, "\"%s\" has flags that do not apply to bytes", spec->name);
    accel_tensor draft = {.device = &host_device,
                          .layout = {.type = ACCEL_U8, .dimensions = 1},
                          .per_worker = spec->scope == ACCEL_PER_WORKER,
                          .changes_in_forward = spec->flags & ACCEL_CHANGES_IN_FORWARD,
                          .optional = spec->flags & ACCEL_OPTIONAL,
                          .opaque = *spec};
    return append(registry, spec->name, &draft, added, fault);
}

bool registry_owns_shard(const struct registry *registry, int shard) {
    return shard_is_owned_by(registry->topology, registry->copies, shard, registry->rank);
}

static void take_shard(struct registry *registry, accel_tensor *parameter) {
    parameter->is_others = !registry_owns_shard(registry, parameter->shard);
    parameter->gradient.owned_offset = registry->owned_floats;
    registry->owned_floats += parameter->is_others ? 0 : round_up(parameter->elements, LANES);
}

int registry_choose_owners(struct registry *registry, const struct topology *topology, int rank,
                           int copies, struct fault *fault) {
    registry->has_owners = true;
    size_t count = registry->trainable_count;
    if (copies >= topology_workers(topology))
        return 0;
    registry->copies = copies;
    registry->topology = topology;
    registry->rank = rank;
    uint64_t *sizes = calloc(count + 1, sizeof *sizes);
    int *shards = calloc(count + 1, sizeof *shards);
    for (size_t i = 0; sizes && i < count; i++)
        sizes[i] = registry->trainable[i]->elements;
    bool divided =
        sizes && shards && shards_divide(sizes, count, topology_workers(topology), shards);
    for (size_t i = 0; divided && i < count; i++) {
        registry->trainable[i]->shard = shards[i];
        take_shard(registry, registry->trainable[i]);
    }
    free(sizes);
    free(shards);
    return divided ? 0 : fail_memory(fault);
}

void registry_attach(struct registry *registry, accel_tensor *state,
                     const accel_tensor *parameter) {
    state->shard = parameter->shard;
    state->is_sharded = registry_is_sharded(registry);
    registry->sharded_count += state->is_sharded;
}

void registry_free(struct registry *registry) {
    for (size_t i = 0; i < registry->count; i++) {
        accel_tensor *tensor = registry->tensors[i];
        if (!tensor->gradient.programs_own)
            tensor->device->ops->release(tensor->device, tensor->gradient.apart);
        free(tensor->name);
        free(tensor);
    }
    free((void *)registry->tensors);
    free((void *)registry->trainable);
    json_decref(registry->names);
}

accel_tensor *registry_find(const struct registry *registry, const char *name) {
    const json_t *index = json_object_get(registry->names, name);
    return index ? registry->tensors[json_integer_value(index)] : NULL;
}

void registry_describe(const struct registry *registry, struct buffer *out) {
    for (size_t i = 0; i < registry->count; i++) {
        const accel_tensor *tensor = registry->tensors[i];
        if (tensor->is_sharded)
            continue;
        buffer_printf(out, "%s%s%s%s%s %s %s\n", tensor_is_on_host(tensor) ? "" : "GPU ",
                      tensor->per_worker ? "per-worker " : "",
                      tensor->changes_in_forward ? "forward-changing " : "",
                      tensor->is_parameter && !tensor->trainable ? "frozen " : "",
                      tensor->is_parameter ? "parameter" : "state", tensor->name,
                      tensor_is_opaque(tensor) ? "bytes" : layout_describe(&tensor->layout).text);
    }
}

uint64_t tensor_probe(const accel_tensor *tensor) {
    enum { PROBE_BYTES = 64, PROBES = 4, WHOLE_BYTES = 1024 };
    if (tensor_depends_on_dealing(tensor) || tensor->bytes == 0)
        return 0;
    char bytes[WHOLE_BYTES];
    uint64_t places = tensor->bytes > WHOLE_BYTES ? PROBES : 1;
    uint64_t size = places > 1 ? PROBE_BYTES : tensor->bytes;
    struct fault ignored; /* a GPU's fault stays, for whoever waits for it next */
    for (uint64_t i = 0; i < places; i++)
        if (tensor->device->ops->read(tensor->device, bytes + i * size,
                                      (const char *)tensor->data +
                                          (tensor->bytes - size) * i / (PROBES - 1),
                                      size, &ignored) < 0)
            return 0;
    return XXH3_64bits(bytes, places * size);
}

int tensor_append_bytes(const accel_tensor *tensor, struct buffer *out, struct fault *fault) {
    const void *data = tensor->data;
    uint64_t bytes = tensor->bytes;
    if (tensor_is_opaque(tensor) &&
        (!tensor->opaque.save(tensor->opaque.context, &data, &bytes) || (bytes > 0 && !data)))
        return fail_as(ACCEL_ERROR_CHECKPOINT, fault, "the program could not serialise \"%s\"",
                       tensor->name);
    void *room = buffer_extend(out, bytes);
    return room ? tensor->device->ops->read(tensor->device, room, data, bytes, fault)
                : fail_memory(fault);
}

int tensor_load_bytes(accel_tensor *tensor, const struct buffer *bytes, struct fault *fault) {
    if (!tensor_is_opaque(tensor))
        return tensor->device->ops->write(tensor->device, tensor->data, bytes->data, tensor->bytes,
                                          fault);
    if (tensor->opaque.load(tensor->opaque.context, buffer_text(bytes), bytes->size))
        return 0;
    return fail_as(ACCEL_ERROR_CHECKPOINT, fault, "the program refused the %zu bytes of \"%s\"",
                   bytes->size, tensor->name);
}
