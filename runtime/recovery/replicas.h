/* Digests of the tensors that several workers hold, and what they show when they are compared.
 * Nothing here waits for another worker. */
#pragma once

#include "runtime/protocol/members.h"
#include "runtime/state/digester.h"
#include "runtime/state/registry.h"

/* One of the parts into which the state is divided. Together they have every byte once. */
struct rotation {
    uint64_t part, parts;
};

#define WHOLE_STATE ((struct rotation){0, 1})

/* The part that is compared in a step. It is the same on all ranks. */
struct rotation replicas_rotation(const struct registry *registry, uint64_t step);

/* The digester's first sum is then of what every worker holds. In a sharded run each shard's
 * optimizer state follows, with 0 for a shard of which this worker has none. */
int replicas_digest(struct digester *digester, struct device *gpu, const struct registry *registry,
                    struct rotation rotation, struct fault *fault);
/* Folds those sums into one word. The members' words add up to 0 if all their copies agree. */
uint64_t replicas_balance(const struct digester *digester, const struct registry *registry,
                          const struct members *members);

/* The digester then has a sum for each tensor of the registry. */
int replicas_digest_each(struct digester *digester, struct device *gpu,
                         const struct registry *registry, struct fault *fault);
/* Appends those sums as a list for replicas_judge. */
void replicas_list(const struct digester *digester, const struct registry *registry,
                   struct buffer *list);

/* From the least grave to the gravest. */
enum standing { COPY_AGREES, COPY_HAS_NO_MAJORITY, COPY_IS_OUTVOTED };

/* How one worker's copies stand beside the others'. */
struct judgement {
    enum standing standing;
    int rank;
    /* Without a majority, a rank that holds something else. With one, the owner whose values that
     * majority may merely have been sent, or else -1. */
    int rival;
    int agreeing; /* how many the majority has */
    char tensor[LONGEST_TENSOR_NAME + 1];
};

struct replica_list {
    const void *entries;
    uint64_t bytes;
};

/* Judges this worker's copies by the lists of all members, and gives the first tensor of those that
 * stand worst. */
int replicas_judge(const struct registry *registry, const struct members *members,
                   const struct replica_list *lists, struct judgement *judgement,
                   struct fault *fault);
