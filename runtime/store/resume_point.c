#include "runtime/store/resume_point.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "runtime/protocol/result.h"
#include "runtime/store/store.h"

/* A damaged manifest has no commit number, so the step in its name says whether it was newer. */
static bool worth_trying(const struct resume_point *point, const struct entry *entry) {
    return !point->found || entry->state == ENTRY_TOO_NEW ||
           (entry->state != ENTRY_READABLE && entry->step > point->checkpoint.manifest.cursor.step);
}

static int try_entry(struct resume_point *point, const struct link *link, const char *checkpoints,
                     const struct entry *entry, struct fault *fault) {
    struct path path = path_join(checkpoints, entry->name);
    struct checkpoint candidate;
    int result = checkpoint_open(&candidate, path.text, &link->page->progress, fault);
    if (result == 0) {
        if (point->found)
            checkpoint_close(&point->checkpoint);
        point->checkpoint = candidate;
        point->found = true;
        return 0;
    }
    if (entry->state == ENTRY_TOO_NEW)
        return fail_as(ACCEL_ERROR_CHECKPOINT, fault,
                       "cannot resume from %s: %s; use a newer accel", path.text, fault->text);
    if (result == CHECKPOINT_UNREADABLE)
        return fail_as(ACCEL_ERROR_CHECKPOINT, fault,
                       "cannot resume from %s: %s; it may be sound, so try again, or move it away "
                       "to use the one before",
                       path.text, fault->text);
    link_say(link, "the checkpoint %s is damaged: %s", path.text, fault->text);
    /* With no manifest it may be somebody else's, and it can never be mistaken for ours. */
    if (entry->state != ENTRY_NO_MANIFEST)
        buffer_append(&point->damaged, entry, sizeof *entry);
    return point->damaged.failed ? fail_memory(fault) : 0;
}

static int check_resume_setting(const struct link *link, const struct settings *settings,
                                const char *checkpoints, bool any, struct fault *fault) {
    int resume = settings_word(settings, CHECKPOINT_RESUME);
    /* A restart resumes what this very job has saved. */
    if (resume == RESUME_NEVER && any && link->attempt == 0)
        return fail_as(ACCEL_ERROR_SETTINGS, fault,
                       "%s, but %s holds checkpoints; choose another run folder",
                       settings_cite(settings, CHECKPOINT_RESUME).text, checkpoints);
    if (resume == RESUME_REQUIRE && !any)
        return fail_as(ACCEL_ERROR_SETTINGS, fault, "%s, but %s holds no checkpoint",
                       settings_cite(settings, CHECKPOINT_RESUME).text, checkpoints);
    return 0;
}

/* `latest` is the only trace of a checkpoint that somebody has moved away. */
static int check_latest(const struct resume_point *point, const struct link *link,
                        const char *checkpoints, struct fault *fault) {
    struct path latest = path_join(checkpoints, "latest");
    char name[64] = "";
    if (readlink(latest.text, name, sizeof name - 1) < 0 || access(latest.text, F_OK) == 0)
        return 0;
    if (!point->found)
        return fail_as(
            ACCEL_ERROR_CHECKPOINT, fault,
            "%s has gone from %s; put it back, or remove the link \"latest\" to begin again", name,
            checkpoints);
    link_say(link, "the newest checkpoint, %s, has gone from %s", name, checkpoints);
    return 0;
}

int resume_point_make(struct resume_point *point, const struct link *link,
                      const struct settings *settings, struct fault *fault) {
    struct path checkpoints = path_join(link->folder.path.text, CHECKPOINTS_FOLDER);
    struct listing listing;
    int result = listing_read(&listing, checkpoints.text, fault) < 0 ? ACCEL_ERROR_SYSTEM : 0;
    if (result == 0)
        result = check_resume_setting(link, settings, checkpoints.text, listing.count > 0, fault);
    for (size_t i = 0; result == 0 && i < listing.count; i++)
        if (worth_trying(point, &listing.entries[i]))
            result = try_entry(point, link, checkpoints.text, &listing.entries[i], fault);
    if (result == 0 && listing.count > 0 && !point->found)
        result = fail_as(ACCEL_ERROR_CHECKPOINT, fault,
                         "every checkpoint in %s is damaged, and the run will not begin again over "
                         "them; restore one, or choose another run folder",
                         checkpoints.text);
    listing_free(&listing);
    return result < 0 ? result : check_latest(point, link, checkpoints.text, fault);
}

int resume_point_apply(const struct resume_point *point, const struct link *link,
                       struct fault *fault) {
    struct path checkpoints = path_join(link->folder.path.text, CHECKPOINTS_FOLDER), moved;
    const struct entry *damaged = (const struct entry *)point->damaged.data;
    for (size_t i = 0; i < point->damaged.size / sizeof *damaged; i++) {
        struct path path = path_join(checkpoints.text, damaged[i].name);
        if (move_aside(path.text, "damaged", &moved) < 0)
            return fail_as(ACCEL_ERROR_SYSTEM, fault, "cannot move %s aside: %s", path.text,
                           strerror(errno));
        link_say(link, "falling back to %s; the damaged checkpoint is kept as %s",
                 path_last_part(point->checkpoint.path.text), path_last_part(moved.text));
    }
    if (point->found)
        store_mark_latest(link, path_last_part(point->checkpoint.path.text));
    return 0;
}

void resume_point_free(struct resume_point *point) {
    if (point->found)
        checkpoint_close(&point->checkpoint);
    buffer_free(&point->damaged);
}
