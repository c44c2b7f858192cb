#include "launcher/system/process/children.h"

#include <dirent.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "config/base/files.h"

bool pid_list_has(const struct pid_list *list, pid_t pid) {
    for (size_t i = 0; i < list->count; i++)
        if (list->pids[i] == pid)
            return true;
    return false;
}

/* Asking the kernel to wait, without waiting or reaping, says whether it is ours. */
static bool has_child(idtype_t kind, pid_t pid) {
    siginfo_t info;
    return waitid(kind, (id_t)pid, &info, WEXITED | WNOHANG | WNOWAIT) == 0;
}

void children_list(struct pid_list *children) {
    children->count = 0;
    int proc = has_child(P_ALL, 0) ? open("/proc", O_RDONLY | O_DIRECTORY | O_CLOEXEC) : -1;
    _Alignas(struct dirent64) char entries[16384];
    ssize_t size = 0;
    while (proc >= 0 && (size = syscall(SYS_getdents64, proc, entries, sizeof entries)) > 0) {
        for (ssize_t at = 0; at < size && children->count < MOST_LISTED;) {
            const struct dirent64 *entry = (const struct dirent64 *)(entries + at);
            pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
            if (pid > 0 && has_child(P_PID, pid))
                children->pids[children->count++] = pid;
            at += entry->d_reclen;
        }
    }
    close_fd(&proc);
}

void children_kill_all(const struct pid_list *spared) {
    struct pid_list children;
    for (size_t killed = 1; killed > 0;) {
        children_list(&children);
        killed = 0;
        /* One that we may not signal (it changed its user) is left, rather than waited for. */
        for (size_t i = 0; i < children.count; i++)
            if (!pid_list_has(spared, children.pids[i]) && kill(children.pids[i], SIGKILL) == 0)
                children.pids[killed++] = children.pids[i];
        for (size_t i = 0; i < killed; i++)
            waitpid(children.pids[i], NULL, 0);
    }
}
