#include "runtime/store/aside.h"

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
#include "runtime/store/reader.h"
#include "runtime/store/store.h"
#include "runtime/store/writer.h"

#define PREFIX "aside-attempt-"

int aside_write(const struct link *link, struct snapshot *snapshot, struct fault *fault) {
    struct path checkpoints = path_join(link->folder.path.text, CHECKPOINTS_FOLDER);
    char name[96];
    snprintf(name, sizeof name, "." PREFIX "%" PRIu64 "-step-%" PRIu64 "-rank-%d",
             snapshot->manifest.attempt, snapshot->manifest.cursor.step, link->rank);
    struct path hidden = path_join(checkpoints.text, name),
                path = path_join(checkpoints.text, name + 1);
    store_remove(link, hidden.text);
    if (folder_make(hidden.text) < 0)
        return fail(fault, "cannot make %s: %s", hidden.text, strerror(errno));
    int result = write_snapshot(snapshot, hidden.text, &link->page->progress, fault);
    if (result == 0 && (folder_sync(hidden.text) < 0 || rename(hidden.text, path.text) < 0 ||
                        folder_sync(checkpoints.text) < 0))
        result = fail(fault, "cannot write %s: %s", path.text, strerror(errno));
    if (result < 0)
        store_remove(link, hidden.text);
    return result;
}

static int is_aside(const struct dirent *entry) {
    return starts_with(entry->d_name, PREFIX);
}

/* Gives it the next commit number, and only then the name that makes it count. */
static int publish(const char *checkpoints, struct checkpoint *aside, uint64_t commit,
                   struct fault *fault) {
    char name[32];
    snprintf(name, sizeof name, "step-%" PRIu64, aside->manifest.cursor.step);
    struct path draft = path_join(checkpoints, ".accel-manifest");
    struct buffer text = {0};
    aside->manifest.commit = commit;
    int result = manifest_encode(&aside->manifest, &text, fault);
    int fd = open(draft.text, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
    if (result == 0 && (fd < 0 || file_write_all(fd, text.data, text.size) < 0 || fsync(fd) < 0 ||
                        rename(draft.text, path_join(aside->path.text, MANIFEST_NAME).text) < 0 ||
                        folder_sync(aside->path.text) < 0 ||
                        rename(aside->path.text, path_join(checkpoints, name).text) < 0 ||
                        folder_sync(checkpoints) < 0))
        result = fail(fault, "%s", strerror(errno));
    close_fd(&fd);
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

static void consider(const struct link *link, const char *checkpoints, const char *path,
                     struct manifest *newest) {
    struct checkpoint aside;
    struct fault fault;
    if (checkpoint_open(&aside, path, &link->page->progress, &fault) < 0) {
        link_say(link, "the rescue %s is damaged: %s", path, fault.text);
        return;
    }
    const struct manifest *manifest = &aside.manifest;
    bool any = newest->commit > 0, ours = !any || manifest->run_id == newest->run_id;
    bool overtaken = any && (manifest->attempt < newest->attempt ||
                             manifest->cursor.step <= newest->cursor.step);
    if (ours && !overtaken) {
        if (publish(checkpoints, &aside, newest->commit + 1, &fault) == 0)
            link_say(link, "adopted step %" PRIu64 ", which another machine had rescued",
                     manifest->cursor.step);
        else
            link_say(link, "cannot adopt the rescue %s: %s", path, fault.text);
        read_newest(checkpoints, newest);
    }
    checkpoint_close(&aside);
    if (ours && overtaken)
        store_remove(link, path);
}

void aside_adopt(const struct link *link) {
    struct path checkpoints = path_join(link->folder.path.text, CHECKPOINTS_FOLDER);
    struct dirent **names = NULL;
    int count = scandir(checkpoints.text, &names, is_aside, versionsort);
    struct manifest newest = {0};
    if (count > 0)
        read_newest(checkpoints.text, &newest);
    /* The latest attempt's furthest step comes first, and overtakes the rest. */
    for (int i = count - 1; i >= 0; i--) {
        consider(link, checkpoints.text, path_join(checkpoints.text, names[i]->d_name).text,
                 &newest);
        free(names[i]);
    }
    free((void *)names);
    manifest_free(&newest);
}
