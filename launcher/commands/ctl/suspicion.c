#include "launcher/commands/ctl/suspicion.h"

#include <fcntl.h>

#include "runtime/protocol/run_folder.h"
#include "runtime/store/evidence.h"
#include "runtime/store/listing.h"

uint64_t suspicion_doubt(const char *folder) {
    int fd = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    uint64_t doubt = doubt_read(fd);
    close_fd(&fd);
    return doubt;
}

json_t *suspicion_of_checkpoint(const struct manifest *manifest, uint64_t doubt) {
    if (manifest->suspicion)
        return json_incref(manifest->suspicion);
    return manifest->cursor.step > doubt ? json_string("a worker has failed an audit since") : NULL;
}

/* The link spares `status --watch` reading every manifest, but some file systems have no links. */
static bool read_newest(const char *folder, struct manifest *manifest) {
    struct fault ignored;
    if (entry_read_manifest(path_join(folder, LATEST_LINK).text, manifest, &ignored) ==
        ENTRY_READABLE)
        return true;
    manifest_free(manifest);
    *manifest = (struct manifest){0};
    struct path checkpoints = path_join(folder, CHECKPOINTS_FOLDER);
    struct listing listing;
    bool found = listing_read(&listing, checkpoints.text, &ignored) == 0 && listing.count > 0 &&
                 entry_read_manifest(path_join(checkpoints.text, listing.entries[0].name).text,
                                     manifest, &ignored) == ENTRY_READABLE;
    listing_free(&listing);
    return found;
}

json_t *suspicion_of_run(const char *folder) {
    struct manifest newest;
    json_t *suspicion = read_newest(folder, &newest)
                            ? suspicion_of_checkpoint(&newest, suspicion_doubt(folder))
                            : NULL;
    manifest_free(&newest);
    return suspicion;
}

void suspicion_explain(const json_t *suspicion, struct buffer *out) {
    if (json_is_string(suspicion))
        buffer_printf(out,
                      "The newest checkpoint is SUSPECT: %s. accel-ctl checkpoints shows which "
                      "are sound; see accel-verify(7).",
                      json_string_value(suspicion));
}
