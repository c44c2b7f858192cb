#include "runtime/recovery/saver.h"

#include <inttypes.h>
#include <string.h>

#include "config/base/clock.h"
#include "config/base/memory.h"
#include "config/base/number.h"
#include "config/base/thread.h"
#include "runtime/protocol/result.h"
#include "runtime/store/aside.h"
#include "runtime/store/store.h"

/* Long enough to fault a large state in. Memory is also kept this long after a save, since a
 * program that asks for one often asks again. */
#define NEAR_NS (10 * NS_PER_S)

int saver_prepare(struct saver *saver, struct fault *fault) {
    const struct link *link = saver->machine->link;
    saver_stop(saver);
    void *outgrown = saver->staging.bytes;
    saver->staging = (struct staging){0};
    saver->prepared_for = saver->registry->count;
    uint64_t size = staging_size(saver->registry);
    int result = staging_allocate(&saver->staging, saver->machine, saver->registry, fault);
    /* Half, since the program and the gradient buffers have yet to touch much of theirs. */
    if (result == 0 && link->rank == 0 && size > memory_available() / 2)
        result = fail_as(ACCEL_ERROR_MEMORY, fault, "that is over half of the free memory");
    result = collective_agree(saver->collective, CALL_START, result, fault);
    if (result != ACCEL_ERROR_PEER) /* every rank has finished with it */
        machine_release(saver->machine, outgrown);
    if (result == ACCEL_ERROR_MEMORY) {
        machine_release(saver->machine, saver->staging.bytes);
        saver->staging.bytes = NULL;
        if (link->rank == 0 && link->attempt == 0)
            link_say(link,
                     "saving in the background needs %s, but %s; training will wait for saves",
                     number_format_bytes(size).text, fault->text);
        return 0;
    }
    return result;
}

static bool has_room_to_stage(const struct saver *saver) {
    return saver->staging.is_resident || saver->staging.size < memory_available();
}

void saver_expect(struct saver *saver, int64_t now_ns, int64_t next_save_in_ns) {
    struct staging *staging = &saver->staging;
    bool is_near = next_save_in_ns <= NEAR_NS;
    if (is_near && staging->bytes && !staging->is_resident && has_room_to_stage(saver)) {
        staging_warm_up(staging);
        saver->staged_at_ns = now_ns;
    }
    /* A rescue from a GPU needs it too, and must not find the memory taken by then. */
    if (!is_near && staging->is_resident && !saver->reads_gpu &&
        now_ns - saver->staged_at_ns > NEAR_NS && !saver_is_busy(saver))
        staging_give_back(staging, saver->machine->link->rank == 0);
}

static void await_writer(struct saver *saver) {
    if (saver->writing)
        pthread_join(saver->writer, NULL);
    saver->writing = false;
}

void saver_stop(struct saver *saver) {
    staging_stop(&saver->staging);
    await_writer(saver);
}

bool saver_is_busy(struct saver *saver) {
    if (saver->writing && atomic_load(&saver->written))
        await_writer(saver);
    return saver->writing;
}

static int commit(struct saver *saver, bool dispensable, struct fault *fault) {
    const struct link *link = saver->machine->link;
    const struct manifest *manifest = &saver->snapshot.manifest;
    int result = 0;
    if ((link_is_on_first_node(link) ? store_commit(link, &saver->snapshot, saver->keep, fault)
                                     : aside_write(link, &saver->snapshot, fault)) < 0)
        result = fail_as(ACCEL_ERROR_CHECKPOINT, fault, "step %" PRIu64 " was not saved: %s",
                         manifest->cursor.step, fault->text);
    if (result < 0 && dispensable) {
        link_say(link, "%s; earlier checkpoints stay, and training goes on", fault->text);
        result = 0;
    }
    snapshot_free(&saver->snapshot);
    return result;
}

static void *commit_in_background(void *argument) {
    struct saver *saver = argument;
    struct fault fault;
    commit(saver, true, &fault);
    atomic_store(&saver->written, true);
    return NULL;
}

/* Also the barrier after which the staging area is free. It clears `*staged` on all ranks if the
 * memory for that has been taken by something else since the start. */
static int compare_replicas(struct saver *saver, bool *equal, bool *staged, struct fault *fault) {
    const struct link *link = saver->machine->link;
    const struct registry *registry = saver->registry;
    struct buffer *message =
        collective_prepare(saver->collective, (struct call){.kind = CALL_SAVE});
    for (size_t i = 0; i < registry->count; i++)
        buffer_append(message, &(uint64_t){tensor_probe(registry->tensors[i])}, sizeof(uint64_t));
    buffer_append(message, &(uint64_t){*staged && (link->rank > 0 || has_room_to_stage(saver))},
                  sizeof(uint64_t));
    int result = collective_all_gather(saver->collective, fault);
    *staged = result == 0 &&
              ((const uint64_t *)collective_part(saver->collective, 0, NULL))[registry->count];
    *equal = true;
    for (int rank = 1; result == 0 && *equal && rank < link->workers; rank++) {
        const uint64_t *first = collective_part(saver->collective, 0, NULL);
        const uint64_t *other = collective_part(saver->collective, rank, NULL);
        size_t i = 0;
        while (i < registry->count && first[i] == other[i])
            i++;
        *equal = i == registry->count;
        if (!*equal && link->rank == 0 && !saver->warned_of_divergence)
            link_say(
                link,
                "\"%s\" is registered as replicated, but ranks 0 and %d hold different values; "
                "rank 0's are saved, and the result will depend on the workers",
                registry->tensors[i]->name, rank);
        saver->warned_of_divergence |= !*equal;
    }
    return result;
}

static int collect_from_workers(struct saver *saver, const accel_tensor *tensor,
                                struct fault *fault) {
    struct channel *channel = saver->collective->channel;
    bool collecting = channel->link->rank == 0;
    struct buffer own = {0};
    struct gathered all = {0};
    int result = tensor_append_bytes(tensor, &own, fault);
    if (result == 0 && collecting && !gathered_init(&all, channel->link->workers))
        result = fail_memory(fault);
    if (result == 0)
        result = channel->ops->gather(channel, own.data, own.size, collecting ? &all : NULL, fault);
    if (result == 0 && collecting) {
        for (int rank = 0; result == 0 && rank < channel->link->workers; rank++)
            result = snapshot_refer(&saver->snapshot, tensor, rank, gathered_part(&all, rank),
                                    all.sizes[rank], fault);
        if (result == 0) {
            result = snapshot_own(&saver->snapshot, all.bytes.data, fault);
            all.bytes = (struct buffer){0};
        }
    }
    buffer_free(&own);
    gathered_free(&all);
    return result;
}

/* With `staged` the snapshot does not depend on the program's memory. */
static int list_replicated(struct saver *saver, bool staged, struct fault *fault) {
    uint64_t offset = 0;
    int result = 0;
    for (size_t i = 0; result == 0 && i < saver->registry->count; i++) {
        const accel_tensor *tensor = saver->registry->tensors[i];
        if (tensor_is_staged(tensor) && (staged || tensor_is_on_host(tensor))) {
            const void *data = staged ? saver->staging.bytes + offset : tensor->data;
            result = snapshot_refer(&saver->snapshot, tensor, 0, data, tensor->bytes, fault);
            offset += tensor->bytes;
        } else if (!tensor->per_worker) {
            result = snapshot_copy(&saver->snapshot, tensor, fault);
        }
    }
    return result;
}

static int take_snapshot(struct saver *saver, bool *staged, struct fault *fault) {
    bool leading = saver->machine->link->rank == 0, equal = true;
    int result = compare_replicas(saver, &equal, staged, fault);
    if (*staged) {
        saver->staging.is_resident = true;
        saver->staged_at_ns = clock_now_ns();
    }
    if (*staged && (equal || leading))
        result = staging_fill(&saver->staging, saver->registry,
                              equal ? saver->staging.share : (struct range){0, UINT64_MAX}, fault);
    for (size_t i = 0; result == 0 && i < saver->registry->count; i++)
        if (saver->registry->tensors[i]->per_worker)
            result = collect_from_workers(saver, saver->registry->tensors[i], fault);
    if (result == 0 && leading)
        result = list_replicated(saver, *staged, fault);
    if (result == 0)
        result = collective_barrier(saver->collective, (struct call){.kind = CALL_SAVE}, fault);
    return result;
}

/* A GPU's tensors have to be copied in any case, and the staging area is there already. */
static bool stages_always(const struct saver *saver) {
    return saver->staging.bytes && saver->reads_gpu &&
           saver->prepared_for == saver->registry->count;
}

static void adopt(struct saver *saver, struct manifest *manifest) {
    await_writer(saver);
    saver->snapshot.manifest = *manifest;
    saver->snapshot.manifest.commit = ++saver->last_commit;
    *manifest = (struct manifest){0};
}

int saver_save(struct saver *saver, struct manifest *manifest, struct fault *fault) {
    bool leading = saver->machine->link->rank == 0;
    bool background = manifest->kind == KIND_REGULAR && saver->staging.bytes;
    adopt(saver, manifest);
    bool staged = background || stages_always(saver);
    int result = take_snapshot(saver, &staged, fault);
    background &= staged;
    if (result < 0 || !leading)
        snapshot_free(&saver->snapshot);
    if (result < 0)
        return result;
    if (leading && background) {
        atomic_store(&saver->written, false);
        saver->writing = thread_start(&saver->writer, commit_in_background, saver) == 0;
    }
    if (leading && !saver->writing)
        result = commit(saver, saver->snapshot.manifest.kind == KIND_REGULAR, fault);
    return background ? result : collective_agree(saver->collective, CALL_SAVE, result, fault);
}

int saver_save_named(struct saver *saver, struct manifest *manifest, const char *name,
                     struct fault *fault) {
    const struct link *link = saver->machine->link;
    adopt(saver, manifest);
    int result = take_snapshot(saver, &(bool){stages_always(saver)}, fault), written = 0;
    if (result == 0 && link->rank == 0 &&
        store_commit_named(link, &saver->snapshot, name, fault) < 0)
        written = fail_as(ACCEL_ERROR_CHECKPOINT, fault,
                          "the checkpoint \"%s\" was not written: %s", name, fault->text);
    snapshot_free(&saver->snapshot);
    if (result < 0)
        return result;
    result = collective_agree(saver->collective, CALL_SAVE, written, fault);
    return result == ACCEL_ERROR_CHECKPOINT ? SAVER_NOT_WRITTEN : result;
}

int saver_rescue(struct saver *saver, struct manifest *manifest, struct fault *fault) {
    adopt(saver, manifest);
    int result = stages_always(saver) ? staging_fill(&saver->staging, saver->registry,
                                                     (struct range){0, UINT64_MAX}, fault)
                                      : 0;
    if (result == 0)
        result = list_replicated(saver, stages_always(saver), fault);
    if (result == 0)
        return commit(saver, false, fault);
    snapshot_free(&saver->snapshot);
    return result;
}
