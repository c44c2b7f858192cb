/* Everything that the program has registered to be saved. */
#pragma once

#include <jansson.h>

#include "config/base/buffer.h"
#include "config/base/fault.h"
#include "runtime/device/device.h"
#include "runtime/math/shards.h"
#include "runtime/store/layout.h"

enum { MOST_TENSORS = 200000, LONGEST_TENSOR_NAME = 255 };

struct gradient {
    accel_type type;
    size_t index;        /* among the trainable parameters */
    size_t offset;       /* in the whole gradient, in floats */
    size_t owned_offset; /* likewise among the gradients that this worker owns */
    void *apart;       /* the buffer that the program fills, if the runtime's f32 one will not do */
    bool programs_own; /* `apart` belongs to the program */
};

struct accel_tensor {
    accel_run *run;
    char *name;
    uint64_t name_hash;
    void *data;
    struct device *device;
    struct layout layout;
    uint64_t elements, bytes;
    uint64_t mark;        /* its probe at the last finished step */
    uint64_t first_probe; /* of a frozen parameter, at the start */
    bool is_constant;     /* a frozen parameter whose probe has been that at every save */
    bool is_parameter, trainable, per_worker, changes_in_forward, optional;
    bool follows_rank_0; /* the others' copies may differ from that one's, and do not count */
    /* In a sharded run, for trained parameters and their optimizer state: */
    int shard;
    bool is_others;  /* a parameter that this worker does not own */
    bool is_sharded; /* state that only its shard's owners have registered */
    struct gradient gradient;
    accel_bytes_spec opaque; /* `save` is set if the program serialises this state itself */
};

struct registry {
    accel_tensor **tensors, **trainable;
    size_t count, trainable_count, capacity;
    size_t sharded_count; /* of the tensors; all ranks have the rest in common */
    size_t gradient_floats, owned_floats;
    bool has_owners;                 /* so no more trained parameters may come */
    int copies;                      /* of each shard; 0 if every worker owns everything */
    const struct topology *topology; /* with `rank`, for which the owners were chosen */
    int rank;
    struct device *gradient_device; /* NULL while no parameter has elements to train */
    json_t *names;                  /* name -> index in `tensors` */
};

int registry_add_tensor(struct registry *registry, const accel_tensor_spec *spec,
                        struct device *device, bool is_parameter, accel_tensor **added,
                        struct fault *fault);
int registry_add_bytes(struct registry *registry, const accel_bytes_spec *spec,
                       accel_tensor **added, struct fault *fault);
/* Once all trained parameters are there. With as many `copies` as workers, nothing is sharded. */
int registry_choose_owners(struct registry *registry, const struct topology *topology, int rank,
                           int copies, struct fault *fault);
bool registry_owns_shard(const struct registry *registry, int shard);
/* Makes a state tensor part of its parameter's shard. */
void registry_attach(struct registry *registry, accel_tensor *state, const accel_tensor *parameter);
void registry_free(struct registry *registry);

/* NULL if this worker has not registered it. */
accel_tensor *registry_find(const struct registry *registry, const char *name);

/* A line per tensor, with all that the ranks must agree on. */
void registry_describe(const struct registry *registry, struct buffer *out);

static inline bool registry_is_sharded(const struct registry *registry) {
    return registry->copies > 0;
}

static inline bool tensor_is_on_host(const accel_tensor *tensor) {
    return tensor->device == &host_device;
}

static inline bool tensor_is_opaque(const accel_tensor *tensor) {
    return tensor->opaque.save != NULL;
}

/* Whether its value depends on which micro-batches this worker has computed. */
static inline bool tensor_depends_on_dealing(const accel_tensor *tensor) {
    return tensor->per_worker || tensor->changes_in_forward;
}

/* Why it does, as words that follow its name. */
static inline const char *tensor_dependence(const accel_tensor *tensor) {
    return tensor->per_worker ? "is per worker" : "changes in the forward pass";
}

/* Whether all workers that have the tensor must hold the same bytes. What a program serialises
 * itself may have a clock in it, or a set in any order. */
static inline bool tensor_has_replicas(const accel_tensor *tensor) {
    return !tensor_depends_on_dealing(tensor) && !tensor_is_opaque(tensor) &&
           !tensor->follows_rank_0;
}

/* Whether any rank's copy of the tensor will do. */
static inline bool tensor_is_alike_everywhere(const accel_tensor *tensor) {
    return tensor_has_replicas(tensor) && !tensor->is_sharded;
}

/* A hash of a small replicated tensor, or of a few places in a large one: weights that have been
 * changed differ nearly everywhere. 0 for other kinds of state. */
uint64_t tensor_probe(const accel_tensor *tensor);

/* The tensor's present bytes, through its callback if it is opaque. */
int tensor_append_bytes(const accel_tensor *tensor, struct buffer *out, struct fault *fault);
int tensor_load_bytes(accel_tensor *tensor, const struct buffer *bytes, struct fault *fault);
