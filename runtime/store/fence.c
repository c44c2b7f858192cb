/* A launcher may be paused before any call here, and wake in a later term. That is harmless,
 * because whatever it renames or removes lies in the folder of its own term or of an earlier one,
 * and the later term has removed all of those. */
#include "runtime/store/fence.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "config/base/names.h"
#include "config/base/words.h"
#include "runtime/protocol/run_folder.h"

#define TERM_PREFIX ".accel-term-"
#define ENDED_SUFFIX ".ended"
#define COPY_NAME ".accel-copy"

/* A machine that still has a renamed folder in its cache can add to it while it is emptied. */
enum { MOST_TRIES_TO_EMPTY = 100 };

struct term_name fence_folder_name(uint64_t term) {
    struct term_name name;
    snprintf(name.text, sizeof name.text, TERM_PREFIX "%" PRIu64, term);
    return name;
}

static bool exists(const char *path) {
    struct stat status;
    return lstat(path, &status) == 0;
}

static bool is_absence(int error) {
    return error == ENOENT || error == ENOTDIR || error == ESTALE;
}

bool fence_knows_term(const char *run_folder, uint64_t term) {
    char lease[48];
    snprintf(lease, sizeof lease, LEASE_PREFIX "%" PRIu64, term);
    return access(path_join(run_folder, lease).text, F_OK) == 0 || !is_absence(errno) ||
           exists(path_join(run_folder, fence_folder_name(term).text).text);
}

/* The N of the name PREFIX-N or PREFIX-N.ended, or 0. */
static uint64_t term_in(const char *name, const char *prefix) {
    if (!starts_with(name, prefix))
        return 0;
    const char *digits = name + strlen(prefix), *rest = digits + strspn(digits, "0123456789");
    return !*rest || strcmp(rest, ENDED_SUFFIX) == 0 ? strtoull(digits, NULL, 10) : 0;
}

static int is_being_renamed(const struct dirent *entry) {
    return entry->d_name[0] != '.';
}

static int is_term_folder(const struct dirent *entry) {
    return term_in(entry->d_name, TERM_PREFIX) > 0;
}

static int is_lease(const struct dirent *entry) {
    return term_in(entry->d_name, LEASE_PREFIX) > 0;
}

/* A hidden folder is kept, since it may hold a save that the next start can complete. A hidden file
 * is only a draft. */
static int move_out(const char *run_folder, const char *folder, const char *name) {
    struct path from = path_join(folder, name), home = path_join(run_folder, CHECKPOINTS_FOLDER);
    struct stat status;
    if (lstat(from.text, &status) < 0)
        return -1;
    if (name[0] == '.' && !S_ISDIR(status.st_mode))
        return unlink(from.text);
    bool is_metrics = strcmp(name, METRICS_FILE) == 0;
    if (!is_metrics && mkdir(home.text, 0777) < 0 && errno != EEXIST)
        return -1;
    struct path to = path_join(is_metrics ? run_folder : home.text, name);
    return rename(from.text, exists(to.text) ? aside_name(to.text, "kept").text : to.text);
}

/* Whatever vanishes meanwhile has been moved by another launcher that is doing the same. */
static int move_all_out(const char *run_folder, const char *folder,
                        int (*is_wanted)(const struct dirent *)) {
    struct names names = names_read(folder, is_wanted, alphasort);
    int error = names.count < 0 && !is_absence(errno) ? errno : 0;
    for (int i = 0; i < names.count; i++)
        if (move_out(run_folder, folder, names.list[i]->d_name) < 0 && !is_absence(errno))
            error = errno;
    names_free(names);
    errno = error;
    return error ? -1 : 0;
}

/* The rename stops a worker at its next look for the folder. It takes the removal to stop one that
 * has found the folder already, as in the middle of a system call or in an NFS client's cache. */
static int remove_term_folder(const char *run_folder, const char *parent, uint64_t term,
                              struct fault *fault) {
    struct path live = path_join(parent, fence_folder_name(term).text), ended;
    snprintf(ended.text, sizeof ended.text, "%.4000s" ENDED_SUFFIX, live.text);
    for (int tries = 0; tries < MOST_TRIES_TO_EMPTY; tries++) {
        bool is_away = rename(live.text, ended.text) == 0 || is_absence(errno);
        if ((!is_away && errno != ENOTEMPTY && errno != EEXIST) ||
            move_all_out(run_folder, ended.text, any_name) < 0)
            break;
        if ((rmdir(ended.text) == 0 || is_absence(errno)) && is_away)
            return 0;
    }
    return fail(fault, "cannot remove %s, through which a former coordinator may still save: %s",
                live.text, strerror(errno));
}

/* Returns how many it found, or -1. */
static int remove_term_folders(const char *run_folder, const char *parent, uint64_t last_term,
                               struct fault *fault) {
    struct names names = names_read(parent, is_term_folder, versionsort);
    int found = 0;
    if (names.count < 0 && !is_absence(errno))
        return fail(fault, "cannot list %s: %s", parent, strerror(errno));
    for (int i = 0; found >= 0 && i < names.count; i++) {
        uint64_t term = term_in(names.list[i]->d_name, TERM_PREFIX);
        if (term <= last_term)
            found = remove_term_folder(run_folder, parent, term, fault) < 0 ? -1 : found + 1;
    }
    names_free(names);
    return found;
}

/* It looks twice, since a listing can miss a folder that another launcher renames just then. */
static int end_terms(const char *run_folder, uint64_t last_term, struct fault *fault) {
    struct path checkpoints = path_join(run_folder, CHECKPOINTS_FOLDER);
    for (int look = 0; look < 2; look++)
        if (remove_term_folders(run_folder, checkpoints.text, last_term, fault) < 0 ||
            remove_term_folders(run_folder, run_folder, last_term, fault) < 0)
            return -1;
    return 0;
}

static int copy_file(int from, const char *path) {
    struct stat status;
    if (fstat(from, &status) < 0)
        return -1;
    int to = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    if (to < 0)
        return -1;
    /* Not every file system has modes. */
    fchmod(to, status.st_mode & 0777);
    char chunk[65536];
    ssize_t got = 0;
    do
        got = read(from, chunk, sizeof chunk);
    while (got > 0 ? file_write_all(to, chunk, (size_t)got) == 0 : got < 0 && errno == EINTR);
    if (got == 0 && fsync(to) == 0)
        return close(to);
    close_fd(&to);
    return -1;
}

int fence_renew_file(const char *run_folder, const char *name, const char *drafts,
                     struct fault *fault) {
    struct path path = path_join(run_folder, name), copy = path_join(drafts, COPY_NAME);
    struct stat status;
    if (stat(path.text, &status) < 0 ? errno == ENOENT : !S_ISREG(status.st_mode))
        return 0;
    int fd = open(path.text, O_RDONLY | O_CLOEXEC), result = 0;
    if (fd < 0 || copy_file(fd, copy.text) < 0 || rename(copy.text, path.text) < 0 ||
        folder_sync(run_folder) < 0) {
        result = fail(fault, "cannot copy %s, which a former coordinator may still write to: %s",
                      path.text, strerror(errno));
        unlink(copy.text);
    }
    close_fd(&fd);
    return result;
}

static int check_is_last(const char *run_folder, uint64_t term, struct fault *fault) {
    struct names names = names_read(run_folder, is_lease, NULL);
    if (names.count < 0)
        return fail(fault, "cannot list %s: %s", run_folder, strerror(errno));
    uint64_t last = term;
    for (int i = 0; i < names.count; i++)
        last = max_u64(last, term_in(names.list[i]->d_name, LEASE_PREFIX));
    names_free(names);
    return last == term ? 0
                        : fail(fault,
                               "another coordinator has taken over %s: its term is %" PRIu64
                               ", and this one's was %" PRIu64,
                               run_folder, last, term);
}

/* The folders are made before the look for a later lease. So either that look finds the lease, or
 * the later term begins after it, and finds the folders. */
int fence_begin_term(const char *run_folder, uint64_t term, struct fault *fault) {
    struct term_name name = fence_folder_name(term);
    struct path own = path_join(run_folder, name.text);
    if (mkdir(own.text, 0777) < 0 && errno != EEXIST)
        return fail(fault, "cannot make %s: %s", own.text, strerror(errno));
    /* If checkpoints/ is there but cannot be written, the workers' trial of a save says so. */
    mkdir(path_join(path_join(run_folder, CHECKPOINTS_FOLDER).text, name.text).text, 0777);
    int result = check_is_last(run_folder, term, fault);
    if (result == 0)
        result = end_terms(run_folder, term - 1, fault);
    /* The copy has all that any checkpoint counts on, since those lines were synced before their
     * commit, and the earlier terms can commit no more. */
    if (result == 0 && term > 1)
        result = fence_renew_file(run_folder, METRICS_FILE, own.text, fault);
    /* A later term is also the likeliest reason for a failure above, and the one to report. */
    if (check_is_last(run_folder, term, fault) < 0)
        result = -1;
    if (result < 0)
        fence_end_term(run_folder, term);
    return result;
}

/* What cannot be removed now is found by the next start. */
void fence_end_term(const char *run_folder, uint64_t term) {
    struct fault ignored;
    remove_term_folder(run_folder, path_join(run_folder, CHECKPOINTS_FOLDER).text, term, &ignored);
    remove_term_folder(run_folder, run_folder, term, &ignored);
}

/* The folder in checkpoints/ is made last and removed first, so the other one tells of both. */
int fence_end_all_terms(const char *run_folder, struct fault *fault) {
    struct names names = names_read(run_folder, is_term_folder, NULL);
    names_free(names);
    if (names.count <= 0)
        return 0;
    return end_terms(run_folder, UINT64_MAX, fault) < 0
               ? -1
               : fence_renew_file(run_folder, METRICS_FILE, run_folder, fault);
}

void fence_undo_renames(const char *run_folder, uint64_t term) {
    struct term_name name = fence_folder_name(term);
    struct path checkpoints = path_join(run_folder, CHECKPOINTS_FOLDER);
    move_all_out(run_folder, path_join(checkpoints.text, name.text).text, is_being_renamed);
    move_all_out(run_folder, path_join(run_folder, name.text).text, is_being_renamed);
}
