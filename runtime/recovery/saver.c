#include "runtime/recovery/saver.h"

#include <inttypes.h>
#include <string.h>

#include "config/base/memory.h"
#include "config/base/number.h"
#include "config/base/thread.h"
#include "runtime/protocol/result.h"
#include "runtime/store/aside.h"
#include "runtime/store/store.h"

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
    if (result == 0 && saver->periodic)
        staging_warm_up(&saver->staging);
    return result;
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

/* Also the barrier after which the staging area is free. */
static int compare_replicas(struct saver *saver, bool *equal, struct fault *fault) {
    const struct link *link = saver->machine->link;
    const struct registry *registry = saver->registry;
    struct buffer *message =
        collective_prepare(saver->collective, (struct call){.kind = CALL_SAVE});
    for (size_t i = 0; i < registry->count; i++)
        buffer_append(message, &(uint64_t){tensor_probe(registry->tensors[i])}, sizeof(uint64_t));
    int result = collective_all_gather(saver->collective, fault);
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
    struct transport *transport = saver->collective->transport;
    bool collecting = transport->link->rank == 0;
    struct buffer own = {0};
    struct gathered all = {0};
    int result = tensor_append_bytes(tensor, &own, fault);
    if (result == 0 && collecting && !gathered_init(&all, transport->link->workers))
        result = fail_memory(fault);
    if (result == 0)
        result =
            transport->ops->gather(transport, own.data, own.size, collecting ? &all : NULL, fault);
    if (result == 0 && collecting) {
        for (int rank = 0; result == 0 && rank < transport->link->workers; rank++)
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

static int take_snapshot(struct saver *saver, bool staged, struct fault *fault) {
    bool leading = saver->machine->link->rank == 0, equal = true;
    int result = compare_replicas(saver, &equal, fault);
    if (result == 0 && staged && (equal || leading))
        result = staging_fill(&saver->staging, saver->registry,
                              equal ? saver->staging.share : (struct range){0, UINT64_MAX}, fault);
    for (size_t i = 0; result == 0 && i < saver->registry->count; i++)
        if (saver->registry->tensors[i]->per_worker)
            result = collect_from_workers(saver, saver->registry->tensors[i], fault);
    if (result == 0 && leading)
        result = list_replicated(saver, staged, fault);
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
    int result = take_snapshot(saver, background || stages_always(saver), fault);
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
    int result = take_snapshot(saver, stages_always(saver), fault), written = 0;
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
