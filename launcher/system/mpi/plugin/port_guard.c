#include "launcher/system/mpi/plugin/port_guard.h"

#include <dirent.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "config/base/thread.h"

enum { PATIENCE_MS = 500, LOOK_EVERY_MS = 1000 };
/* More such connections may be queued behind one that was shut down. */
enum { QUICK_LOOK_MS = 2, QUICK_LOOKS = 50 };
/* The kernel counts this in retries, of which it has room for no more than 127. */
enum { KEPT_BACK_S = 3 * 3600 };

static struct {
    int port;
    struct thread_list threads;
} guarded;

/* The next name in a folder of /proc, or -1. */
static int next_number(DIR *folder) {
    for (const struct dirent *entry; folder && (entry = readdir(folder));)
        if (entry->d_name[0] != '.')
            return (int)strtol(entry->d_name, NULL, 10);
    return -1;
}

void port_guard_list_threads(struct thread_list *threads) {
    DIR *folder = opendir("/proc/self/task");
    threads->count = 0;
    for (int id; threads->count < MOST_THREADS && (id = next_number(folder)) >= 0;)
        threads->ids[threads->count++] = id;
    if (folder)
        closedir(folder);
}

static bool is_on_port(int fd) {
    union {
        struct sockaddr any;
        struct sockaddr_in four;
        struct sockaddr_in6 six;
    } own = {.six = {0}};
    if (getsockname(fd, &own.any, &(socklen_t){sizeof own}) < 0)
        return false;
    return (own.any.sa_family == AF_INET && ntohs(own.four.sin_port) == guarded.port) ||
           (own.any.sa_family == AF_INET6 && ntohs(own.six.sin6_port) == guarded.port);
}

static void keep_silent_connections_back(void) {
    DIR *folder = opendir("/proc/self/fd");
    for (int fd; (fd = next_number(folder)) >= 0;)
        if (is_on_port(fd))
            setsockopt(fd, IPPROTO_TCP, TCP_DEFER_ACCEPT, &(int){KEPT_BACK_S}, sizeof(int));
    if (folder)
        closedir(folder);
}

static bool is_receiving(long call) {
#ifdef SYS_recv
    if (call == SYS_recv)
        return true;
#endif
    return call == SYS_recvfrom;
}

/* The socket from which a thread that does not run is receiving, or -1. */
static int awaited_by(pid_t thread) {
    char text[64], *rest = NULL;
    snprintf(text, sizeof text, "/proc/self/task/%d/syscall", (int)thread);
    int fd = open(text, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return -1;
    ssize_t size = read(fd, text, sizeof text - 1);
    close(fd);
    text[size > 0 ? size : 0] = '\0';
    return is_receiving(strtol(text, &rest, 10)) ? (int)strtol(rest, NULL, 16) : -1;
}

/* Once it has been answered, a rank's socket no longer blocks. Until then nothing has been sent on
 * it, so the time since the last sending is its age. */
static bool is_overdue(int fd) {
    struct tcp_info info;
    return is_on_port(fd) && !(fcntl(fd, F_GETFL) & O_NONBLOCK) &&
           getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}) == 0 &&
           info.tcpi_last_data_sent >= PATIENCE_MS &&
           poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, 0) == 0;
}

/* It works on a copy, since libpmix may close the descriptor, and its number be used again. */
static bool release(pid_t thread) {
    int fd = awaited_by(thread), copy = fd < 0 ? -1 : fcntl(fd, F_DUPFD_CLOEXEC, 0);
    if (copy < 0)
        return false;
    /* If it is still receiving when there is nothing left to read, it waits for more. */
    bool is_held = is_overdue(copy) && awaited_by(thread) == fd && is_overdue(copy);
    if (is_held)
        shutdown(copy, SHUT_RDWR);
    close(copy);
    return is_held;
}

static void *keep_guard(void *unused) {
    for (int quick_looks = 0;;) {
        poll(NULL, 0, quick_looks > 0 ? QUICK_LOOK_MS : LOOK_EVERY_MS);
        quick_looks -= quick_looks > 0;
        for (size_t i = 0; i < guarded.threads.count; i++)
            if (release(guarded.threads.ids[i]))
                quick_looks = QUICK_LOOKS;
    }
    return unused;
}

static bool has_thread(const struct thread_list *threads, pid_t id) {
    for (size_t i = 0; i < threads->count; i++)
        if (threads->ids[i] == id)
            return true;
    return false;
}

int port_guard_start(int port, const struct thread_list *earlier) {
    struct thread_list now;
    port_guard_list_threads(&now);
    for (size_t i = 0; i < now.count; i++)
        if (!has_thread(earlier, now.ids[i]))
            guarded.threads.ids[guarded.threads.count++] = now.ids[i];
    guarded.port = port;
    keep_silent_connections_back();
    pthread_t thread;
    int error = thread_start(&thread, keep_guard, NULL);
    return error ? error : pthread_detach(thread);
}
