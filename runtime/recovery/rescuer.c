#include "runtime/recovery/rescuer.h"

#include <inttypes.h>

#include "runtime/protocol/result.h"
#include "runtime/store/aside.h"
#include "runtime/store/cleanup.h"
#include "runtime/store/left_shards.h"
#include "runtime/store/receipts.h"
#include "runtime/store/term.h"

/* Neither a save that was under way nor an earlier rescuer has had this hidden folder. */
static int locate(struct saver *saver, struct fault *fault) {
    uint64_t rescuer = (uint64_t)saver->store.link->rank + 1;
    saver->store.leaves_aside = !link_is_on_first_node(saver->store.link);
    return store_locate(&saver->store, saver->token + (rescuer << 40), fault);
}

static bool owns(const struct saver *saver, int shard) {
    return registry_owns_shard(saver->snapshots.registry, shard);
}

static bool is_saved_already(const struct saver *saver, struct manifest *manifest) {
    return manifest->kind != KIND_NAMED && store_has(&saver->store, manifest);
}

void rescuer_forget_shards(struct saver *saver) {
    struct fault ignored;
    if (locate(saver, &ignored) == 0)
        store_forget_shards(&saver->store);
}

static int leave_shard(struct saver *saver, const char *folder, int shard, struct fault *fault) {
    struct snapshot snapshot = {0};
    int result = snapshots_take_shard(&saver->snapshots, &snapshot, shard, fault);
    page_begin_disk_work(saver->store.link->page, DISK_SAVING, snapshot_bytes(&snapshot));
    if (result == 0)
        result = left_shards_put(&saver->store, folder, snapshot_part(&snapshot, 0), fault);
    page_set(saver->store.link->page->disk_work, DISK_IDLE);
    snapshot_free(&snapshot);
    return result;
}

/* Each begins with the shard that it is the first owner of, so that all write at once. */
int rescuer_leave_shards(struct saver *saver, struct manifest *manifest, struct fault *fault) {
    const struct link *link = saver->store.link;
    int result = locate(saver, fault);
    struct path folder = left_shards_folder(&saver->store, saver->token, manifest);
    bool is_needed = result == 0 && !is_saved_already(saver, manifest);
    for (int i = 0; is_needed && result == 0 && i < link->workers; i++)
        if (owns(saver, (link->rank + i) % link->workers))
            result = leave_shard(saver, folder.text, (link->rank + i) % link->workers, fault);
    manifest_free(manifest);
    return result;
}

/* A shard whose writer died may still be this worker's own. */
static int take_shards(struct saver *saver, struct manifest *manifest, struct snapshot *snapshot,
                       struct fault *fault) {
    struct path folder = left_shards_folder(&saver->store, saver->token, manifest);
    int result = store_make_folder(&saver->store, saver->store.hidden.text, fault),
        copies = saver->snapshots.registry->copies;
    for (int shard = 0; result == 0 && shard < saver->store.link->workers; shard++) {
        if (left_shards_take(&saver->store, folder.text, shard, manifest->files))
            continue;
        result = owns(saver, shard)
                     ? snapshots_take_shard(&saver->snapshots, snapshot, shard, fault)
                     : fail(fault,
                            "no survivor could give rank %d's shard of the optimizer's state "
                            "(training.shard_copies = %d)",
                            shard, copies);
    }
    return result;
}

static int write_rest(struct saver *saver, struct manifest *manifest, const char *name,
                      struct fault *fault) {
    struct store *store = &saver->store;
    struct snapshot snapshot = {0};
    int result = snapshots_take_replicated(&saver->snapshots, &snapshot, fault);
    page_begin_disk_work(store->link->page, DISK_SAVING, snapshot_bytes(&snapshot));
    if (result == 0 && registry_is_sharded(saver->snapshots.registry))
        result = take_shards(saver, manifest, &snapshot, fault);
    if (result == 0)
        result = store_write(store, &snapshot, manifest->kind, manifest->files, fault);
    if (result == 0 && name)
        result = store_commit_named(store, manifest, name, fault);
    else if (result == 0)
        result = link_is_on_first_node(store->link) ? store_commit(store, manifest, fault)
                                                    : aside_commit(store, manifest, fault);
    if (result < 0)
        store_remove(store, store->hidden.text);
    page_set(store->link->page->disk_work, DISK_IDLE);
    snapshot_free(&snapshot);
    return result;
}

int rescuer_save(struct saver *saver, struct manifest *manifest, const char *name,
                 struct fault *fault) {
    struct store *store = &saver->store;
    manifest->commit = ++saver->last_commit;
    manifest->files = json_object();
    int result = locate(saver, fault);
    bool commits = result == 0 && link_is_on_first_node(store->link);
    /* A save that the failure cut short would take the room that this one needs. */
    if (commits) {
        receipts_salvage(store);
        store_recover(store);
    }
    if (result == 0 && is_saved_already(saver, manifest))
        result = commits ? store_confirm(store, manifest, fault) : 0;
    else if (result == 0)
        result = write_rest(saver, manifest, name, fault);
    if (commits)
        store_forget_shards(store);
    if (result < 0 && commits)
        term_has_ended(store->link, fault);
    if (result < 0 && name)
        result = fail_as(ACCEL_ERROR_CHECKPOINT, fault, "the checkpoint \"%s\" was not written: %s",
                         name, fault->text);
    else if (result < 0)
        result = fail_as(ACCEL_ERROR_CHECKPOINT, fault, "step %" PRIu64 " was not saved: %s",
                         manifest->cursor.step, fault->text);
    manifest_free(manifest);
    return result;
}
