#include "runtime/recovery/replicas.h"

#include <stdio.h>
#include <stdlib.h>

#include "config/base/majority.h"
#include "runtime/protocol/result.h"

/* Every step reads its model several times over, so a thirty-second of the state costs next to
 * nothing. A small state takes fewer steps, and is then compared before a difference can fade. */
enum { MOST_PARTS = 32, LEAST_PART_BYTES = 128 << 10 };
/* A tensor is cut no finer, since a GPU wants few, large kernels. */
enum { LEAST_PIECE_BYTES = 16 << 20, PIECE_ALIGNMENT = 64 };

struct rotation replicas_rotation(const struct registry *registry, uint64_t step) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < registry->count; i++)
        if (tensor_is_alike_everywhere(registry->tensors[i]))
            bytes += registry->tensors[i]->bytes;
    uint64_t parts = min_u64(max_u64(divide_up(bytes, LEAST_PART_BYTES), 1), MOST_PARTS);
    return (struct rotation){step % parts, parts};
}

/* The name decides in which part a tensor begins, since a shard's owners may have registered its
 * tensors in different orders. */
static void add_piece(struct digester *digester, size_t sum, const accel_tensor *tensor,
                      struct rotation rotation) {
    uint64_t size = round_up(max_u64(divide_up(tensor->bytes, rotation.parts), LEAST_PIECE_BYTES),
                             PIECE_ALIGNMENT);
    uint64_t first = (rotation.part + tensor->name_hash % rotation.parts) % rotation.parts * size;
    if (first < tensor->bytes)
        digester_add(digester, sum, tensor->device, (const char *)tensor->data + first,
                     min_u64(size, tensor->bytes - first), tensor->name_hash);
}

int replicas_digest(struct digester *digester, struct device *gpu, const struct registry *registry,
                    struct rotation rotation, struct fault *fault) {
    int shards = registry_is_sharded(registry) ? topology_workers(registry->topology) : 0;
    int result = digester_begin(digester, gpu, 1 + (size_t)shards, fault);
    for (size_t i = 0; result == 0 && i < registry->count; i++) {
        const accel_tensor *tensor = registry->tensors[i];
        /* Each update overwrites these with an owner's, so a flip has only this step to show in. */
        bool is_shared_out = registry_is_sharded(registry) && tensor->trainable;
        if (tensor_has_replicas(tensor))
            add_piece(digester, tensor->is_sharded ? 1 + (size_t)tensor->shard : 0, tensor,
                      is_shared_out ? WHOLE_STATE : rotation);
    }
    return result < 0 ? result : digester_end(digester, fault);
}

/* The first holder puts in as much as all the others take out. */
static uint64_t balance_of(uint64_t digest, int holders, bool is_first) {
    return is_first ? (uint64_t)(holders - 1) * digest : -digest;
}

/* Gives their ranks, and returns their number. */
static int present_owners(const struct registry *registry, const struct members *members, int shard,
                          int *ranks) {
    int count = 0;
    shard_owners(registry->topology, registry->copies, shard, ranks);
    for (int copy = 0; copy < registry->copies; copy++)
        if (members_include(members, ranks[copy]))
            ranks[count++] = ranks[copy];
    return count;
}

uint64_t replicas_balance(const struct digester *digester, const struct registry *registry,
                          const struct members *members) {
    uint64_t balance = balance_of(digester->sums[0], members->count, members->index == 0);
    for (size_t sum = 1; sum < digester->count; sum++) {
        int owners[MOST_SHARD_COPIES];
        if (digester->sums[sum] == 0)
            continue;
        int count = present_owners(registry, members, (int)sum - 1, owners);
        balance += balance_of(digester->sums[sum], count, owners[0] == registry->rank);
    }
    return balance;
}

int replicas_digest_each(struct digester *digester, struct device *gpu,
                         const struct registry *registry, struct fault *fault) {
    int result = digester_begin(digester, gpu, registry->count, fault);
    for (size_t i = 0; result == 0 && i < registry->count; i++)
        add_piece(digester, i, registry->tensors[i], WHOLE_STATE);
    return result < 0 ? result : digester_end(digester, fault);
}

struct listed {
    uint64_t name_hash, digest;
};

static int by_name(const void *left, const void *right) {
    const struct listed *a = left, *b = right;
    return (a->name_hash > b->name_hash) - (a->name_hash < b->name_hash);
}

void replicas_list(const struct digester *digester, const struct registry *registry,
                   struct buffer *list) {
    struct listed *entries = buffer_extend(list, registry->count * sizeof *entries);
    if (!entries)
        return;
    for (size_t i = 0; i < registry->count; i++) {
        const accel_tensor *tensor = registry->tensors[i];
        entries[i] =
            (struct listed){tensor->name_hash, tensor_has_replicas(tensor) ? digester->sums[i] : 0};
    }
    qsort(entries, registry->count, sizeof *entries, by_name);
}

/* The digests that some ranks have of one tensor. */
struct poll {
    const struct members *members;
    const struct replica_list *lists;
    const accel_tensor *tensor;
    uint64_t *votes, own, winner;
    size_t count, agreeing;
    int rival; /* the first rank whose vote is not this worker's, or -1 */
};

static const struct listed *vote_of(const struct poll *poll, int member) {
    const struct replica_list *list = &poll->lists[member];
    return bsearch(&(struct listed){.name_hash = poll->tensor->name_hash}, list->entries,
                   list->bytes / sizeof(struct listed), sizeof(struct listed), by_name);
}

/* Among these ranks, or with NULL among all members that have the tensor. */
static void hold(struct poll *poll, const int *ranks, int count) {
    poll->own = vote_of(poll, poll->members->index)->digest;
    poll->count = 0;
    poll->rival = -1;
    for (int i = 0; i < count; i++) {
        int member = ranks ? members_below(poll->members, ranks[i]) : i;
        const struct listed *vote = vote_of(poll, member);
        if (vote)
            poll->votes[poll->count++] = vote->digest;
        if (vote && vote->digest != poll->own && poll->rival < 0)
            poll->rival = members_rank_at(poll->members, member);
    }
    uint64_t winner = 0;
    poll->agreeing = majority_of(poll->votes, poll->count, &winner);
    poll->winner = winner;
}

static struct judgement outcome_of(const struct poll *poll) {
    if (poll->agreeing == 0)
        return (struct judgement){COPY_HAS_NO_MAJORITY, .rival = poll->rival};
    return (struct judgement){poll->own == poll->winner ? COPY_AGREES : COPY_IS_OUTVOTED,
                              .rival = -1, .agreeing = (int)poll->agreeing};
}

/* Only the owners compute such a parameter, and the others are sent one owner's values. So the
 * others' votes count only where the owners' decide nothing, and may then repeat a fault. */
static struct judgement judge_shared_out(struct poll *poll, const struct registry *registry) {
    int owners[MOST_SHARD_COPIES];
    int count = present_owners(registry, poll->members, poll->tensor->shard, owners);
    hold(poll, owners, count);
    bool owners_differ = poll->agreeing < poll->count;
    if (owners_differ && poll->tensor->is_others)
        return (struct judgement){.standing = COPY_AGREES};
    if (owners_differ && poll->agreeing > 0)
        return outcome_of(poll);
    int other_owner = owners_differ ? poll->rival : -1;
    hold(poll, NULL, poll->members->count);
    struct judgement judgement = outcome_of(poll);
    bool has_sent_others = owners[0] == registry->rank && poll->agreeing + 1 == poll->count;
    if (judgement.standing == COPY_IS_OUTVOTED && !has_sent_others)
        judgement.rival = other_owner;
    return judgement;
}

static struct judgement judge(struct poll *poll, const struct registry *registry) {
    if (registry_is_sharded(registry) && poll->tensor->trainable)
        return judge_shared_out(poll, registry);
    hold(poll, NULL, poll->members->count);
    return outcome_of(poll);
}

int replicas_judge(const struct registry *registry, const struct members *members,
                   const struct replica_list *lists, struct judgement *judgement,
                   struct fault *fault) {
    struct poll poll = {members, lists, .votes = calloc((size_t)members->count, sizeof(uint64_t))};
    if (!poll.votes)
        return fail_memory(fault);
    *judgement = (struct judgement){.standing = COPY_AGREES};
    for (size_t i = 0; i < registry->count; i++) {
        poll.tensor = registry->tensors[i];
        struct judgement found = judge(&poll, registry);
        if (found.standing <= judgement->standing)
            continue;
        *judgement = found;
        snprintf(judgement->tensor, sizeof judgement->tensor, "%s", poll.tensor->name);
    }
    judgement->rank = members_rank_at(members, members->index);
    free(poll.votes);
    return 0;
}
