/* Gives every worker its starting state. Only rank 0 reads files, so only it passes
 * a checkpoint. */
#pragma once

#include "runtime/comm/collective.h"
#include "runtime/state/registry.h"
#include "runtime/store/reader.h"

struct unknown_tensor {
    struct layout layout;
    char name[LONGEST_TENSOR_NAME + 1];
};

/* Takes the dotted parts that are keys of `parts` out of the checkpoint's names. */
int restore_ignore_in_names(struct checkpoint *checkpoint, const json_t *parts,
                            struct fault *fault);

/* Appends one for each saved state tensor that is not registered. */
void restore_list_unknown(const struct checkpoint *checkpoint, const struct registry *registry,
                          struct buffer *list);

/* Refuses unless the checkpoint holds exactly the registered tensors. */
int restore_check(const struct checkpoint *checkpoint, const struct registry *registry, int workers,
                  struct fault *fault);

/* Collective. When not `resuming`, it copies rank 0's replicated state instead. */
int restore_tensors(const struct checkpoint *checkpoint, bool resuming, struct registry *registry,
                    struct collective *collective, struct fault *fault);
