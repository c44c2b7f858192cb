#include "runtime/recovery/snapshots.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "config/base/memory.h"
#include "config/base/number.h"
#include "runtime/protocol/result.h"
#include "runtime/recovery/capture.h"
#include "runtime/recovery/collect.h"
#include "runtime/recovery/constants.h"

static bool is_on_machine(const struct link *link, int rank) {
    return rank >= link->first_local && rank - link->first_local < link->local_workers;
}

static bool is_staged_here(const struct snapshots *snapshots, size_t index) {
    const struct save_plan *plan = &snapshots->plan;
    return tensor_is_alike_everywhere(snapshots->registry->tensors[index]) &&
           is_on_machine(snapshots->group->link, plan->parts[plan->part_of[index]].writer);
}

/* Without shared storage that is a worker of node 0's, and an owner if there is one. */
static int writer_of_shard(const struct snapshots *snapshots, int shard) {
    const struct topology *topology = &snapshots->group->whole;
    int owners[MOST_SHARD_COPIES], copies = snapshots->registry->copies;
    shard_owners(topology, copies, shard, owners);
    for (int copy = 0; copy < copies; copy++)
        if (snapshots->shares_storage || owners[copy] < topology->firsts[1])
            return owners[copy];
    return shard % topology->firsts[1];
}

static uint64_t bytes_of_own_shards(const struct snapshots *snapshots) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < snapshots->registry->count; i++) {
        const accel_tensor *tensor = snapshots->registry->tensors[i];
        if (tensor->is_sharded &&
            writer_of_shard(snapshots, tensor->shard) == snapshots->group->link->rank)
            bytes += tensor->bytes;
    }
    return bytes;
}

/* Where the replicas differ, only rank 0's may be saved, so it copies and writes them all. */
static int make_plan(struct snapshots *snapshots, bool by_rank_0, struct fault *fault) {
    const struct link *link = snapshots->group->link;
    const struct topology *topology = &snapshots->group->whole;
    save_plan_free(&snapshots->plan);
    int machines = snapshots->shares_storage ? topology->machines : 1;
    if (!save_plan_make(&snapshots->plan, snapshots->registry, topology, by_rank_0 ? 0 : machines))
        return fail_memory(fault);
    uint64_t bytes = 0;
    for (size_t i = 0; i < snapshots->registry->count; i++)
        bytes += is_staged_here(snapshots, i) ? snapshots->registry->tensors[i]->bytes : 0;
    staging_expect(&snapshots->common, bytes, link->rank - link->first_local,
                   by_rank_0 ? 1 : link->local_workers);
    return 0;
}

/* The machine's shards are about equally large. */
static uint64_t bytes_on_machine(const struct snapshots *snapshots) {
    return snapshots->common.size +
           snapshots->own.size * (uint64_t)snapshots->group->link->local_workers;
}

bool snapshots_have_room(const struct snapshots *snapshots) {
    return snapshots->common.bytes &&
           (snapshots->common.is_resident || bytes_on_machine(snapshots) < memory_available());
}

static void unmap_own(struct snapshots *snapshots) {
    staging_stop(&snapshots->own);
    if (snapshots->own.bytes)
        munmap(snapshots->own.bytes, snapshots->own.capacity);
    snapshots->own = (struct staging){0};
}

/* The common area could hold all that is replicated, since the plan may change. The own one is a
 * shared mapping too, so that a data loader's fork does not make its pages copy on write. */
static int map_staging(struct snapshots *snapshots, struct fault *fault) {
    const struct link *link = snapshots->group->link;
    struct staging *common = &snapshots->common, *own = &snapshots->own;
    for (size_t i = 0; i < snapshots->registry->count; i++)
        if (tensor_is_alike_everywhere(snapshots->registry->tensors[i]))
            common->capacity += snapshots->registry->tensors[i]->bytes;
    common->bytes = machine_allocate(&snapshots->group->machine, common->capacity, fault);
    own->capacity = bytes_of_own_shards(snapshots);
    staging_expect(own, own->capacity, 0, 1);
    if (own->capacity > 0)
        own->bytes = mmap(NULL, own->capacity, PROT_READ | PROT_WRITE,
                          MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (own->bytes == MAP_FAILED) {
        own->bytes = NULL;
        return fail_as(ACCEL_ERROR_MEMORY, fault, "the system refused that");
    }
    /* Half, since the program and the gradient buffers have yet to touch much of theirs. */
    if (common->bytes && link->rank == link->first_local &&
        bytes_on_machine(snapshots) > memory_available() / 2)
        return fail_as(ACCEL_ERROR_MEMORY, fault, "that is over half of the free memory");
    return common->bytes ? 0 : ACCEL_ERROR_MEMORY;
}

int snapshots_prepare(struct snapshots *snapshots, struct fault *fault) {
    struct group *group = snapshots->group;
    staging_stop(&snapshots->common);
    void *outgrown = snapshots->common.bytes;
    snapshots->common = (struct staging){0};
    unmap_own(snapshots);
    int result = make_plan(snapshots, false, fault);
    if (result < 0 || snapshots->never_stages)
        return result;
    result = collective_agree(&group->collective, CALL_START, map_staging(snapshots, fault), fault);
    if (result == ACCEL_ERROR_PEER) /* Another rank may not have finished with it. */
        machine_unmap(&group->machine, outgrown);
    else
        machine_release(&group->machine, outgrown);
    if (result != ACCEL_ERROR_MEMORY)
        return result;
    if (group->link->rank == 0 && group->link->attempt == 0 && group->link->members.group == 0)
        link_say(group->link,
                 "saving in the background needs %s, but %s; training will wait for saves",
                 number_format_bytes(bytes_on_machine(snapshots)).text, fault->text);
    machine_release(&group->machine, snapshots->common.bytes);
    snapshots->common.bytes = NULL;
    unmap_own(snapshots);
    return 0;
}

void snapshots_free(struct snapshots *snapshots) {
    staging_stop(&snapshots->common);
    unmap_own(snapshots);
    save_plan_free(&snapshots->plan);
}

/* Collective, and the barrier after which the staging area is free. */
static int agree_on_staging(struct snapshots *snapshots, bool *staged, struct fault *fault) {
    const struct link *link = snapshots->group->link;
    *staged = *staged && (link->rank != link->first_local || snapshots_have_room(snapshots));
    return collective_all_hold(&snapshots->group->collective, CALL_SAVE, staged, fault);
}

static int add_texts(const struct snapshots *snapshots, struct snapshot *snapshot,
                     struct fault *fault) {
    struct part *part = NULL;
    bool failed = false;
    if (snapshots->plan.model_parts > 1 &&
        (part = snapshot_add(snapshot, (struct part_name){INDEX_NAME}))) {
        save_plan_index(&snapshots->plan, snapshots->registry, &part->text);
        failed |= part->text.failed;
    }
    if (snapshots->config && (part = snapshot_add(snapshot, (struct part_name){CONFIG_NAME}))) {
        buffer_puts(&part->text, snapshots->config);
        failed |= part->text.failed;
    }
    return failed || snapshot->parts.failed ? fail_memory(fault) : 0;
}

/* The plan's parts for `writer`, into an empty snapshot. With `staged`, this worker also copies its
 * share of the machine's. */
static int add_planned(struct snapshots *snapshots, struct snapshot *snapshot, int writer,
                       bool staged, struct fault *fault) {
    const struct save_plan *plan = &snapshots->plan;
    size_t *places = calloc(plan->count + 1, sizeof *places);
    for (size_t i = 0; places && i < plan->count; i++) {
        places[i] = snapshot_count(snapshot);
        struct part *part =
            plan->parts[i].writer == writer ? snapshot_add(snapshot, plan->parts[i].name) : NULL;
        if (part)
            part->is_frozen = plan->parts[i].is_frozen;
    }
    int result = places && !snapshot->parts.failed ? 0 : fail_memory(fault);
    uint64_t offset = 0;
    for (size_t i = 0; result == 0 && i < snapshots->registry->count; i++) {
        const accel_tensor *tensor = snapshots->registry->tensors[i];
        int number = plan->part_of[i];
        struct part *part = number >= 0 && plan->parts[number].writer == writer
                                ? snapshot_part(snapshot, places[number])
                                : NULL;
        if (staged && is_staged_here(snapshots, i)) {
            struct place copy = {.data = snapshots->common.bytes + offset};
            result = staging_fill(&snapshots->common, tensor, offset, fault);
            if (result == 0 && part)
                result = part_refer(part, stored_as(tensor, copy, tensor->bytes), fault);
            offset += tensor->bytes;
        } else if (part) {
            result = part_capture(snapshot, part, tensor, staged, fault);
        }
    }
    free(places);
    return result < 0 || writer > 0 ? result : add_texts(snapshots, snapshot, fault);
}

/* With `staging`, the part refers to a copy that this makes there, from `*offset` on. */
static int add_shard(const struct snapshots *snapshots, struct staging *staging, uint64_t *offset,
                     struct snapshot *snapshot, int shard, struct fault *fault) {
    struct part *part = snapshot_add(snapshot, part_name_of_shard(shard));
    int result = part ? 0 : fail_memory(fault);
    for (size_t i = 0; result == 0 && i < snapshots->registry->count; i++) {
        const accel_tensor *tensor = snapshots->registry->tensors[i];
        if (!tensor->is_sharded || tensor->shard != shard)
            continue;
        struct place place = source_of(tensor);
        if (staging && tensor->bytes > 0) {
            place = (struct place){.data = staging->bytes + *offset};
            result = staging_fill(staging, tensor, *offset, fault);
            *offset += tensor->bytes;
        }
        if (result == 0)
            result = part_refer(part, stored_as(tensor, place, tensor->bytes), fault);
    }
    return result;
}

int snapshots_take_shard(const struct snapshots *snapshots, struct snapshot *snapshot, int shard,
                         struct fault *fault) {
    return add_shard(snapshots, NULL, NULL, snapshot, shard, fault);
}

static int add_shards(struct snapshots *snapshots, struct snapshot *snapshot, bool staged,
                      struct fault *fault) {
    struct group *group = snapshots->group;
    uint64_t offset = 0;
    int result = 0;
    for (int shard = 0; result == 0 && shard < group->link->workers; shard++) {
        int writer = writer_of_shard(snapshots, shard);
        if (!shard_is_owned_by(&group->whole, snapshots->registry->copies, shard, writer))
            result = collect_shard(&group->collective, snapshots->registry, snapshot, shard, writer,
                                   fault);
        else if (writer == group->link->rank)
            result = add_shard(snapshots, staged ? &snapshots->own : NULL, &offset, snapshot, shard,
                               fault);
    }
    return result;
}

int snapshots_take(struct snapshots *snapshots, struct snapshot *snapshot, bool *staged,
                   struct fault *fault) {
    struct group *group = snapshots->group;
    int result = agree_on_staging(snapshots, staged, fault);
    constants_look_again(snapshots->registry);
    if (result == 0)
        result = make_plan(snapshots, *snapshots->replicas_differ, fault);
    if (result < 0)
        return result;
    snapshots->common.is_resident |= *staged;
    snapshots->own.is_resident |= *staged;
    result = add_planned(snapshots, snapshot, group->link->rank, *staged, fault);
    if (result == 0 && registry_is_sharded(snapshots->registry))
        result = add_shards(snapshots, snapshot, *staged, fault);
    if (result == 0)
        result = collect_per_worker(&group->collective, snapshots->registry, snapshot, fault);
    return result < 0
               ? result
               : collective_barrier(&group->collective, (struct call){.kind = CALL_SAVE}, fault);
}

json_t *snapshots_writers(const struct snapshots *snapshots) {
    int workers = snapshots->group->link->workers;
    bool *writes = calloc((size_t)workers, sizeof *writes);
    json_t *writers = writes ? json_array() : NULL;
    for (size_t i = 0; writes && i < snapshots->plan.count; i++)
        writes[snapshots->plan.parts[i].writer] = true;
    for (int shard = 0; writes && registry_is_sharded(snapshots->registry) && shard < workers;
         shard++)
        writes[writer_of_shard(snapshots, shard)] = true;
    for (int rank = 0; writers && rank < workers; rank++) {
        if ((rank == 0 || writes[rank]) && json_array_append_new(writers, json_integer(rank)) < 0) {
            json_decref(writers);
            writers = NULL;
        }
    }
    free(writes);
    return writers;
}

int snapshots_take_replicated(struct snapshots *snapshots, struct snapshot *snapshot,
                              struct fault *fault) {
    constants_look_again(snapshots->registry);
    int result = make_plan(snapshots, true, fault);
    return result < 0 ? result : add_planned(snapshots, snapshot, 0, false, fault);
}
