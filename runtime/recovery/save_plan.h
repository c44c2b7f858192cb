/* Which replicated tensors go into which part of a checkpoint, and who writes each part. It is
 * pure, so all ranks come to the same plan. Shards and per-worker state have parts of their own. */
#pragma once

#include "runtime/state/registry.h"
#include "runtime/store/parts.h"

struct planned_part {
    struct part_name name;
    enum part_kind kind;
    uint64_t bytes;
    int writer;
    bool is_frozen;
    bool needs_rank_0; /* it has a tensor whose value on the other ranks does not count */
};

struct save_plan {
    struct planned_part *parts;
    size_t count, model_parts;
    int *part_of; /* by index in the registry; -1 for a tensor that is in none of these */
};

/* The writers are on the topology's first `machines`. With 0, rank 0 writes all. False if out of
 * memory; call save_plan_free even then. */
bool save_plan_make(struct save_plan *plan, const struct registry *registry,
                    const struct topology *topology, int machines);
void save_plan_free(struct save_plan *plan);

/* Appends the text of the model's index, which is needed if that has several parts. */
void save_plan_index(const struct save_plan *plan, const struct registry *registry,
                     struct buffer *text);
