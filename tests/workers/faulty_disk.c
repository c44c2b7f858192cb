/* The scripted trainer of mishap.h on a disk that goes wrong. It defines libc's file functions, so
 * the runtime's calls come here. Those of one rank after accel_start, on paths that contain
 * `match`, are numbered from 0 and listed in the file "operations". A restarted worker has a sound
 * disk.
 *
 *   fault=KIND   kill, ENOSPC, EIO, hold, or stop (SIGSTOP)
 *   early=1      the numbering begins before accel_open; for a lone worker
 *   number=N     the operation that it strikes; or else
 *   on=FUNCTION  every call of that, for as long as the file "faulty" exists
 *   victim=RANK  default 0
 *   lacks=NAME   link, symlink, flock, fsync or rename never works, on any rank and from the start
 *   tally=1      each rank prints how many bytes of parts it has read and written
 *   match=TEXT   default "/checkpoints"
 *   exchange=0   the file system cannot exchange two folders, as NFS cannot
 *   read_ms=N    how long every pread takes, from the very start */
#undef _FORTIFY_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <sys/file.h>
#include <sys/stat.h>

#include "tests/workers/mishap.h"

#define real(function) (__extension__(__typeof__(&(function))) dlsym(RTLD_NEXT, #function))

static char **arguments;
static atomic_int list_fd = -1, operations;

static _Atomic uint64_t bytes_read, bytes_written;
static int own_rank;

static bool lacks(const char *function) {
    bool is_lacking = arguments && strcmp(text_argument(arguments, "lacks", ""), function) == 0;
    errno = is_lacking ? EPERM : errno;
    return is_lacking;
}

static bool fault_is(const char *kind) {
    return strcmp(text_argument(arguments, "fault", ""), kind) == 0;
}

static void begin_list(void) {
    list_fd = open("operations", O_WRONLY | O_CREAT | O_TRUNC, 0666);
}

static void arm(const accel_run *run) {
    const char *restarts = getenv("TORCHELASTIC_RESTART_COUNT");
    own_rank = accel_rank(run);
    if (own_rank == argument(arguments, "victim", 0) && (!restarts || strcmp(restarts, "0") == 0))
        begin_list();
}

/* A stop before a close or a sync is as good as one before the next operation, and all the writes
 * to one part are alike. */
static bool is_worth_a_stop(const char *function, const char *path) {
    static _Thread_local bool was_writing_part;
    bool writes_part = strcmp(function, "write") == 0 && strstr(path, ".safetensors");
    bool is_repeat = writes_part && was_writing_part;
    was_writing_part = writes_part;
    return !is_repeat && strcmp(function, "close") != 0 && !strstr(function, "sync");
}

static bool is_struck(const char *function, const char *path, const char *target) {
    if (list_fd < 0 || !strstr(path, text_argument(arguments, "match", "/checkpoints")))
        return false;
    if (fault_is("stop") && !is_worth_a_stop(function, path))
        return false;
    dprintf(list_fd, "%s %s%s%s\n", function, path, *target ? " " : "", target);
    return argument(arguments, "number", -1) == operations++ ||
           (strcmp(text_argument(arguments, "on", ""), function) == 0 &&
            access("faulty", F_OK) == 0);
}

static bool path_of(int fd, char path[PATH_MAX]) {
    char link[32];
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    memset(path, 0, PATH_MAX);
    return readlink(link, path, PATH_MAX - 1) > 0;
}

static bool is_struck_at(const char *function, int fd) {
    char path[PATH_MAX];
    return path_of(fd, path) && is_struck(function, path, "");
}

static bool is_struck_in(const char *function, int folder_fd, const char *name) {
    char folder[PATH_MAX], path[2 * PATH_MAX];
    return path_of(folder_fd, folder) && snprintf(path, sizeof path, "%s/%s", folder, name) > 0 &&
           is_struck(function, path, "");
}

static ssize_t tally(_Atomic uint64_t *sum, int fd, ssize_t bytes) {
    char path[PATH_MAX];
    if (bytes > 0 && path_of(fd, path) && strstr(path, ".safetensors"))
        *sum += (uint64_t)bytes;
    return bytes;
}

/* True, with errno set, if the operation is to fail. */
static bool strike(void) {
    if (fault_is("kill"))
        raise(SIGKILL);
    if (fault_is("stop"))
        return raise(SIGSTOP) != 0;
    while (fault_is("hold") && access("faulty", F_OK) == 0)
        usleep(1000);
    errno = fault_is("EIO") ? EIO : ENOSPC;
    return !fault_is("hold");
}

int open(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    mode_t mode = flags & O_CREAT ? va_arg(rest, mode_t) : 0;
    va_end(rest);
    return is_struck("open", path, "") && strike() ? -1 : real(open)(path, flags, mode);
}

int openat(int folder_fd, const char *name, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    mode_t mode = flags & O_CREAT ? va_arg(rest, mode_t) : 0;
    va_end(rest);
    return is_struck_in("open", folder_fd, name) && strike()
               ? -1
               : real(openat)(folder_fd, name, flags, mode);
}

int ftruncate(int fd, off_t length) {
    return is_struck_at("ftruncate", fd) && strike() ? -1 : real(ftruncate)(fd, length);
}

int flock(int fd, int operation) {
    return lacks("flock") ? -1 : real(flock)(fd, operation);
}

/* Half of a write that is struck reaches the file. */
ssize_t write(int fd, const void *data, size_t size) {
    if (!is_struck_at("write", fd))
        return tally(&bytes_written, fd, real(write)(fd, data, size));
    ssize_t written = real(write)(fd, data, (size + 1) / 2);
    return strike() ? -1 : written;
}

ssize_t pread(int fd, void *data, size_t size, off_t offset) {
    if (arguments)
        usleep((useconds_t)argument(arguments, "read_ms", 0) * 1000);
    return tally(&bytes_read, fd, real(pread)(fd, data, size, offset));
}

/* As in Linux, the descriptor is gone even if the call fails. */
int close(int fd) {
    bool struck = is_struck_at("close", fd);
    int result = real(close)(fd);
    return struck && strike() ? -1 : result;
}

int fsync(int fd) {
    char path[PATH_MAX];
    if (path_of(fd, path) && strstr(path, ".safetensors") && lacks("fsync"))
        return -1;
    return is_struck_at("fsync", fd) && strike() ? -1 : real(fsync)(fd);
}

int fdatasync(int fd) {
    return is_struck_at("fdatasync", fd) && strike() ? -1 : real(fdatasync)(fd);
}

int mkdir(const char *path, mode_t mode) {
    return is_struck("mkdir", path, "") && strike() ? -1 : real(mkdir)(path, mode);
}

int rename(const char *path, const char *target) {
    return lacks("rename") || (is_struck("rename", path, target) && strike())
               ? -1
               : real(rename)(path, target);
}

int renameat2(int from, const char *path, int to, const char *target, unsigned flags) {
    errno = EINVAL;
    if (!argument(arguments, "exchange", 1))
        return -1;
    return is_struck("exchange", path, target) && strike()
               ? -1
               : real(renameat2)(from, path, to, target, flags);
}

int symlink(const char *target, const char *path) {
    return lacks("symlink") || (is_struck("symlink", path, target) && strike())
               ? -1
               : real(symlink)(target, path);
}

int link(const char *path, const char *target) {
    return lacks("link") || (is_struck("link", path, target) && strike())
               ? -1
               : real(link)(path, target);
}

int unlink(const char *path) {
    return is_struck("unlink", path, "") && strike() ? -1 : real(unlink)(path);
}

int rmdir(const char *path) {
    return is_struck("rmdir", path, "") && strike() ? -1 : real(rmdir)(path);
}

int main(int argc, char **argv) {
    (void)argc;
    arguments = argv;
    if (argument(argv, "early", 0))
        begin_list();
    int status = mishap_main(argv, list_fd < 0 ? arm : NULL);
    if (argument(argv, "tally", 0))
        printf("rank=%d read=%" PRIu64 " written=%" PRIu64 "\n", own_rank, bytes_read,
               bytes_written);
    return status;
}
