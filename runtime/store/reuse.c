#include "runtime/store/reuse.h"

#include <sys/stat.h>

#include "runtime/store/writer.h"

/* Enough to find both copies behind a rescue, without reading a long history. */
enum { MOST_CHECKPOINTS_TRIED = 4 };

struct search {
    const struct store *store;
    struct part *part;
    json_t *files;
    struct buffer passed; /* of ino_t: the files that are not to be tried, or not again */
};

static bool is_new_file(struct search *search, const char *path) {
    struct stat status;
    if (lstat(path, &status) < 0 || !S_ISREG(status.st_mode))
        return false;
    for (size_t i = 0; i < search->passed.size / sizeof(ino_t); i++)
        if (((const ino_t *)search->passed.data)[i] == status.st_ino)
            return false;
    buffer_append(&search->passed, &status.st_ino, sizeof(ino_t));
    return !search->passed.failed;
}

/* The part may have had another name, since that depends on the number of machines. A wrong file
 * differs in its header already, and so costs one read. Without `links` the files are only noted.
 */
static bool search_in(struct search *search, const struct entry *entry, bool links) {
    const struct store *store = search->store;
    struct path folder = path_join(store->checkpoints.text, entry->name);
    struct manifest manifest;
    struct fault ignored;
    bool is_readable = entry_read_manifest(folder.text, &manifest, &ignored) == ENTRY_READABLE;
    bool found = false;
    const char *name = NULL;
    json_t *packed = NULL;
    json_object_foreach (is_readable ? manifest.files : NULL, name, packed) {
        struct path path = path_join(folder.text, name);
        struct file_record record;
        file_record_unpack(packed, &record);
        if (!found && part_kind_of(name) == PART_MODEL && record.bytes > part_bytes(search->part) &&
            (!record.pieces || record.piece_count == part_count(search->part) + 1) &&
            is_new_file(search, path.text) && links)
            found = part_link(search->part, path.text, store->hidden.text, store->link->page,
                              search->files);
    }
    manifest_free(&manifest);
    return found;
}

/* A second copy would protect nothing where the checkpoint before is about to go, or where this
 * one is never resumed from. */
bool reuse_part(const struct store *store, const struct listing *earlier, struct part *part,
                enum checkpoint_kind kind, json_t *files) {
    struct search search = {store, part, files, {0}};
    size_t count = min_u64(earlier->count, MOST_CHECKPOINTS_TRIED), previous = 0;
    while (previous < count && earlier->entries[previous].kind == KIND_RESCUE)
        previous++;
    bool found = false;
    if (previous < count)
        search_in(&search, &earlier->entries[previous], false);
    for (size_t i = 0; !found && i < count; i++)
        found = search_in(&search, &earlier->entries[i], true);
    buffer_truncate(&search.passed, 0);
    if (!found && previous < count && (store->keep == 1 || kind == KIND_NAMED))
        found = search_in(&search, &earlier->entries[previous], true);
    buffer_free(&search.passed);
    return found;
}
