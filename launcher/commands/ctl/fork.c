/* accel-ctl fork. It only reads the parent, through files that it holds open, so a job may go on
 * there and even prune the checkpoint. The new run folder is made beside its place under a hidden
 * name, is verified, and only then gets its name. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <unistd.h>

#include "launcher/commands/ctl/chosen.h"
#include "launcher/commands/ctl/copy.h"
#include "launcher/commands/ctl/ctl.h"
#include "runtime/protocol/run_folder.h"
#include "runtime/store/metrics_lines.h"

struct fork {
    const char *parent;
    struct checkpoint chosen;
    struct path target, draft; /* absolute */
};

static int check_empty(const char *folder, struct fault *fault) {
    DIR *names = opendir(folder);
    if (!names)
        return errno == ENOENT ? 0 : fail(fault, "cannot use %s: %s", folder, strerror(errno));
    const struct dirent *name = readdir(names);
    while (name && (strcmp(name->d_name, ".") == 0 || strcmp(name->d_name, "..") == 0))
        name = readdir(names);
    closedir(names);
    return name ? fail(fault, "%s is not empty; name a new folder", folder) : 0;
}

/* The parent would take the new run folder for one of its checkpoints, and a damaged one. */
static int check_outside_checkpoints(const char *parent, const char *folder, struct fault *fault) {
    struct path checkpoints;
    if (realpath(path_join(parent, CHECKPOINTS_FOLDER).text, checkpoints.text) &&
        strcmp(checkpoints.text, folder) == 0)
        return fail(fault, "%s is for checkpoints; name a folder outside it", folder);
    return 0;
}

/* A link to an empty folder stands for that folder, which may be on a larger disk. */
static int choose_paths(struct fork *fork, const char *named, struct fault *fault) {
    struct path above, last, real;
    if (!realpath(named, real.text))
        snprintf(real.text, sizeof real.text, "%s", named);
    above = last = real;
    const char *folder = dirname(above.text), *name = basename(last.text);
    if (folder_make(folder) < 0 || !realpath(folder, real.text))
        return fail(fault, "cannot make %s: %s", folder, strerror(errno));
    if (check_outside_checkpoints(fork->parent, real.text, fault) < 0)
        return -1;
    char *hidden = format_text(".%s.accel-forking", name);
    fork->target = path_join(real.text, name);
    fork->draft = path_join(real.text, hidden);
    free(hidden);
    return 0;
}

static int copy_metrics(struct fork *fork, struct fault *fault) {
    struct manifest *manifest = &fork->chosen.manifest;
    struct path path = path_join(fork->parent, METRICS_FILE);
    int fd = open(path.text, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0 && errno != ENOENT)
        return fail(fault, "cannot read %s: %s", path.text, strerror(errno));
    if (!metrics_reach(fd, manifest)) {
        complain("%s lacks lines that the checkpoint expects, so the fork lacks them too",
                 path.text);
        manifest->metrics_length = 0;
    }
    int result = write_copy(path_join(fork->draft.text, METRICS_FILE).text, fd,
                            manifest->metrics_length, &manifest->metrics_lines, fault);
    close_fd(&fd);
    return result;
}

static int write_manifest(struct fork *fork, const char *folder, struct fault *fault) {
    struct manifest *manifest = &fork->chosen.manifest;
    struct path parent;
    const char *shown = realpath(fork->parent, parent.text) ? parent.text : fork->parent;
    json_decref(manifest->forked_from);
    manifest->forked_from = must_have(
        json_pack("{so sI so}", "run", json_sprintf("%016" PRIx64, manifest->run_id), "step",
                  (json_int_t)manifest->cursor.step, "folder", json_text(shown, strlen(shown))));
    if (getrandom(&manifest->run_id, sizeof manifest->run_id, 0) < 0)
        return fail(fault, "cannot draw the new run's id: %s", strerror(errno));
    /* Left as a rescue, it would be pruned by the first save. */
    manifest->kind = KIND_REGULAR;
    manifest->commit = 1;
    manifest->is_audited = false;
    manifest->attempt = manifest->seconds_unsaved = 0;
    struct buffer text = {0};
    int result = manifest_encode(manifest, &text, fault);
    if (result == 0)
        result = write_copy(path_join(folder, MANIFEST_NAME).text, -1, 0, &text, fault);
    buffer_free(&text);
    return result;
}

/* All are opened before any is copied, since the parent's job may prune them meanwhile. */
static int copy_files(const struct checkpoint *chosen, const char *folder, struct fault *fault) {
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) == 0)
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
    int *fds = allocate(json_object_size(chosen->manifest.files) + 1, sizeof *fds), result = 0;
    size_t opened = 0, copied = 0;
    const char *name = NULL;
    json_t *packed = NULL;
    json_object_foreach (chosen->manifest.files, name, packed) {
        struct path path = path_join(chosen->path.text, name);
        if (result == 0 && (fds[opened++] = open(path.text, O_RDONLY | O_CLOEXEC | O_NONBLOCK)) < 0)
            result = fail(fault, "cannot open %s: %s", path.text, strerror(errno));
    }
    json_object_foreach (chosen->manifest.files, name, packed) {
        struct file_record record;
        file_record_unpack(packed, &record);
        if (result == 0)
            result =
                write_copy(path_join(folder, name).text, fds[copied++], record.bytes, NULL, fault);
    }
    while (opened > 0)
        close_fd(&fds[--opened]);
    free(fds);
    return result;
}

/* This finds damage to the original too, without reading that a second time. */
static int verify_copy(const struct fork *fork, const char *folder, struct fault *fault) {
    struct checkpoint copy;
    if (checkpoint_open_verified(&copy, folder, NULL, fault) < 0)
        return fail(fault, "the copy of %s cannot be used: %s", fork->chosen.path.text,
                    fault->text);
    checkpoint_close(&copy);
    return 0;
}

static int fill_draft(struct fork *fork, struct fault *fault) {
    const char *name = path_last_part(fork->chosen.path.text);
    struct path checkpoints = path_join(fork->draft.text, CHECKPOINTS_FOLDER);
    struct path folder = path_join(checkpoints.text, name);
    /* These may be left from a fork that was killed. */
    folder_remove(checkpoints.text);
    unlink(path_join(fork->draft.text, METRICS_FILE).text);
    if (folder_make(folder.text) < 0)
        return fail(fault, "cannot make %s: %s", folder.text, strerror(errno));
    if (copy_files(&fork->chosen, folder.text, fault) < 0 || copy_metrics(fork, fault) < 0 ||
        write_manifest(fork, folder.text, fault) < 0 || verify_copy(fork, folder.text, fault) < 0)
        return -1;
    if (symlink(name, path_join(fork->draft.text, LATEST_LINK).text) < 0)
        complain("cannot make the link \"latest\": %s; resuming does not need it", strerror(errno));
    if (folder_sync(folder.text) < 0 || folder_sync(checkpoints.text) < 0 ||
        folder_sync(fork->draft.text) < 0)
        return fail(fault, "cannot sync %s: %s", fork->draft.text, strerror(errno));
    return 0;
}

static int publish(const struct fork *fork, struct fault *fault) {
    struct path above = fork->target;
    if (rename(fork->draft.text, fork->target.text) < 0)
        return fail(fault, "cannot put the new folder in the place of %s: %s", fork->target.text,
                    strerror(errno));
    if (folder_sync(dirname(above.text)) < 0 && errno != EACCES)
        return fail(fault, "cannot sync %s: %s", above.text, strerror(errno));
    return 0;
}

/* The draft's lock keeps a second fork to the same place out. */
static int make_folder(struct fork *fork, struct fault *fault) {
    struct run_folder locked;
    struct fault unlockable;
    int result = run_folder_open(&locked, fork->draft.text, &unlockable, fault);
    if (result == 0 && (fill_draft(fork, fault) < 0 || publish(fork, fault) < 0)) {
        folder_remove(fork->draft.text);
        result = -1;
    }
    run_folder_close(&locked);
    return result;
}

int ctl_fork(const struct wish *wish) {
    struct fork fork = {.parent = wish->folders[0]};
    struct fault fault;
    int result = check_empty(wish->new_folder, &fault);
    if (result == 0)
        result = chosen_open(&fork.chosen, fork.parent, wish->step, &fault);
    if (result == 0) {
        if (choose_paths(&fork, wish->new_folder, &fault) < 0 || make_folder(&fork, &fault) < 0)
            result = -1;
        checkpoint_close(&fork.chosen);
    }
    if (result < 0) {
        complain("cannot fork: %s", fault.text);
        return EXIT_FAILURE;
    }
    struct buffer word = {0};
    buffer_shell_word(&word, wish->new_folder);
    printf("forked at step %" PRIu64 "; start the new run with --run-dir %s\n", wish->step,
           buffer_text(&word));
    buffer_free(&word);
    return 0;
}
