#include "runtime/store/resume_point.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#include "runtime/protocol/result.h"
#include "runtime/store/evidence.h"
#include "runtime/store/fenced.h"
#include "runtime/store/latest.h"

static bool are_equal(const json_t *a, const json_t *b) {
    return a == b || json_equal(a, b);
}

static bool have_same_names(json_t *a, const json_t *b) {
    const char *name = NULL;
    json_t *entry = NULL;
    json_object_foreach (a, name, entry) {
        if (!json_object_get(b, name))
            return false;
    }
    return json_object_size(a) == json_object_size(b);
}

/* Whether a run that has been set up for one of them can load the other instead. */
static bool are_alike(const struct checkpoint *a, const struct checkpoint *b) {
    bool alike = a->manifest.samples == b->manifest.samples &&
                 are_equal(a->manifest.settings, b->manifest.settings) &&
                 are_equal(a->manifest.chosen, b->manifest.chosen) &&
                 are_equal(a->manifest.forked_from, b->manifest.forked_from);
    for (size_t kind = 0; kind < PART_KINDS; kind++)
        alike = alike && have_same_names(a->catalogs[kind], b->catalogs[kind]);
    return alike;
}

static int open_entry(struct checkpoint *checkpoint, const struct resume_point *point,
                      const struct store *store, size_t index, struct fault *fault) {
    return checkpoint_open(
        checkpoint, path_join(store->checkpoints.text, point->listing.entries[index].name).text,
        fault);
}

static bool can_check_later(const struct checkpoint *candidate, const struct resume_point *point,
                            const struct store *store, size_t index) {
    if (!candidate->has_pieces || index + 1 == point->listing.count)
        return candidate->has_pieces;
    struct checkpoint before;
    struct fault ignored;
    bool alike = open_entry(&before, point, store, index + 1, &ignored) == 0 &&
                 are_alike(candidate, &before);
    checkpoint_close(&before);
    return alike;
}

static int note_damage(struct resume_point *point, const struct store *store, size_t index,
                       struct fault *fault) {
    struct entry *entry = &point->listing.entries[index];
    link_say(store->link, "the checkpoint %s/%s is damaged: %s", store->checkpoints.text,
             entry->name, fault->text);
    /* With no manifest it may be somebody else's, and it can never be mistaken for ours. */
    if (entry->state != ENTRY_NO_MANIFEST)
        buffer_append(&point->damaged, entry, sizeof *entry);
    entry->is_passed_over = true;
    return point->damaged.failed ? fail_memory(fault) : 0;
}

/* A damaged manifest has no commit number, so the step in its name says whether it was newer. */
static bool worth_trying(const struct resume_point *point, const struct entry *entry) {
    return !entry->is_passed_over && (!point->found || entry->state == ENTRY_TOO_NEW ||
                                      (entry->state != ENTRY_READABLE &&
                                       entry->step > point->checkpoint.manifest.cursor.step));
}

static int try_entry(struct resume_point *point, const struct store *store, size_t index,
                     struct fault *fault) {
    const struct entry *entry = &point->listing.entries[index];
    struct checkpoint candidate;
    int result = open_entry(&candidate, point, store, index, fault);
    /* After one damaged checkpoint another would be no surprise. */
    if (result == 0 &&
        (point->damaged.size > 0 || !can_check_later(&candidate, point, store, index)))
        result = checkpoint_verify(&candidate, false, store->link->page, fault);
    if (result == 0) {
        checkpoint_close(&point->checkpoint);
        point->checkpoint = candidate;
        point->chosen = index;
        point->found = true;
        return 0;
    }
    checkpoint_close(&candidate);
    if (entry->state == ENTRY_TOO_NEW)
        return fail_as(ACCEL_ERROR_CHECKPOINT, fault,
                       "cannot resume from %s: %s; use a newer accel", candidate.path.text,
                       fault->text);
    return result == CHECKPOINT_UNREADABLE ? fail_unreadable(candidate.path.text, fault)
                                           : note_damage(point, store, index, fault);
}

int fail_unreadable(const char *checkpoint, struct fault *fault) {
    return fail_as(
        ACCEL_ERROR_CHECKPOINT, fault,
        "cannot resume from %s: %s; it may be sound, so try again, or move it away to use "
        "the one before",
        checkpoint, fault->text);
}

static int choose(struct resume_point *point, const struct store *store, struct fault *fault) {
    int result = 0;
    for (size_t i = 0; result == 0 && i < point->listing.count; i++)
        if (worth_trying(point, &point->listing.entries[i]))
            result = try_entry(point, store, i, fault);
    if (result == 0 && point->listing.count > 0 && !point->found)
        result = fail_as(ACCEL_ERROR_CHECKPOINT, fault,
                         "every checkpoint in %s is damaged, and the run will not begin again over "
                         "them; restore one, or choose another run folder",
                         store->checkpoints.text);
    return result;
}

/* With nothing older to go back to, the newest is better than none, and makes the run suspect. */
static void pass_over_doubtful(struct resume_point *point) {
    struct listing *listing = &point->listing;
    bool has_older = false;
    for (size_t i = 0; i < listing->count; i++)
        has_older |=
            listing->entries[i].state == ENTRY_READABLE && listing->entries[i].step <= point->doubt;
    for (size_t i = 0; has_older && i < listing->count; i++) {
        struct entry *entry = &listing->entries[i];
        entry->is_passed_over = entry->is_in_doubt =
            entry->state == ENTRY_READABLE && entry->step > point->doubt;
    }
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
    struct path latest = latest_path(checkpoints);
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

int resume_point_make(struct resume_point *point, const struct store *store,
                      const struct settings *settings, struct fault *fault) {
    const struct link *link = store->link;
    const char *checkpoints = store->checkpoints.text;
    if (listing_read(&point->listing, checkpoints, fault) < 0)
        return ACCEL_ERROR_SYSTEM;
    if (point->listing.count == 0 && link->saved_step >= 0)
        return fail_as(ACCEL_ERROR_CHECKPOINT, fault,
                       "this job had saved step %" PRId64
                       ", but every checkpoint has gone from %s; put "
                       "one back, or start the job anew to begin again",
                       link->saved_step, checkpoints);
    point->doubt = doubt_read(link->folder.fd);
    pass_over_doubtful(point);
    int result = check_resume_setting(link, settings, checkpoints, point->listing.count > 0, fault);
    if (result == 0)
        result = choose(point, store, fault);
    return result < 0 ? result : check_latest(point, link, checkpoints, fault);
}

int resume_point_fall_back(struct resume_point *point, const struct store *store,
                           struct fault *fault) {
    struct checkpoint damaged = point->checkpoint;
    point->checkpoint = (struct checkpoint){0};
    point->found = false;
    int result = note_damage(point, store, point->chosen, fault);
    if (result == 0)
        result = choose(point, store, fault);
    if (result == 0 && !are_alike(&damaged, &point->checkpoint))
        result = fail_as(ACCEL_ERROR_CHECKPOINT, fault,
                         "the newest sound checkpoint, %s, has other settings or tensors than the "
                         "damaged ones; move those out of %s, and start again",
                         path_last_part(point->checkpoint.path.text), store->checkpoints.text);
    checkpoint_close(&damaged);
    return result;
}

static int set_doubtful_aside(const struct resume_point *point, const struct store *store,
                              struct fault *fault) {
    for (size_t i = 0; i < point->listing.count; i++) {
        const struct entry *entry = &point->listing.entries[i];
        if (!entry->is_in_doubt)
            continue;
        struct path path = path_join(store->checkpoints.text, entry->name), moved;
        if (fenced_move_aside(store->workspace.text, path.text, "doubtful", &moved) < 0)
            return fail_as(ACCEL_ERROR_SYSTEM, fault, "cannot move %s aside: %s", path.text,
                           strerror(errno));
        link_say(store->link,
                 "%s may be wrong, since a worker has failed an audit; it is kept as %s",
                 entry->name, path_last_part(moved.text));
    }
    /* A run that resumes in doubt must find it again until it has saved that in a checkpoint. */
    bool is_in_doubt = point->found && point->checkpoint.manifest.cursor.step > point->doubt &&
                       !point->checkpoint.manifest.suspicion;
    if (point->doubt != NO_DOUBT && !is_in_doubt)
        doubt_forget(store->link->folder.fd);
    return 0;
}

int resume_point_apply(const struct resume_point *point, struct store *store, struct fault *fault) {
    const struct link *link = store->link;
    struct path checkpoints = store->checkpoints, moved;
    const struct entry *damaged = (const struct entry *)point->damaged.data;
    for (size_t i = 0; i < point->damaged.size / sizeof *damaged; i++) {
        struct path path = path_join(checkpoints.text, damaged[i].name);
        if (fenced_move_aside(store->workspace.text, path.text, "damaged", &moved) < 0)
            return fail_as(ACCEL_ERROR_SYSTEM, fault, "cannot move %s aside: %s", path.text,
                           strerror(errno));
        link_say(link, "falling back to %s; the damaged checkpoint is kept as %s",
                 path_last_part(point->checkpoint.path.text), path_last_part(moved.text));
    }
    if (point->found)
        store_mark_latest(store, path_last_part(point->checkpoint.path.text));
    return set_doubtful_aside(point, store, fault);
}

void resume_point_free(struct resume_point *point) {
    checkpoint_close(&point->checkpoint);
    listing_free(&point->listing);
    buffer_free(&point->damaged);
}
