#include "runtime/store/listing.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "config/base/names.h"
#include "config/base/number.h"
#include "config/base/words.h"

bool error_shows_damage(int error) {
    return error == ENOENT || error == EISDIR || error == ENODATA || error == EFBIG;
}

enum entry_state entry_read_manifest(const char *checkpoint, struct manifest *manifest,
                                     struct fault *fault) {
    *manifest = (struct manifest){0};
    struct buffer text = {0};
    enum entry_state state = ENTRY_READABLE;
    if (file_read(path_join(checkpoint, MANIFEST_NAME).text, LARGEST_MANIFEST, &text) < 0) {
        state = errno == ENOENT || errno == ENOTDIR ? ENTRY_NO_MANIFEST
                : error_shows_damage(errno)         ? ENTRY_DAMAGED
                                                    : ENTRY_UNREADABLE;
        fault_set(fault, "cannot read " MANIFEST_NAME ": %s", strerror(errno));
    } else {
        int result = manifest_decode(manifest, buffer_text(&text), text.size, fault);
        if (result < 0)
            state = result == MANIFEST_TOO_NEW ? ENTRY_TOO_NEW : ENTRY_DAMAGED;
    }
    buffer_free(&text);
    return state;
}

struct step_name step_name(uint64_t step) {
    struct step_name name;
    snprintf(name.text, sizeof name.text, "step-%" PRIu64, step);
    return name;
}

bool is_checkpoint_name(const char *name) {
    static const char allowed[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-";
    size_t size = strspn(name, allowed);
    return size > 0 && size <= LONGEST_CHECKPOINT_NAME && name[size] == '\0' &&
           strcmp(name, "latest") != 0 && !starts_with(name, "step-") &&
           !starts_with(name, "aside-");
}

static bool examine(const char *checkpoints, const char *name, struct entry *entry) {
    int64_t step = 0;
    if (!starts_with(name, "step-") || strlen(name) >= sizeof entry->name ||
        !number_parse_count(name + strlen("step-"), &step))
        return false;
    *entry = (struct entry){.step = (uint64_t)step};
    memcpy(entry->name, name, strlen(name));
    struct manifest manifest;
    struct fault reason;
    entry->state = entry_read_manifest(path_join(checkpoints, name).text, &manifest, &reason);
    if (entry->state == ENTRY_READABLE) {
        entry->commit = manifest.commit;
        entry->run_id = manifest.run_id;
        entry->kind = manifest.kind;
        entry->hooks_due = manifest.hooks_due != NULL;
        entry->is_kept = manifest.is_kept;
        entry->is_suspect = manifest.suspicion != NULL;
        entry->renamed = manifest.cursor.step != entry->step;
    }
    manifest_free(&manifest);
    return true;
}

static int newest_first(const void *left, const void *right) {
    const struct entry *a = left, *b = right;
    if (a->commit != b->commit)
        return a->commit < b->commit ? 1 : -1;
    if (a->renamed != b->renamed)
        return a->renamed ? 1 : -1;
    return (a->step < b->step) - (a->step > b->step);
}

int listing_read(struct listing *listing, const char *checkpoints, struct fault *fault) {
    *listing = (struct listing){0};
    struct names names = names_read(checkpoints, NULL, NULL);
    if (names.count < 0 && errno != ENOENT)
        return fail(fault, "cannot list %s: %s", checkpoints, strerror(errno));
    struct path target = {""};
    if (names.count < 0 && readlink(checkpoints, target.text, sizeof target.text - 1) > 0)
        return fail(fault,
                    "%s is a link to %s, which does not exist; mount that, or remove the link to "
                    "begin again",
                    checkpoints, target.text);
    if (names.count < 0)
        return 0;
    listing->entries = calloc((size_t)names.count + 1, sizeof *listing->entries);
    for (int i = 0; listing->entries && i < names.count; i++)
        listing->count +=
            examine(checkpoints, names.list[i]->d_name, &listing->entries[listing->count]);
    names_free(names);
    if (!listing->entries)
        return fail(fault, "out of memory");
    qsort(listing->entries, listing->count, sizeof *listing->entries, newest_first);
    return 0;
}

void listing_free(struct listing *listing) {
    free(listing->entries);
    *listing = (struct listing){0};
}
