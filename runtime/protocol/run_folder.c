#include "runtime/protocol/run_folder.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "config/base/number.h"
#include "config/base/words.h"

static int make_new_folder(struct path *path) {
    snprintf(path->text, sizeof path->text, RUNS_FOLDER);
    if (folder_make(RUNS_FOLDER) < 0)
        return -1;
    time_t now = time(NULL);
    struct tm local;
    size_t size = strftime(path->text, sizeof path->text, RUNS_FOLDER "/%Y%m%d-%H%M%S",
                           localtime_r(&now, &local));
    for (int serial = 2; mkdir(path->text, 0777) < 0; serial++) {
        if (errno != EEXIST)
            return -1;
        snprintf(path->text + size, sizeof path->text - size, "-%d", serial);
    }
    return folder_sync(RUNS_FOLDER);
}

/* The keeper of a launcher that was just killed holds on until the last worker is dead. */
static int take_lock(int fd) {
    for (int tries = 1; flock(fd, LOCK_EX | LOCK_NB) < 0; tries++) {
        if (errno != EWOULDBLOCK || tries == 50)
            return -1;
        usleep(10000);
    }
    return 0;
}

#define LEASED_MARK "with a lease\n"

struct signature {
    char text[352];
};

static struct signature read_signature(const struct run_folder *folder) {
    struct signature holder = {""};
    int fd = openat(folder->fd, LOCK_FILE, O_RDONLY | O_CLOEXEC);
    if (fd >= 0 && read(fd, holder.text, sizeof holder.text - 1) < 0)
        holder.text[0] = '\0';
    close_fd(&fd);
    return holder;
}

static int refuse_second_job(const struct run_folder *folder, struct fault *fault) {
    struct signature holder = read_signature(folder);
    const char *name = holder.text[0] ? holder.text : "another job";
    return fail(fault,
                "the run folder %s is in use by %.*s; wait for that job or choose another folder",
                folder->shown.text, (int)strcspn(name, "\n"), name);
}

/* Without a signature the lock still keeps others out, so a full disk is no obstacle here. */
static void sign_lock(const struct run_folder *folder, int fd) {
    char host[256] = "";
    gethostname(host, sizeof host - 1);
    if (ftruncate(fd, 0) == 0 && lseek(fd, 0, SEEK_SET) == 0)
        dprintf(fd, "pid %d on %s\n%s", (int)getpid(), host, folder->is_leased ? LEASED_MARK : "");
}

static int lock(struct run_folder *folder, struct fault *warning, struct fault *fault) {
    const char *name = folder->shown.text;
    /* Not every file system can lock a folder, and then the file has to do. */
    if (take_lock(folder->fd) < 0 && errno == EWOULDBLOCK)
        return refuse_second_job(folder, fault);
    folder->lock_fd = openat(folder->fd, LOCK_FILE, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (folder->lock_fd < 0)
        return fail(fault, "cannot write in the run folder %s: %s", name, strerror(errno));
    if (take_lock(folder->lock_fd) < 0) {
        if (errno == EWOULDBLOCK)
            return refuse_second_job(folder, fault);
        fault_set(warning, "cannot lock the run folder %s (%s), so nothing keeps a second job out",
                  name, strerror(errno));
    }
    sign_lock(folder, folder->lock_fd);
    return 0;
}

int run_folder_visit(struct run_folder *folder, const char *named, struct fault *fault) {
    *folder = NO_RUN_FOLDER;
    if (named)
        snprintf(folder->shown.text, sizeof folder->shown.text, "%s", named);
    if ((named ? folder_make(named) : make_new_folder(&folder->shown)) < 0 ||
        !realpath(folder->shown.text, folder->path.text))
        return fail(fault, "cannot make the run folder %.300s: %s", folder->shown.text,
                    strerror(errno));
    return run_folder_hold(folder, fault);
}

int run_folder_hold(struct run_folder *folder, struct fault *fault) {
    folder->fd = open(folder->path.text, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    return folder->fd < 0 ? fail(fault, "cannot open the run folder %.300s: %s", folder->path.text,
                                 strerror(errno))
                          : 0;
}

static bool leads_to(const char *path, const struct stat *held) {
    struct stat found;
    return stat(path, &found) == 0 && found.st_dev == held->st_dev && found.st_ino == held->st_ino;
}

int run_folder_locate(const struct run_folder *folder, struct path *now, struct fault *fault) {
    struct stat held;
    *now = folder->path;
    bool is_held = fstat(folder->fd, &held) == 0;
    /* That is how NFS reports a folder which another machine has removed. */
    bool is_stale = !is_held && errno == ESTALE;
    if (!is_held && !is_stale)
        return fail(fault, "cannot reach the run folder %s: %s", folder->path.text,
                    strerror(errno));
    if (is_held && leads_to(now->text, &held))
        return 0;
    if (is_stale || held.st_nlink == 0) {
        fault_set(fault, "the run folder %s has been removed", folder->path.text);
        return RUN_FOLDER_REMOVED;
    }
    char link[32];
    snprintf(link, sizeof link, "/proc/self/fd/%d", folder->fd);
    *now = (struct path){""};
    if (readlink(link, now->text, sizeof now->text - 1) > 0 && leads_to(now->text, &held))
        return 0;
    return fail(fault, "the run folder is no longer at %s, and cannot be found", folder->path.text);
}

int run_folder_open_leased(struct run_folder *folder, const char *named, struct fault *warning,
                           struct fault *fault) {
    warning->text[0] = '\0';
    if (run_folder_visit(folder, named, fault) == 0 && lock(folder, warning, fault) == 0)
        return 0;
    run_folder_close(folder);
    return -1;
}

int run_folder_enrol(const struct run_folder *folder) {
    int fd = openat(folder->fd, MEMBERS_FILE, O_RDONLY | O_CLOEXEC);
    if (fd >= 0 && flock(fd, LOCK_SH) < 0)
        close_fd(&fd);
    return fd;
}

bool run_folder_has_members(const char *path) {
    int fd = open(path_join(path, MEMBERS_FILE).text, O_RDWR | O_CLOEXEC);
    bool is_held = fd >= 0 && flock(fd, LOCK_EX | LOCK_NB) < 0 && errno == EWOULDBLOCK;
    close_fd(&fd);
    return is_held;
}

int run_folder_open(struct run_folder *folder, const char *named, struct fault *warning,
                    struct fault *fault) {
    if (run_folder_open_leased(folder, named, warning, fault) < 0)
        return -1;
    if (!run_folder_has_members(folder->path.text))
        return 0;
    run_folder_close(folder);
    return fail(fault,
                "the run folder %s is in use by a job that is replacing its node 0; end that job's "
                "other launchers, or choose another folder",
                folder->shown.text);
}

bool run_folder_has_lost(const struct run_folder *folder, const char *name, int fd) {
    struct stat named, held;
    if (fstatat(folder->fd, name, &named, 0) < 0)
        return errno == ENOENT;
    if (fstat(fd, &held) < 0)
        return errno == ESTALE;
    return named.st_dev != held.st_dev || named.st_ino != held.st_ino;
}

void run_folder_restore_lock(const struct run_folder *folder) {
    int fd = openat(folder->fd, LOCK_FILE, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (fd >= 0 && (flock(fd, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) &&
        dup3(fd, folder->lock_fd, O_CLOEXEC) >= 0)
        sign_lock(folder, fd);
    close_fd(&fd);
}

void run_folder_mark_leased(struct run_folder *folder, bool is_leased) {
    folder->is_leased = is_leased;
    sign_lock(folder, folder->lock_fd);
    flock(folder->fd, is_leased ? LOCK_UN : LOCK_EX | LOCK_NB);
}

bool run_folder_is_leased(const struct run_folder *folder) {
    return ends_with(read_signature(folder).text, LEASED_MARK);
}

int run_folder_check_takeover(const struct run_folder *folder, struct fault *fault) {
    int fd = openat(folder->fd, LOCK_FILE, O_RDONLY | O_CLOEXEC);
    bool is_held = fd >= 0 && flock(fd, LOCK_SH | LOCK_NB) < 0 && errno == EWOULDBLOCK;
    close_fd(&fd);
    return is_held && !run_folder_is_leased(folder) ? refuse_second_job(folder, fault) : 0;
}

int run_folder_seize_lock(struct run_folder *folder, const char *draft, struct fault *fault) {
    folder->is_leased = true;
    folder->lock_fd = openat(folder->fd, draft, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (folder->lock_fd >= 0) {
        flock(folder->lock_fd, LOCK_EX | LOCK_NB); /* Where that fails, the lease has to do. */
        sign_lock(folder, folder->lock_fd);
    }
    if (folder->lock_fd < 0 || renameat(folder->fd, draft, folder->fd, LOCK_FILE) < 0)
        return fail(fault, "cannot write in the run folder %s: %s", folder->shown.text,
                    strerror(errno));
    return 0;
}

bool run_folder_has_checkpoint(const char *path) {
    DIR *entries = opendir(path_join(path, CHECKPOINTS_FOLDER).text);
    bool found = false;
    for (const struct dirent *entry; entries && !found && (entry = readdir(entries));)
        found = starts_with(entry->d_name, "step-") &&
                number_parse_count(entry->d_name + strlen("step-"), &(int64_t){0});
    if (entries)
        closedir(entries);
    return found;
}

void run_folder_close(struct run_folder *folder) {
    close_fd(&folder->lock_fd);
    close_fd(&folder->fd);
}

struct path aside_name(const char *path, const char *label) {
    struct path name;
    struct stat status;
    int serial = 1;
    do
        snprintf(name.text, sizeof name.text, "%.4000s.%s-%d", path, label, serial++);
    while (lstat(name.text, &status) == 0);
    return name;
}

int move_aside(const char *path, const char *label, struct path *moved) {
    *moved = aside_name(path, label);
    return rename(path, moved->text);
}
