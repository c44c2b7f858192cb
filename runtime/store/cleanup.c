#include "runtime/store/cleanup.h"

#include <errno.h>
#include <libgen.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "config/base/names.h"
#include "config/base/words.h"
#include "runtime/store/fence.h"
#include "runtime/store/fenced.h"

#define BEING_REMOVED ".accel-removing"
/* The name under which format 1's writer put together a rescue that it left aside. */
#define HIDDEN_ASIDE ".aside-attempt-"

static struct names names_in(const char *folder) {
    return names_read(folder, any_name, alphasort);
}

static bool is_folder(const char *path) {
    struct stat status;
    return lstat(path, &status) == 0 && S_ISDIR(status.st_mode);
}

void store_remove(const struct store *store, const char *folder) {
    if (!is_folder(folder))
        return;
    struct names names = names_in(folder);
    for (int i = 0; i < names.count; i++) {
        const char *name = names.list[i]->d_name;
        if (strcmp(name, MANIFEST_NAME) == 0 || part_kind_of(name) != PART_UNKNOWN ||
            ends_with(name, RECEIPT_SUFFIX))
            unlink(path_join(folder, name).text);
        link_progress(store->link);
    }
    names_free(names);
    /* NFS keeps a deleted file that is still open under another name: the folder must not block
     * the next removal. */
    struct path moved;
    if (rmdir(folder) < 0 && errno == ENOTEMPTY && move_aside(folder, "left", &moved) == 0)
        link_say(store->link, "cannot empty %s, which is of no further use; remove it by hand",
                 moved.text);
}

static void remove_receipt(const struct store *store, const char *path) {
    struct path hidden = path_join(store->workspace.text, ".accel-receipt");
    if (!store_is_fenced(store))
        unlink(path);
    else if (rename(path, hidden.text) == 0)
        unlink(hidden.text);
}

void remove_receipts(const struct store *store, const char *folder) {
    struct names names = names_in(folder);
    for (int i = 0; i < names.count; i++)
        if (ends_with(names.list[i]->d_name, RECEIPT_SUFFIX))
            remove_receipt(store, path_join(folder, names.list[i]->d_name).text);
    names_free(names);
}

/* Without a manifest to go by, as in one that is damaged, the names must do. */
bool holds_only_our_files(const char *folder) {
    if (!is_folder(folder))
        return false;
    struct manifest manifest;
    struct fault ignored;
    bool is_listed = entry_read_manifest(folder, &manifest, &ignored) == ENTRY_READABLE;
    struct names names = names_in(folder);
    bool is_ours = names.count >= 0;
    for (int i = 0; i < names.count; i++) {
        const char *name = names.list[i]->d_name;
        is_ours &= strcmp(name, MANIFEST_NAME) == 0 || ends_with(name, RECEIPT_SUFFIX) ||
                   (is_listed ? json_object_get(manifest.files, name) != NULL
                              : part_kind_of(name) < PART_KINDS);
    }
    names_free(names);
    manifest_free(&manifest);
    return is_ours;
}

void store_discard(const struct store *store, const char *path) {
    struct path hidden = path_join(store->workspace.text, BEING_REMOVED);
    if (!holds_only_our_files(path))
        return;
    if (rename(path, hidden.text) == 0)
        store_remove(store, hidden.text);
    else
        link_say(store->link, "cannot remove the old checkpoint %s: %s", path, strerror(errno));
}

static bool is_trusted(const struct manifest *newest, uint64_t step, bool is_suspect) {
    return !is_suspect && (!newest->is_audited || step <= newest->last_audit);
}

/* A rescue never counts against `keep`, and is of no use once anything newer exists. But the last
 * checkpoint that the checks trust stays, whatever its kind. */
void store_prune(const struct store *store, const struct listing *older,
                 const struct manifest *newest) {
    uint64_t kept = newest->kind != KIND_RESCUE;
    bool has_trusted = is_trusted(newest, newest->cursor.step, newest->suspicion != NULL);
    for (size_t i = 0; i < older->count; i++) {
        const struct entry *entry = &older->entries[i];
        if (entry->state != ENTRY_READABLE || entry->renamed || entry->run_id != newest->run_id ||
            entry->step == newest->cursor.step)
            continue;
        bool is_last_trusted = !has_trusted && is_trusted(newest, entry->step, entry->is_suspect);
        has_trusted |= is_last_trusted;
        bool is_for_good =
            entry->is_kept || (store->keep_every > 0 && entry->step % store->keep_every == 0);
        bool is_spare =
            entry->kind == KIND_RESCUE || (store->keep > 0 && ++kept > store->keep && !is_for_good);
        if (is_spare && !is_last_trusted)
            store_discard(store, path_join(store->checkpoints.text, entry->name).text);
    }
}

/* A step that has merely been pruned is older than the rest. */
static bool is_newest(const struct store *store, const char *path) {
    struct manifest manifest;
    struct listing listing;
    struct fault ignored;
    bool is_readable = entry_read_manifest(path, &manifest, &ignored) == ENTRY_READABLE;
    bool newest = listing_read(&listing, store->checkpoints.text, &ignored) == 0 && is_readable &&
                  (listing.count == 0 || listing.entries[0].commit < manifest.commit);
    listing_free(&listing);
    manifest_free(&manifest);
    return newest;
}

/* If `name` is missing, gives it back to the checkpoint that was last moved out of its way. */
static void put_back(const struct store *store, const char *name) {
    struct path path = path_join(store->checkpoints.text, name), last = {""}, next;
    if (access(path.text, F_OK) == 0)
        return;
    for (int serial = 1;; serial++) {
        snprintf(next.text, sizeof next.text, "%.4000s.old-%d", path.text, serial);
        if (access(next.text, F_OK) < 0)
            break;
        last = next;
    }
    bool was_replaced =
        starts_with(name, "step-") ? is_newest(store, last.text) : is_checkpoint_name(name);
    if (was_replaced && fenced_rename(store->workspace.text, last.text, path.text) == 0)
        link_say(store->link, "the replacing of %s was cut short, so it is back in its place",
                 path.text);
}

static bool is_leftover(const struct store *store, const char *name) {
    return (starts_with(name, BEING_WRITTEN) || starts_with(name, BEING_REMOVED) ||
            starts_with(name, HIDDEN_ASIDE)) &&
           !strstr(name, ".left-") && strcmp(name, path_last_part(store->hidden.text)) != 0;
}

static bool is_left_shards(const struct store *store, const char *name) {
    (void)store;
    return starts_with(name, LEFT_SHARDS) && !strstr(name, ".left-");
}

static void take_all(const struct store *store,
                     bool (*is_wanted)(const struct store *, const char *)) {
    if (!store_is_fenced(store))
        return;
    struct names names = names_in(store->checkpoints.text);
    for (int i = 0; i < names.count; i++) {
        struct path path = path_join(store->checkpoints.text, names.list[i]->d_name), taken;
        if (is_wanted(store, names.list[i]->d_name) && is_folder(path.text))
            fenced_take(store->workspace.text, path.text, &taken);
    }
    names_free(names);
}

void store_forget_shards(const struct store *store) {
    take_all(store, is_left_shards);
    struct names names = names_in(store->workspace.text);
    for (int i = 0; i < names.count; i++)
        if (is_left_shards(store, names.list[i]->d_name))
            store_remove(store, path_join(store->workspace.text, names.list[i]->d_name).text);
    names_free(names);
}

void store_gather(const struct store *store) {
    struct path checkpoints = store->checkpoints;
    if (store_is_fenced(store))
        fence_undo_renames(dirname(checkpoints.text), store->link->term);
    take_all(store, is_leftover);
}

static void put_all_back(const struct store *store) {
    struct names names = names_in(store->checkpoints.text);
    for (int i = 0; i < names.count; i++) {
        char *name = names.list[i]->d_name;
        if (ends_with(name, ".old-1")) {
            *strrchr(name, '.') = '\0';
            put_back(store, name);
        }
    }
    names_free(names);
}

void store_recover(const struct store *store) {
    store_gather(store);
    struct names names = names_in(store->workspace.text);
    bool was_cut_short = false;
    for (int i = 0; i < names.count; i++)
        was_cut_short |= starts_with(names.list[i]->d_name, BEING_WRITTEN) &&
                         is_leftover(store, names.list[i]->d_name);
    if (was_cut_short)
        put_all_back(store);
    for (int i = 0; i < names.count; i++)
        if (is_leftover(store, names.list[i]->d_name))
            store_remove(store, path_join(store->workspace.text, names.list[i]->d_name).text);
    names_free(names);
}
