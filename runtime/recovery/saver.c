#include "runtime/recovery/saver.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/clock.h"
#include "config/base/thread.h"
#include "runtime/protocol/result.h"
#include "runtime/recovery/constants.h"
#include "runtime/recovery/preflight.h"
#include "runtime/recovery/restore.h"
#include "runtime/store/cleanup.h"
#include "runtime/store/receipts.h"
#include "runtime/store/term.h"

/* Long enough to fault a large state in. Memory is also kept this long after a save, since a
 * program that asks for one often asks again. */
#define NEAR_NS (10 * NS_PER_S)

static struct collective *collective_of(const struct saver *saver) {
    return &saver->snapshots.group->collective;
}

static bool is_committer(const struct saver *saver) {
    return saver->store.link->rank == 0;
}

static bool sees_checkpoints(const struct saver *saver) {
    return saver->snapshots.shares_storage || link_is_on_first_node(saver->store.link);
}

static void await_thread(struct saver *saver) {
    if (saver->working)
        pthread_join(saver->thread, NULL);
    saver->working = false;
}

bool saver_is_writing(struct saver *saver) {
    if (saver->working && atomic_load(&saver->has_finished))
        await_thread(saver);
    return saver->working;
}

void saver_stop(struct saver *saver) {
    staging_stop(&saver->snapshots.common);
    staging_stop(&saver->snapshots.own);
    await_thread(saver);
}

void saver_free(struct saver *saver) {
    saver_stop(saver);
    snapshots_free(&saver->snapshots);
    manifest_free(&saver->manifest);
    json_decref(saver->writers);
}

void saver_expect(struct saver *saver, int64_t now_ns, int64_t next_save_in_ns) {
    struct snapshots *snapshots = &saver->snapshots;
    const struct link *link = saver->store.link;
    bool is_near = next_save_in_ns <= NEAR_NS;
    if (is_near && !snapshots->common.is_resident && snapshots_have_room(snapshots)) {
        staging_warm_up(&snapshots->common);
        staging_warm_up(&snapshots->own);
        saver->staged_at_ns = now_ns;
    }
    if (!is_near && snapshots->common.is_resident && now_ns - saver->staged_at_ns > NEAR_NS &&
        !saver_is_busy(saver)) {
        staging_give_back(&snapshots->common, link->rank == link->first_local);
        staging_give_back(&snapshots->own, true);
    }
}

static bool has_other_writers(const struct saver *saver) {
    return json_array_size(saver->writers) > 1;
}

static int write_with_receipt(struct saver *saver, struct fault *fault) {
    struct store *store = &saver->store;
    struct manifest *manifest = &saver->manifest;
    /* Only a regular save is worth completing after a failure. The others have failed the call. */
    if (has_other_writers(saver) && is_committer(saver) && manifest->kind == KIND_REGULAR &&
        receipts_announce(store, manifest, saver->writers, fault) < 0)
        return -1;
    if (store_write(store, &saver->snapshot, manifest->kind, manifest->files, fault) < 0)
        return -1;
    return has_other_writers(saver) ? receipts_leave(store, manifest->files, fault) : 0;
}

/* A rank with nothing to write need not even find the run folder. */
static void write_parts(struct saver *saver) {
    const struct link *link = saver->store.link;
    page_begin_disk_work(link->page, DISK_SAVING, snapshot_bytes(&saver->snapshot));
    if (!is_committer(saver) && snapshot_count(&saver->snapshot) == 0)
        saver->result = 0;
    else if (saver->result == 0)
        saver->result = write_with_receipt(saver, &saver->fault);
    if (saver->result < 0 && !is_committer(saver))
        fault_set(&saver->fault, "rank %d: %s", link->rank, saver->fault.text);
    snapshot_free(&saver->snapshot);
    page_set(link->page->disk_work, DISK_IDLE);
}

/* A regular save that has failed leaves no error behind. */
static void report_failure(struct saver *saver) {
    struct fault *fault = &saver->fault;
    bool is_for_good = term_has_ended(saver->store.link, fault);
    if (saver->name)
        fault_set(fault, "the checkpoint \"%s\" was not written: %s", saver->name, fault->text);
    else
        fault_set(fault, "step %" PRIu64 " was not saved: %s", saver->manifest.cursor.step,
                  fault->text);
    saver->result = saver->manifest.kind == KIND_REGULAR ? 0 : ACCEL_ERROR_CHECKPOINT;
    if (saver->result == 0)
        link_say(saver->store.link, "%s%s", fault->text,
                 is_for_good ? "" : "; earlier checkpoints stay, and training goes on");
}

static void commit(struct saver *saver) {
    struct store *store = &saver->store;
    page_set(store->link->page->disk_work, DISK_SAVING);
    store_follow(store);
    if (saver->result == 0 && has_other_writers(saver))
        saver->result =
            receipts_gather(store, saver->writers, saver->manifest.files, &saver->fault);
    if (saver->result == 0)
        saver->result =
            saver->name ? store_commit_named(store, &saver->manifest, saver->name, &saver->fault)
                        : store_commit(store, &saver->manifest, &saver->fault);
    if (saver->result < 0) {
        store_remove(store, store->hidden.text);
        report_failure(saver);
    }
    page_set(store->link->page->disk_work, DISK_IDLE);
}

static void *write_in_background(void *argument) {
    struct saver *saver = argument;
    write_parts(saver);
    atomic_store(&saver->has_finished, true);
    return NULL;
}

static void *commit_in_background(void *argument) {
    struct saver *saver = argument;
    commit(saver);
    atomic_store(&saver->has_finished, true);
    return NULL;
}

static void *do_both_in_background(void *saver) {
    write_parts(saver);
    return commit_in_background(saver);
}

/* Where there is no thread to be had, training waits. */
static void set_to_work(struct saver *saver, void *(*work)(void *)) {
    atomic_store(&saver->has_finished, false);
    saver->working = thread_start(&saver->thread, work, saver) == 0;
    if (!saver->working)
        work(saver);
}

/* Collective: leaves every rank with the first writer's failure, if there is one. */
static int await_writers(struct saver *saver, struct fault *fault) {
    await_thread(saver);
    saver->awaits_receipts = false;
    saver->result = collective_agree(collective_of(saver), CALL_SAVE,
                                     saver->result < 0 ? ACCEL_ERROR_CHECKPOINT : 0, &saver->fault);
    if (saver->result == 0 || saver->result == ACCEL_ERROR_CHECKPOINT)
        return 0;
    *fault = saver->fault;
    return saver->result;
}

int saver_collect(struct saver *saver, struct fault *fault) {
    if (!saver->awaits_receipts)
        return 0;
    int result = await_writers(saver, fault);
    if (result == 0 && is_committer(saver))
        set_to_work(saver, commit_in_background);
    return result;
}

/* Collective: waits until the save before is on disk, or has failed. */
static int settle(struct saver *saver, struct fault *fault) {
    int result = saver_collect(saver, fault);
    await_thread(saver);
    return result;
}

/* A job that was training all the same goes on after a restart, since the disk may recover. */
static int weigh_preflight(const struct saver *saver, int result, bool is_finished,
                           const struct fault *fault) {
    const struct link *link = saver->store.link;
    if (result != ACCEL_ERROR_CHECKPOINT || (!is_finished && link->attempt == 0))
        return result;
    if (!is_finished && is_committer(saver))
        link_say(link, "%s", fault->text);
    return 0;
}

int saver_open(struct saver *saver, bool is_finished, struct fault *fault) {
    int result = preflight_storage(saver->snapshots.group, &saver->store, &saver->token,
                                   &saver->snapshots.shares_storage, fault);
    return weigh_preflight(saver, result, is_finished, fault);
}

int saver_start(struct saver *saver, const struct manifest *resumed, bool is_finished,
                struct fault *fault) {
    const struct registry *registry = saver->snapshots.registry;
    constants_note_start(registry);
    saver->last_commit = resumed ? resumed->commit : 0;
    saver->store.has_saved = resumed && sees_checkpoints(saver);
    saver->last_step = resumed ? resumed->cursor.step : UINT64_MAX;
    saver->prepared_for = registry->count;
    int result = snapshots_prepare(&saver->snapshots, fault);
    if (result == 0 && is_committer(saver))
        result = weigh_preflight(
            saver, preflight_room(&saver->snapshots, &saver->store, resumed != NULL, fault),
            is_finished, fault);
    return collective_agree(collective_of(saver), CALL_START, result, fault);
}

void saver_inherit(struct saver *saver, const struct saver_legacy *legacy) {
    saver->token = legacy->token;
    saver->last_commit = legacy->last_commit;
    saver->snapshots.shares_storage = legacy->shares_storage;
    saver->store.has_saved = saver->last_commit > 0 && sees_checkpoints(saver);
    constants_note_start(saver->snapshots.registry);
}

int saver_reopen(struct saver *saver, uint64_t step, struct fault *fault) {
    struct collective *collective = collective_of(saver);
    saver_stop(saver);
    saver->awaits_receipts = saver->store.leaves_aside = false;
    buffer_append(collective_prepare(collective, (struct call){.kind = CALL_SAVE}),
                  &saver->last_commit, sizeof saver->last_commit);
    int result = collective_all_gather(collective, fault);
    if (result < 0)
        return result;
    for (int rank = 0; rank < saver->store.link->workers; rank++)
        saver->last_commit =
            max_u64(saver->last_commit, *(const uint64_t *)collective_part(collective, rank, NULL));
    /* No save has this hidden folder, so that all which the loss has cut short are cleared away. */
    struct fault ignored; /* The next save reports a folder that cannot be reached. */
    if (is_committer(saver) && store_locate(&saver->store, 0, &ignored) == 0) {
        receipts_salvage(&saver->store);
        store_recover(&saver->store);
        store_forget_shards(&saver->store);
    }
    constants_note_start(saver->snapshots.registry);
    saver->last_step = step;
    saver->prepared_for = saver->snapshots.registry->count;
    return snapshots_prepare(&saver->snapshots, fault);
}

/* An optimizer's state is often made only in the first step, and most of a checkpoint. */
int saver_prepare(struct saver *saver, struct fault *fault) {
    int result = settle(saver, fault);
    saver->prepared_for = saver->snapshots.registry->count;
    if (result == 0 && registry_is_sharded(saver->snapshots.registry))
        result = restore_check(NULL, saver->snapshots.registry, collective_of(saver), fault);
    if (result == 0)
        result = snapshots_prepare(&saver->snapshots, fault);
    if (result == 0 && is_committer(saver) &&
        preflight_room(&saver->snapshots, &saver->store, saver->last_commit > 0, fault) < 0)
        link_say(saver->store.link, "%s", fault->text);
    return result;
}

enum { ALREADY_SAVED = 1, TERM_ENDED };

/* Collective. A folder that cannot be reached just now fails this save, and one that has been
 * removed fails the run, since nothing could ever be saved again. So does the end of the term. */
static int begin_save(struct saver *saver, struct manifest *manifest, const char *name,
                      struct fault *fault) {
    int result = settle(saver, fault);
    manifest_free(&saver->manifest);
    saver->manifest = *manifest;
    *manifest = (struct manifest){0};
    if (result < 0)
        return result;
    saver->store.has_saved = saver->last_commit > 0 && sees_checkpoints(saver);
    saver->manifest.commit = ++saver->last_commit;
    saver->manifest.files = json_object();
    saver->name = name;
    saver->result = store_locate(&saver->store, saver->token + saver->last_commit, &saver->fault);
    int verdict = 0;
    if (saver->result == RUN_FOLDER_REMOVED)
        verdict = ACCEL_ERROR_CHECKPOINT;
    else if (is_committer(saver) && term_has_ended(saver->store.link, &saver->fault))
        verdict = TERM_ENDED;
    else if (is_committer(saver) && saver->result == 0 && !name &&
             saver->manifest.cursor.step == saver->last_step &&
             store_has(&saver->store, &saver->manifest))
        verdict = ALREADY_SAVED;
    saver->last_step = name ? saver->last_step : saver->manifest.cursor.step;
    buffer_append(collective_prepare(collective_of(saver), (struct call){.kind = CALL_SAVE}),
                  &verdict, sizeof verdict);
    result = collective_all_gather(collective_of(saver), fault);
    verdict = result < 0 ? result : *(const int *)collective_part(collective_of(saver), 0, NULL);
    if (result == 0 && verdict < 0)
        fault_set(fault, "the run folder %s has been removed, so the run cannot be saved",
                  saver->store.link->folder.path.text);
    if (verdict != TERM_ENDED)
        return verdict;
    *fault = saver->fault;
    return collective_agree(collective_of(saver), CALL_SAVE,
                            is_committer(saver) ? ACCEL_ERROR_CHECKPOINT : 0, fault);
}

/* Returns SAVER_NOT_WRITTEN on all ranks if rank 0 has been left with an error. */
static int share_outcome(struct saver *saver, struct fault *fault) {
    int result = is_committer(saver) ? saver->result : 0;
    if (result < 0)
        *fault = saver->fault;
    result = collective_agree(collective_of(saver), CALL_SAVE, result, fault);
    return result == ACCEL_ERROR_CHECKPOINT ? SAVER_NOT_WRITTEN : result;
}

static int save(struct saver *saver, struct manifest *manifest, const char *name,
                struct fault *fault) {
    bool in_background = manifest->kind == KIND_REGULAR;
    enum checkpoint_kind kind = manifest->kind;
    int result = begin_save(saver, manifest, name, fault);
    if (result == ALREADY_SAVED) {
        if (is_committer(saver) &&
            store_confirm(&saver->store, &saver->manifest, &saver->fault) < 0) {
            saver->manifest.kind = kind;
            report_failure(saver);
        }
        return share_outcome(saver, fault);
    }
    if (result == 0)
        result = snapshots_take(&saver->snapshots, &saver->snapshot, &in_background, fault);
    json_decref(saver->writers);
    saver->writers = result == 0 ? snapshots_writers(&saver->snapshots) : NULL;
    if (result == 0 && !saver->writers)
        result = fail_memory(fault);
    if (result < 0) {
        snapshot_free(&saver->snapshot);
        return result;
    }
    if (in_background) {
        saver->staged_at_ns = clock_now_ns();
        saver->awaits_receipts = has_other_writers(saver);
        if (has_other_writers(saver) || is_committer(saver))
            set_to_work(saver,
                        has_other_writers(saver) ? write_in_background : do_both_in_background);
        return 0;
    }
    write_parts(saver);
    if (has_other_writers(saver) && (result = await_writers(saver, fault)) < 0)
        return result;
    if (is_committer(saver))
        commit(saver);
    return share_outcome(saver, fault);
}

int saver_save(struct saver *saver, struct manifest *manifest, struct fault *fault) {
    int result = save(saver, manifest, NULL, fault);
    return result == SAVER_NOT_WRITTEN ? ACCEL_ERROR_CHECKPOINT : result;
}

int saver_save_named(struct saver *saver, struct manifest *manifest, const char *name,
                     struct fault *fault) {
    return save(saver, manifest, name, fault);
}
