/* accel-ctl rewind. What came after the chosen checkpoint moves into a new folder, which has the
 * shape of a run folder, so that it can be listed and forked.
 *
 * The order is: copy the metrics, move `latest`, move the checkpoints with the newest first, and
 * only then cut the metrics. Wherever this is killed, every checkpoint is in one of the two
 * folders, those that remain fit the metrics, and the same command does the rest. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "config/base/names.h"
#include "launcher/commands/ctl/chosen.h"
#include "launcher/commands/ctl/copy.h"
#include "launcher/commands/ctl/ctl.h"
#include "runtime/protocol/run_folder.h"
#include "runtime/store/evidence.h"
#include "runtime/store/fence.h"
#include "runtime/store/latest.h"
#include "runtime/store/metrics_lines.h"

struct rewind {
    const char *folder;
    struct path checkpoints, aside;
    struct checkpoint chosen;
    json_t *later; /* names in `checkpoints`, in the order of their moving */
    int metrics;   /* -1 if there is no such file */
    uint64_t metrics_bytes;
};

/* The next start would adopt a rescue that was left aside, and commit a save that a failure had
 * interrupted, or else delete them. */
static bool is_other_and_later(const struct rewind *rewind, const char *name) {
    if (starts_with(name, ASIDE_PREFIX) || starts_with(name, BEING_WRITTEN))
        return true;
    if (*name == '.' || strcmp(name, "latest") == 0 ||
        (starts_with(name, "step-") && !strchr(name, '.')))
        return false;
    struct manifest manifest;
    struct fault ignored;
    bool is_later = entry_read_manifest(path_join(rewind->checkpoints.text, name).text, &manifest,
                                        &ignored) == ENTRY_READABLE &&
                    manifest.cursor.step > rewind->chosen.manifest.cursor.step;
    manifest_free(&manifest);
    return is_later;
}

static int find_later(struct rewind *rewind, struct fault *fault) {
    const struct manifest *chosen = &rewind->chosen.manifest;
    struct names names = names_read(rewind->checkpoints.text, NULL, versionsort);
    if (names.count < 0)
        return fail(fault, "cannot list %s: %s", rewind->checkpoints.text, strerror(errno));
    for (int i = 0; i < names.count; i++)
        if (is_other_and_later(rewind, names.list[i]->d_name))
            json_array_append_new(rewind->later, json_string_nocheck(names.list[i]->d_name));
    names_free(names);

    /* A start takes the newest commit, which need not be the highest step. */
    struct listing listing;
    int result = listing_read(&listing, rewind->checkpoints.text, fault);
    for (size_t i = 0; i < listing.count; i++) {
        const struct entry *entry = &listing.entries[i];
        if (entry->commit > chosen->commit || entry->step > chosen->cursor.step)
            json_array_append_new(rewind->later, json_string(entry->name));
    }
    listing_free(&listing);
    return result;
}

static int open_metrics(struct rewind *rewind, struct fault *fault) {
    struct path path = path_join(rewind->folder, METRICS_FILE);
    struct stat status = {0};
    rewind->metrics = open(path.text, O_RDWR | O_CLOEXEC);
    if (rewind->metrics < 0 ? errno != ENOENT : fstat(rewind->metrics, &status) < 0)
        return fail(fault, "cannot open %s: %s", path.text, strerror(errno));
    rewind->metrics_bytes = (uint64_t)status.st_size;
    return 0;
}

static bool has_later_metrics(const struct rewind *rewind) {
    const struct manifest *chosen = &rewind->chosen.manifest;
    return rewind->metrics_bytes > chosen->metrics_length + chosen->metrics_lines.size;
}

/* Checkpoints are only ever renamed. So if `checkpoints` is a link to another disk, they stay on
 * that one, in a folder to which the new run folder has a link. */
static int make_folders(struct rewind *rewind) {
    char name[32], inner[48];
    struct stat status;
    int serial = 0;
    do {
        snprintf(name, sizeof name, REWOUND_PREFIX "%d", ++serial);
        snprintf(inner, sizeof inner, "%s.kept", name);
        rewind->aside = path_join(rewind->folder, name);
    } while (lstat(rewind->aside.text, &status) == 0 ||
             lstat(path_join(rewind->checkpoints.text, inner).text, &status) == 0);
    struct path near = path_join(rewind->checkpoints.text, inner);
    struct path target = path_join(rewind->aside.text, CHECKPOINTS_FOLDER);
    if (mkdir(rewind->aside.text, 0777) < 0 || mkdir(near.text, 0777) < 0)
        return -1;
    if (rename(near.text, target.text) == 0)
        return 0;
    return errno == EXDEV ? symlink(path_join("../" CHECKPOINTS_FOLDER, inner).text, target.text)
                          : -1;
}

static int make_aside(struct rewind *rewind, struct fault *fault) {
    const char *aside = rewind->aside.text;
    if (make_folders(rewind) < 0)
        return fail(fault, "cannot make %s: %s", aside, strerror(errno));
    struct path draft = path_join(aside, "." METRICS_FILE);
    if (write_copy(draft.text, rewind->metrics, rewind->metrics_bytes, NULL, fault) < 0)
        return -1;
    if (rename(draft.text, path_join(aside, METRICS_FILE).text) < 0 || folder_sync(aside) < 0 ||
        folder_sync(rewind->folder) < 0)
        return fail(fault, "cannot write in %s: %s", aside, strerror(errno));
    return 0;
}

static void move_latest(const struct rewind *rewind) {
    struct path moved;
    struct fault fault;
    if (latest_point_at(rewind->checkpoints.text, path_last_part(rewind->chosen.path.text), &moved,
                        &fault) < 0)
        complain("%s", fault.text);
}

static int move_later(const struct rewind *rewind, struct fault *fault) {
    struct path target = path_join(rewind->aside.text, CHECKPOINTS_FOLDER);
    for (size_t i = 0; i < json_array_size(rewind->later); i++) {
        const char *name = json_string_value(json_array_get(rewind->later, i));
        struct path path = path_join(rewind->checkpoints.text, name);
        if (rename(path.text, path_join(target.text, name).text) < 0 ||
            folder_sync(target.text) < 0)
            return fail(fault, "cannot move %s into %s: %s", path.text, target.text,
                        strerror(errno));
    }
    if (folder_sync(rewind->checkpoints.text) < 0)
        return fail(fault, "cannot sync %s: %s", rewind->checkpoints.text, strerror(errno));
    return 0;
}

/* As the next start would. A file that does not fit is left for it, since it says what it does. */
static int cut_metrics(const struct rewind *rewind, struct fault *fault) {
    const struct manifest *chosen = &rewind->chosen.manifest;
    int fd = rewind->metrics;
    if (fd < 0 || !metrics_reach(fd, chosen))
        return 0;
    if (lseek(fd, (off_t)chosen->metrics_length, SEEK_SET) < 0 ||
        file_write_all(fd, chosen->metrics_lines.data, chosen->metrics_lines.size) < 0 ||
        ftruncate(fd, lseek(fd, 0, SEEK_CUR)) < 0 || fsync(fd) < 0)
        return fail(fault, "cannot write %s/" METRICS_FILE ": %s", rewind->folder, strerror(errno));
    return 0;
}

/* The settings go back with the checkpoint, and the user may count on one that came later, such as
 * an earlier spike's list or checkpoint.keep. */
static void mention_forgotten_settings(const struct rewind *rewind) {
    struct path checkpoints = path_join(rewind->aside.text, CHECKPOINTS_FOLDER);
    struct listing listing;
    struct manifest newest = {0};
    struct fault ignored;
    if (listing_read(&listing, checkpoints.text, &ignored) == 0 && listing.count > 0)
        entry_read_manifest(path_join(checkpoints.text, listing.entries[0].name).text, &newest,
                            &ignored);
    const char *name = NULL;
    json_t *value = NULL;
    json_object_foreach (newest.chosen, name, value) {
        if (json_equal(value, json_object_get(rewind->chosen.manifest.chosen, name)))
            continue;
        print_text(name);
        fputs(" = ", stdout);
        print_text(json_string_value(value));
        puts(" was set after this checkpoint; set it again to keep it");
    }
    manifest_free(&newest);
    listing_free(&listing);
}

/* The first cure for a spike may not work, and a file of any name saves a checkpoint from pruning.
 */
static void keep_chosen(const struct rewind *rewind) {
    struct path note = path_join(rewind->chosen.path.text, "rewound-to.txt");
    struct buffer text = {0};
    struct fault fault;
    buffer_printf(&text, "accel-ctl rewind went back to this checkpoint. It is not pruned while "
                         "this file is here.\n");
    if (access(note.text, F_OK) < 0 && write_copy(note.text, -1, 0, &text, &fault) < 0)
        complain("%s; this checkpoint may be pruned", fault.text);
    buffer_free(&text);
}

static void say_what_moved(const struct rewind *rewind) {
    printf("set aside in %s: ", rewind->aside.text);
    for (size_t i = 0; i < json_array_size(rewind->later); i++) {
        print_text(json_string_value(json_array_get(rewind->later, i)));
        fputs(", ", stdout);
    }
    puts("a copy of " METRICS_FILE);
    mention_forgotten_settings(rewind);
}

static int go_back(struct rewind *rewind, struct fault *fault) {
    if (checkpoint_verify(&rewind->chosen, true, NULL, fault) < 0)
        return fail(fault, "%s cannot be used: %s", rewind->chosen.path.text, fault->text);
    if (find_later(rewind, fault) < 0 || open_metrics(rewind, fault) < 0)
        return -1;
    bool sets_aside = json_array_size(rewind->later) > 0 || has_later_metrics(rewind);
    if (sets_aside && make_aside(rewind, fault) < 0)
        return -1;
    keep_chosen(rewind);
    move_latest(rewind);
    if (sets_aside && (move_later(rewind, fault) < 0 || cut_metrics(rewind, fault) < 0))
        return fail(fault, "%s; nothing is lost, and the same command does the rest", fault->text);
    if (sets_aside)
        say_what_moved(rewind);
    printf("the next start resumes from step %" PRIu64 "\n", rewind->chosen.manifest.cursor.step);
    return 0;
}

static int lock_folder(struct run_folder *locked, const char *folder, struct fault *fault) {
    struct fault unlockable;
    if (run_folder_open(locked, folder, &unlockable, fault) < 0)
        return client_job_runs(folder)
                   ? fail(fault, "a job is running in %s; end it first, with accel-ctl stop",
                          folder)
                   : -1;
    if (*unlockable.text && client_job_runs(folder))
        return fail(fault, "%s; its last job may still be running", unlockable.text);
    /* A job that was killed may have left a whole save there, which the next start would commit. */
    return fence_end_all_terms(locked->path.text, fault);
}

int ctl_rewind(const struct wish *wish) {
    struct rewind rewind = {.folder = wish->folders[0],
                            .checkpoints = path_join(wish->folders[0], CHECKPOINTS_FOLDER),
                            .later = must_have(json_array()),
                            .metrics = -1};
    struct run_folder locked;
    struct fault fault;
    int result = lock_folder(&locked, rewind.folder, &fault);
    if (result == 0)
        result = chosen_open(&rewind.chosen, rewind.folder, wish->step, &fault);
    if (result == 0) {
        result = go_back(&rewind, &fault);
        checkpoint_close(&rewind.chosen);
    }
    if (result == 0) /* The user may have mended whatever caused it. */
        difference_forget(locked.fd);
    if (result < 0)
        complain("cannot rewind: %s", fault.text);
    close_fd(&rewind.metrics);
    json_decref(rewind.later);
    run_folder_close(&locked);
    return result < 0 ? EXIT_FAILURE : 0;
}
