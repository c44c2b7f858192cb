#include "runtime/store/store.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "runtime/store/cleanup.h"
#include "runtime/store/fenced.h"
#include "runtime/store/latest.h"
#include "runtime/store/reuse.h"
#include "runtime/store/term.h"
#include "runtime/store/writer.h"

/* The term has a folder in checkpoints/ only if that was there at its beginning, and still is. */
static struct path find_workspace(const struct store *store, const char *run_folder) {
    if (store->link->term == 0 || store->leaves_aside)
        return store->checkpoints;
    struct path inner = term_workspace(store->link, store->checkpoints.text);
    return access(inner.text, F_OK) == 0 ? inner : term_workspace(store->link, run_folder);
}

static int locate(struct store *store, const char *hidden_name, struct fault *fault) {
    struct path folder;
    int result = run_folder_locate(&store->link->folder, &folder, fault);
    if (result < 0)
        return result;
    struct path checkpoints = path_join(folder.text, CHECKPOINTS_FOLDER);
    /* A launcher says that itself. */
    if (store->link->fd < 0 && store->checkpoints.text[0] &&
        strcmp(checkpoints.text, store->checkpoints.text) != 0)
        link_say(store->link, "the run folder has been moved to %s, and the run goes on there",
                 folder.text);
    store->checkpoints = checkpoints;
    store->workspace = find_workspace(store, folder.text);
    store->hidden = path_join(store->workspace.text, hidden_name);
    return 0;
}

int store_locate(struct store *store, uint64_t token, struct fault *fault) {
    char name[48];
    snprintf(name, sizeof name, BEING_WRITTEN "-%016" PRIx64, token);
    return locate(store, name, fault);
}

/* If the folder cannot be found, the next file operation fails and says so. */
void store_follow(struct store *store) {
    struct path before = store->hidden;
    struct fault ignored;
    locate(store, path_last_part(before.text), &ignored);
}

/* It never makes the run folder itself, which would then be a second one, with no lock. */
static int make_checkpoints(const struct store *store) {
    struct path parent = store->checkpoints;
    if (mkdir(store->checkpoints.text, 0777) < 0)
        return errno == EEXIST ? 0 : -1;
    if (store->has_saved)
        link_say(store->link, "%s has gone, with every checkpoint in it; it is made anew",
                 store->checkpoints.text);
    return folder_sync(dirname(parent.text));
}

int store_make_folder(const struct store *store, const char *folder, struct fault *fault) {
    int made = mkdir(folder, 0777);
    /* A term's folder that is missing has been taken away, and must stay so. */
    if (made < 0 && errno == ENOENT &&
        strcmp(folder, path_join(store->checkpoints.text, path_last_part(folder)).text) == 0)
        made = make_checkpoints(store) < 0 ? -1 : mkdir(folder, 0777);
    return made < 0 && errno != EEXIST ? fail(fault, "cannot make %s: %s", folder, strerror(errno))
                                       : 0;
}

int store_write(struct store *store, const struct snapshot *snapshot, enum checkpoint_kind kind,
                json_t *files, struct fault *fault) {
    struct listing earlier = {0};
    store_follow(store);
    int result = store_make_folder(store, store->hidden.text, fault);
    for (size_t i = 0; result == 0 && i < snapshot_count(snapshot); i++) {
        struct part *part = snapshot_part(snapshot, i);
        if (part_count(part) == 0 && part->text.size == 0) /* a shard with no state */
            continue;
        if (part->is_frozen && !earlier.entries)
            listing_read(&earlier, store->checkpoints.text, fault);
        if (!part->is_frozen || !reuse_part(store, &earlier, part, kind, files))
            result = part_write(part, store->hidden.text, store->link->page, files, fault);
        store_follow(store);
    }
    listing_free(&earlier);
    return result;
}

/* A receipt shows only that its writer had the file, and somebody may have removed it since. */
static int check_parts(const struct store *store, json_t *files, struct fault *fault) {
    const char *name = NULL;
    json_t *packed = NULL;
    json_object_foreach (files, name, packed) {
        struct path path = path_join(store->hidden.text, name);
        struct file_record record;
        struct stat status;
        if (stat(path.text, &status) < 0)
            return fail(fault, "%s was written, but now: %s", path.text, strerror(errno));
        if (!file_record_unpack(packed, &record) || record.bytes != (uint64_t)status.st_size)
            return fail(fault, "%s has been changed since it was written", path.text);
    }
    return 0;
}

int store_seal(struct store *store, const struct manifest *manifest, struct fault *fault) {
    struct buffer text = {0};
    int result = check_parts(store, manifest->files, fault);
    if (result == 0)
        result = manifest_encode(manifest, &text, fault);
    if (result == 0)
        result = text_write(path_join(store->hidden.text, MANIFEST_NAME).text, &text, fault);
    buffer_free(&text);
    store_follow(store);
    if (result == 0 && folder_sync(store->hidden.text) < 0)
        result = fail(fault, "cannot sync %s: %s", store->hidden.text, strerror(errno));
    store_follow(store);
    return result;
}

void store_mark_latest(struct store *store, const char *name) {
    const char *workspace = store->workspace.text;
    struct path latest = latest_path(store->checkpoints.text), moved;
    struct fault fault;
    if (latest_is_in_the_way(latest.text) &&
        fenced_move_aside(workspace, latest.text, "old", &moved) == 0)
        link_say(store->link, "%s was not a link, and is now %s", latest.text, moved.text);
    bool points = latest_replace(latest.text, workspace, name, &fault) == 0;
    if (!points && !store->told_of_link)
        link_say(store->link, "%s", fault.text);
    store->told_of_link = !points;
}

/* What becomes of a checkpoint that has the name already. One with somebody's files is kept. */
enum predecessor {
    PREDECESSOR_KEPT,      /* under another name */
    PREDECESSOR_EXCHANGED, /* where the file system can do that; otherwise it is kept */
    PREDECESSOR_REMOVED,   /* always, since a name that is saved often would fill the disk */
};

/* A predecessor that is not kept is left in the hidden folder's place. */
static int put_in_place(const struct store *store, const char *path, enum predecessor predecessor,
                        struct fault *fault) {
    const char *hidden = store->hidden.text, *workspace = store->workspace.text;
    bool replacing = predecessor != PREDECESSOR_KEPT && holds_only_our_files(path);
    if (replacing && renameat2(AT_FDCWD, hidden, AT_FDCWD, path, RENAME_EXCHANGE) == 0)
        return 0;
    struct stat status;
    struct path moved;
    bool made_way =
        lstat(path, &status) == 0 && fenced_move_aside(workspace, path, "old", &moved) == 0;
    if (rename(hidden, path) < 0) {
        fault_set(fault, "cannot publish %s: %s", path, strerror(errno));
        if (made_way)
            fenced_rename(workspace, moved.text, path);
        return -1;
    }
    if (made_way &&
        !(replacing && predecessor == PREDECESSOR_REMOVED && rename(moved.text, hidden) == 0))
        link_say(store->link, "%s was in the way, and is now %s", path, moved.text);
    return 0;
}

static int publish(const struct store *store, const char *path, enum predecessor predecessor,
                   struct fault *fault) {
    /* Without a term, making the hidden folder has seen to this. */
    if (store_is_fenced(store) && make_checkpoints(store) < 0)
        return fail(fault, "cannot make %s: %s", store->checkpoints.text, strerror(errno));
    if (put_in_place(store, path, predecessor, fault) < 0)
        return -1;
    remove_receipts(store, path);
    return 0;
}

static int sync_checkpoints(const struct store *store, struct fault *fault) {
    return folder_sync(store->checkpoints.text) < 0
               ? fail(fault, "cannot sync %s: %s", store->checkpoints.text, strerror(errno))
               : 0;
}

int store_commit_named(struct store *store, const struct manifest *manifest, const char *name,
                       struct fault *fault) {
    store_recover(store);
    int result = store_seal(store, manifest, fault);
    if (result == 0)
        result = publish(store, path_join(store->checkpoints.text, name).text, PREDECESSOR_REMOVED,
                         fault);
    if (result == 0)
        result = sync_checkpoints(store, fault);
    store_remove(store, store->hidden.text);
    return result;
}

/* The run's newest checkpoint, if that is of the manifest's step. */
static const struct entry *same_step(const struct listing *listing,
                                     const struct manifest *manifest) {
    const struct entry *last = listing->count > 0 ? &listing->entries[0] : NULL;
    return last && last->commit > 0 && !last->renamed && last->run_id == manifest->run_id &&
                   last->step == manifest->cursor.step
               ? last
               : NULL;
}

bool store_has(const struct store *store, struct manifest *manifest) {
    struct listing listing;
    struct fault ignored;
    listing_read(&listing, store->checkpoints.text, &ignored);
    const struct entry *last = same_step(&listing, manifest);
    bool has = last && !manifest->supersedes && (!last->hooks_due || manifest->hooks_due);
    if (has)
        manifest->kind = last->kind;
    listing_free(&listing);
    return has;
}

/* `older` was listed before the manifest's checkpoint was published. */
static int conclude(struct store *store, const struct manifest *manifest,
                    const struct listing *older, bool is_new, struct fault *fault) {
    if (sync_checkpoints(store, fault) < 0)
        return -1;
    link_report(store->link, LINK_COMMITTED, is_new, manifest->cursor.step,
                checkpoint_kind_names[manifest->kind]);
    store_mark_latest(store, step_name(manifest->cursor.step).text);
    store_remove(store, store->hidden.text);
    store_prune(store, older, manifest);
    return 0;
}

int store_confirm(struct store *store, const struct manifest *manifest, struct fault *fault) {
    store_recover(store);
    struct listing older;
    int result = listing_read(&older, store->checkpoints.text, fault);
    if (result == 0)
        result = conclude(store, manifest, &older, false, fault);
    listing_free(&older);
    return result;
}

int store_commit(struct store *store, struct manifest *manifest, struct fault *fault) {
    /* A rescue may come before the next start has done this. */
    store_recover(store);
    struct listing older;
    int result = listing_read(&older, store->checkpoints.text, fault);
    /* The listing alone would not do: it misses a manifest that cannot be read just now. */
    if (older.count > 0)
        manifest->commit = max_u64(manifest->commit, older.entries[0].commit + 1);
    if (result == 0)
        result = store_seal(store, manifest, fault);
    if (result == 0)
        result = publish(
            store, path_join(store->checkpoints.text, step_name(manifest->cursor.step).text).text,
            same_step(&older, manifest) ? PREDECESSOR_EXCHANGED : PREDECESSOR_KEPT, fault);
    if (result == 0)
        result = conclude(store, manifest, &older, true, fault);
    listing_free(&older);
    return result;
}
