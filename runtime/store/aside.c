#include "runtime/store/aside.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "config/base/names.h"
#include "config/base/words.h"
#include "runtime/store/cleanup.h"
#include "runtime/store/fenced.h"
#include "runtime/store/metrics_lines.h"
#include "runtime/store/reader.h"
#include "runtime/store/writer.h"

int aside_commit(struct store *store, const struct manifest *manifest, struct fault *fault) {
    char name[96];
    snprintf(name, sizeof name, ASIDE_PREFIX "%" PRIu64 "-step-%" PRIu64 "-rank-%d",
             manifest->attempt, manifest->cursor.step, store->link->rank);
    if (store_seal(store, manifest, fault) < 0)
        return -1;
    struct path path = path_join(store->checkpoints.text, name);
    if (rename(store->hidden.text, path.text) < 0 || folder_sync(store->checkpoints.text) < 0)
        return fail(fault, "cannot write %s: %s", path.text, strerror(errno));
    return 0;
}

/* One that has been found damaged has a dot in its name. */
static int is_aside(const struct dirent *entry) {
    return starts_with(entry->d_name, ASIDE_PREFIX) && !strchr(entry->d_name, '.');
}

/* Gives it the next commit number, and only then the name that makes it count. */
static int publish(const struct store *store, struct checkpoint *aside, uint64_t commit,
                   struct fault *fault) {
    const char *checkpoints = store->checkpoints.text, *workspace = store->workspace.text;
    struct path path = path_join(checkpoints, step_name(aside->manifest.cursor.step).text);
    struct path draft = path_join(workspace, ".accel-manifest");
    struct buffer text = {0};
    aside->manifest.commit = commit;
    int result = manifest_encode(&aside->manifest, &text, fault);
    unlink(draft.text);
    if (result == 0)
        result = text_write(draft.text, &text, fault);
    if (result == 0 &&
        (rename(draft.text, path_join(aside->path.text, MANIFEST_NAME).text) < 0 ||
         folder_sync(aside->path.text) < 0 ||
         fenced_rename(workspace, aside->path.text, path.text) < 0 || folder_sync(checkpoints) < 0))
        result = fail(fault, "%s", strerror(errno));
    unlink(draft.text);
    buffer_free(&text);
    return result;
}

/* The newest commit's manifest, or a zeroed one. */
static void read_newest(const char *checkpoints, struct manifest *newest) {
    struct listing listing;
    struct fault ignored;
    manifest_free(newest);
    if (listing_read(&listing, checkpoints, &ignored) == 0 && listing.count > 0 &&
        entry_read_manifest(path_join(checkpoints, listing.entries[0].name).text, newest,
                            &ignored) != ENTRY_READABLE)
        manifest_free(newest);
    listing_free(&listing);
}

/* An earlier release removed one without hiding it first, and began with its manifest. */
static void set_apart(const struct store *store, const char *path, const char *problem) {
    struct path moved;
    if (access(path_join(path, MANIFEST_NAME).text, F_OK) < 0 && errno == ENOENT)
        store_discard(store, path);
    else if (fenced_move_aside(store->workspace.text, path, "damaged", &moved) == 0)
        link_say(store->link, "the rescue %s is damaged: %s; it is kept as %s", path, problem,
                 path_last_part(moved.text));
}

/* Two attempts that resume from one checkpoint have the same number. If the later has rewound the
 * metrics, a rescue by the earlier would leave a gap in them that no step fills. */
static bool is_behind_a_rewind(const struct store *store, const struct manifest *rescue,
                               const struct manifest *newest) {
    int fd = openat(store->link->folder.fd, METRICS_FILE, O_RDONLY | O_CLOEXEC);
    bool is_behind = fd >= 0 && !metrics_reach(fd, rescue) && metrics_reach(fd, newest);
    close_fd(&fd);
    return is_behind;
}

static void consider(const struct store *store, const char *path, struct manifest *newest) {
    const struct link *link = store->link;
    const char *checkpoints = store->checkpoints.text;
    struct checkpoint aside;
    struct fault fault;
    int result = checkpoint_open(&aside, path, &fault);
    const struct manifest *manifest = &aside.manifest;
    bool any = newest->commit > 0, ours = !any || manifest->run_id == newest->run_id;
    bool overtaken = any && (manifest->attempt < newest->attempt ||
                             manifest->cursor.step <= newest->cursor.step ||
                             (result == 0 && is_behind_a_rewind(store, manifest, newest)));
    bool adopts = ours && !overtaken;
    if (result == 0 && adopts)
        result = checkpoint_verify(&aside, true, link->page, &fault);
    if (result == CHECKPOINT_DAMAGED) {
        set_apart(store, path, fault.text);
    } else if (result < 0 || (adopts && publish(store, &aside, newest->commit + 1, &fault) < 0)) {
        link_say(link, "cannot adopt the rescue %s: %s", path, fault.text);
    } else if (adopts) {
        link_say(link, "adopted step %" PRIu64 ", which another machine had rescued",
                 manifest->cursor.step);
    } else if (ours) {
        store_discard(store, path);
    }
    checkpoint_close(&aside);
    read_newest(checkpoints, newest);
}

void aside_adopt(const struct store *store) {
    const struct path checkpoints = store->checkpoints;
    struct names names = names_read(checkpoints.text, is_aside, versionsort);
    struct manifest newest = {0};
    if (names.count > 0)
        read_newest(checkpoints.text, &newest);
    /* The latest attempt's furthest step comes first, and overtakes the rest. */
    for (int i = names.count - 1; i >= 0; i--)
        consider(store, path_join(checkpoints.text, names.list[i]->d_name).text, &newest);
    names_free(names);
    manifest_free(&newest);
}
