#include "runtime/store/probe.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "config/base/number.h"
#include "runtime/store/cleanup.h"
#include "runtime/store/fenced.h"
#include "runtime/store/writer.h"

static int write_sample(const struct store *store, struct fault *fault) {
    char text[] = "{}";
    return text_write(
        path_join(store->hidden.text, part_name_of_shard(store->link->rank).text).text,
        &(struct buffer){.data = text, .size = strlen(text)}, fault);
}

int probe_begin(struct store *store, struct fault *fault) {
    return store_make_folder(store, store->hidden.text, fault) < 0 ? -1
                                                                   : write_sample(store, fault);
}

bool probe_join(const struct store *store) {
    struct fault ignored;
    return write_sample(store, &ignored) == 0;
}

/* In a term a commit renames from one folder to another, which more can go wrong with. */
static int rename_like_a_commit(const struct store *store, bool had_folder, struct path *renamed) {
    if (!store_is_fenced(store) || !had_folder)
        return move_aside(store->hidden.text, "probe", renamed);
    struct path outside = path_join(store->checkpoints.text, path_last_part(store->hidden.text));
    return rename(store->hidden.text, outside.text) < 0
               ? -1
               : fenced_take(store->workspace.text, outside.text, renamed);
}

int probe_end(const struct store *store, bool had_folder, struct fault *fault) {
    struct path renamed;
    int result =
        rename_like_a_commit(store, had_folder, &renamed) < 0
            ? fail(fault, "cannot rename the folder %s: %s", store->hidden.text, strerror(errno))
            : 0;
    store_remove(store, result < 0 ? store->hidden.text : renamed.text);
    /* In a term the probe has not made it, and by now it might be a successor's. */
    if (!had_folder && !store_is_fenced(store))
        rmdir(store->checkpoints.text);
    return result;
}

int probe_room(const struct store *store, uint64_t bytes, uint64_t largest, struct fault *fault) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && largest > limit.rlim_cur)
        return fail(fault, "a checkpoint has a file of %s, but the limit (ulimit -f) is %s",
                    number_format_bytes(largest).text, number_format_bytes(limit.rlim_cur).text);
    /* Some file systems in user space give no figures. */
    struct statvfs disk;
    if ((statvfs(store->checkpoints.text, &disk) < 0 &&
         fstatvfs(store->link->folder.fd, &disk) < 0) ||
        disk.f_blocks == 0)
        return 0;
    uint64_t available = (uint64_t)disk.f_bavail * disk.f_frsize;
    return bytes > available ? fail(fault, "a checkpoint needs %s, but %s has %s free",
                                    number_format_bytes(bytes).text, store->checkpoints.text,
                                    number_format_bytes(available).text)
                             : 0;
}
