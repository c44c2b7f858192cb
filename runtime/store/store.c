#include "runtime/store/store.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "config/base/words.h"
#include "runtime/store/listing.h"
#include "runtime/store/writer.h"

#define BEING_WRITTEN ".accel-writing"
#define BEING_REMOVED ".accel-removing"
#define NEXT_LATEST ".accel-latest"

void store_remove(const struct link *link, const char *folder) {
    struct stat status;
    if (lstat(folder, &status) < 0 || !S_ISDIR(status.st_mode))
        return;
    unlink(path_join(folder, MANIFEST_NAME).text);
    for (size_t file = 0; file < FILE_COUNT; file++)
        unlink(path_join(folder, tensor_file_names[file]).text);
    /* NFS keeps a deleted file that is still open under another name: the folder must not block
     * the next save. */
    struct path moved;
    if (rmdir(folder) < 0 && errno == ENOTEMPTY && move_aside(folder, "left", &moved) == 0)
        link_say(link, "cannot empty %s, which is of no further use; remove it by hand",
                 moved.text);
}

static bool is_ours(const char *name) {
    for (size_t file = 0; file < FILE_COUNT; file++)
        if (strcmp(name, tensor_file_names[file]) == 0)
            return true;
    return strcmp(name, MANIFEST_NAME) == 0 || strcmp(name, ".") == 0 || strcmp(name, "..") == 0;
}

/* A link, or a folder to which somebody has added a file, is theirs now. */
static bool holds_only_our_files(const char *folder) {
    struct stat status;
    DIR *names = lstat(folder, &status) == 0 && S_ISDIR(status.st_mode) ? opendir(folder) : NULL;
    if (!names)
        return false;
    const struct dirent *name = readdir(names);
    while (name && is_ours(name->d_name))
        name = readdir(names);
    closedir(names);
    return !name;
}

static void discard(const struct link *link, const char *checkpoints, const char *name) {
    struct path path = path_join(checkpoints, name), hidden = path_join(checkpoints, BEING_REMOVED);
    if (!holds_only_our_files(path.text))
        return;
    if (rename(path.text, hidden.text) == 0)
        store_remove(link, hidden.text);
    else
        link_say(link, "cannot remove the old checkpoint %s: %s", path.text, strerror(errno));
}

/* `older` was listed before `newest` was published. A rescue never counts against `keep`, and is of
 * no use once anything newer exists. */
static void prune(const struct link *link, const char *checkpoints, const struct listing *older,
                  const struct manifest *newest, uint64_t keep) {
    uint64_t kept = newest->kind != KIND_RESCUE;
    for (size_t i = 0; i < older->count; i++) {
        const struct entry *entry = &older->entries[i];
        if (entry->state != ENTRY_READABLE || entry->renamed || entry->run_id != newest->run_id ||
            entry->step == newest->cursor.step)
            continue;
        if (entry->kind == KIND_RESCUE || (keep > 0 && ++kept > keep))
            discard(link, checkpoints, entry->name);
    }
}

void store_mark_latest(const struct link *link, const char *name) {
    struct path checkpoints = path_join(link->folder.path.text, CHECKPOINTS_FOLDER);
    struct path latest = path_join(checkpoints.text, "latest");
    struct path next = path_join(checkpoints.text, NEXT_LATEST), moved;
    struct stat status;
    /* A copy that followed links has made it a folder. */
    if (lstat(latest.text, &status) == 0 && !S_ISLNK(status.st_mode) &&
        move_aside(latest.text, "old", &moved) == 0)
        link_say(link, "%s was not a link, and is now %s", latest.text, moved.text);
    unlink(next.text);
    if (symlink(name, next.text) < 0 || rename(next.text, latest.text) < 0) {
        link_say(link, "cannot point %s at %s: %s; resuming does not need it", latest.text, name,
                 strerror(errno));
        unlink(next.text);
    }
}

/* What becomes of a checkpoint that has the name already. One with somebody's files is kept. */
enum predecessor {
    PREDECESSOR_KEPT,      /* under another name */
    PREDECESSOR_EXCHANGED, /* where the file system can do that; otherwise it is kept */
    PREDECESSOR_REMOVED,   /* always, since a name that is saved often would fill the disk */
};

/* A predecessor that is not kept is left at `hidden`. */
static int publish(const struct link *link, const char *hidden, const char *path,
                   enum predecessor predecessor, struct fault *fault) {
    if (folder_sync(hidden) < 0)
        return fail(fault, "cannot sync %s: %s", hidden, strerror(errno));
    bool replacing = predecessor != PREDECESSOR_KEPT && holds_only_our_files(path);
    if (replacing && renameat2(AT_FDCWD, hidden, AT_FDCWD, path, RENAME_EXCHANGE) == 0)
        return 0;
    struct stat status;
    struct path moved;
    bool made_way = lstat(path, &status) == 0 && move_aside(path, "old", &moved) == 0;
    if (rename(hidden, path) < 0) {
        fault_set(fault, "cannot publish %s: %s", path, strerror(errno));
        if (made_way)
            rename(moved.text, path);
        return -1;
    }
    if (made_way &&
        !(replacing && predecessor == PREDECESSOR_REMOVED && rename(moved.text, hidden) == 0))
        link_say(link, "%s was in the way, and is now %s", path, moved.text);
    return 0;
}

/* If `name` is missing, gives it back to the checkpoint that was last moved out of its way. */
static void put_back(const struct link *link, const char *checkpoints, const char *name) {
    struct path path = path_join(checkpoints, name), last = {""}, next;
    if (access(path.text, F_OK) == 0)
        return;
    for (int serial = 1;; serial++) {
        snprintf(next.text, sizeof next.text, "%.4000s.old-%d", path.text, serial);
        if (access(next.text, F_OK) < 0)
            break;
        last = next;
    }
    if (last.text[0] && rename(last.text, path.text) == 0)
        link_say(link, "the replacing of %s was cut short, so it is back in its place", path.text);
}

static void put_back_named(const struct link *link, const char *checkpoints) {
    struct dirent **names = NULL;
    int count = scandir(checkpoints, &names, NULL, NULL);
    for (int i = 0; i < count; i++) {
        char *name = names[i]->d_name;
        if (ends_with(name, ".old-1")) {
            *strrchr(name, '.') = '\0';
            if (is_checkpoint_name(name))
                put_back(link, checkpoints, name);
        }
        free(names[i]);
    }
    free((void *)names);
}

void store_recover(const struct link *link) {
    struct path checkpoints = path_join(link->folder.path.text, CHECKPOINTS_FOLDER);
    if (access(path_join(checkpoints.text, BEING_WRITTEN).text, F_OK) < 0)
        return;
    char name[32] = "";
    if (readlink(path_join(link->folder.path.text, LATEST_LINK).text, name, sizeof name - 1) > 0)
        put_back(link, checkpoints.text, name);
    put_back_named(link, checkpoints.text);
}

static int write_and_publish(const struct link *link, const char *checkpoints, const char *name,
                             struct snapshot *snapshot, enum predecessor predecessor,
                             struct fault *fault) {
    struct path hidden = path_join(checkpoints, BEING_WRITTEN);
    if (folder_make(checkpoints) < 0 || mkdir(hidden.text, 0777) < 0)
        return fail(fault, "cannot make %s: %s", hidden.text, strerror(errno));
    int result = write_snapshot(snapshot, hidden.text, &link->page->progress, fault);
    if (result == 0)
        result = publish(link, hidden.text, path_join(checkpoints, name).text, predecessor, fault);
    if (result < 0)
        store_remove(link, hidden.text);
    return result;
}

/* Clears up after a writer that died. A rescue may come before the next start has done so. */
static void remove_leftovers(const struct link *link, const char *checkpoints) {
    store_recover(link);
    store_remove(link, path_join(checkpoints, BEING_WRITTEN).text);
    store_remove(link, path_join(checkpoints, BEING_REMOVED).text);
}

int store_commit_named(const struct link *link, struct snapshot *snapshot, const char *name,
                       struct fault *fault) {
    struct path checkpoints = path_join(link->folder.path.text, CHECKPOINTS_FOLDER);
    remove_leftovers(link, checkpoints.text);
    if (write_and_publish(link, checkpoints.text, name, snapshot, PREDECESSOR_REMOVED, fault) < 0)
        return -1;
    if (folder_sync(checkpoints.text) < 0)
        return fail(fault, "cannot sync %s: %s", checkpoints.text, strerror(errno));
    store_remove(link, path_join(checkpoints.text, BEING_WRITTEN).text);
    return 0;
}

int store_commit(const struct link *link, struct snapshot *snapshot, uint64_t keep,
                 struct fault *fault) {
    struct path checkpoints = path_join(link->folder.path.text, CHECKPOINTS_FOLDER);
    struct manifest *manifest = &snapshot->manifest;
    char name[32];
    snprintf(name, sizeof name, "step-%" PRIu64, manifest->cursor.step);

    /* Even if there turns out to be nothing to write. */
    remove_leftovers(link, checkpoints.text);

    struct listing older;
    int result = listing_read(&older, checkpoints.text, fault);
    const struct entry *last = older.count > 0 ? &older.entries[0] : &(struct entry){0};
    bool exists = last->commit > 0 && !last->renamed && last->run_id == manifest->run_id &&
                  last->step == manifest->cursor.step;
    bool writes = !exists || manifest->supersedes || (last->hooks_due && !manifest->hooks_due);
    /* The listing alone would not do: it misses a manifest that cannot be read just now. */
    manifest->commit = max_u64(manifest->commit, last->commit + 1);
    if (!writes)
        manifest->kind = last->kind;
    if (result == 0 && writes)
        result = write_and_publish(link, checkpoints.text, name, snapshot,
                                   exists ? PREDECESSOR_EXCHANGED : PREDECESSOR_KEPT, fault);
    if (result == 0 && folder_sync(checkpoints.text) < 0)
        result = fail(fault, "cannot sync %s: %s", checkpoints.text, strerror(errno));
    if (result == 0) {
        link_report(link, LINK_COMMITTED, writes, manifest->cursor.step,
                    checkpoint_kind_names[manifest->kind]);
        store_mark_latest(link, name);
        store_remove(link, path_join(checkpoints.text, BEING_WRITTEN).text);
        prune(link, checkpoints.text, &older, manifest, keep);
    }
    listing_free(&older);
    return result;
}
