/* Does a launcher's part in the fence: "term begin FOLDER N" or "term end FOLDER N". With stop=K it
 * sends itself SIGSTOP before its file operation number K, from 0. */
#undef _FORTIFY_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <sys/stat.h>
#include <unistd.h>

#include "runtime/store/fence.h"
#include "tests/workers/toy.h"

#define real(function) (__extension__(__typeof__(&(function))) dlsym(RTLD_NEXT, #function))

static int64_t operations_before_stop = -1;

static void count_operation(void) {
    if (operations_before_stop-- == 0)
        raise(SIGSTOP);
}

int open(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    mode_t mode = flags & O_CREAT ? va_arg(rest, mode_t) : 0;
    va_end(rest);
    count_operation();
    return real(open)(path, flags, mode);
}

int scandir(const char *path, struct dirent ***names, int (*is_wanted)(const struct dirent *),
            int (*compare)(const struct dirent **, const struct dirent **)) {
    count_operation();
    return real(scandir)(path, names, is_wanted, compare);
}

int mkdir(const char *path, mode_t mode) {
    count_operation();
    return real(mkdir)(path, mode);
}

int rename(const char *path, const char *target) {
    count_operation();
    return real(rename)(path, target);
}

int unlink(const char *path) {
    count_operation();
    return real(unlink)(path);
}

int rmdir(const char *path) {
    count_operation();
    return real(rmdir)(path);
}

int main(int argc, char **argv) {
    if (argc < 4)
        return 2;
    uint64_t term = strtoull(argv[3], NULL, 10);
    operations_before_stop = argument(argv, "stop", -1);
    struct fault fault;
    if (strcmp(argv[1], "end") == 0) {
        fence_end_term(argv[2], term);
    } else if (fence_begin_term(argv[2], term, &fault) < 0) {
        fprintf(stderr, "%s\n", fault.text);
        return 1;
    }
    return 0;
}
