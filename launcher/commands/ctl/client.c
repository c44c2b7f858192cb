/* accel-ctl's side of the mailbox. */
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "config/base/clock.h"
#include "launcher/commands/ctl/ctl.h"
#include "launcher/commands/ctl/history.h"
#include "launcher/system/mailbox.h"
#include "runtime/protocol/run_folder.h"

/* Long enough for the caches of a network file system. */
#define PATIENCE_NS (75 * NS_PER_S)
enum { TRIES_FOR_MAILBOX = 50 };

/* 0 if nobody has locked it, EWOULDBLOCK if somebody has, or why there is no telling. */
static int probe_lock(const char *path) {
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    int error = fd >= 0 && flock(fd, LOCK_SH | LOCK_NB) < 0 ? errno : 0;
    close_fd(&fd);
    return error;
}

bool client_job_runs(const char *folder) {
    int error = probe_lock(path_join(folder, LOCK_FILE).text);
    if (error == EWOULDBLOCK || probe_lock(folder) == EWOULDBLOCK || run_folder_has_members(folder))
        return true;
    if (error == 0)
        return false;
    /* Where nothing can be locked, a job runs until it has recorded its verdict. */
    json_t *last = history_last_words(folder);
    bool ended = json_is_integer(json_object_get(last, "status"));
    json_decref(last);
    return !ended;
}

void client_pause(void) {
    usleep(20000);
}

static json_t *await_answer(const char *folder, const char *path, const sigset_t *stops) {
    json_t *answer = NULL;
    sigset_t pending;
    for (int64_t deadline = clock_now_ns() + PATIENCE_NS; clock_now_ns() < deadline;
         client_pause()) {
        bool runs = client_job_runs(folder);
        sigpending(&pending);
        sigandset(&pending, &pending, stops);
        if ((answer = json_load_file(path, JSON_ALLOW_NUL, NULL)) || !runs ||
            !sigisemptyset(&pending))
            break;
    }
    return answer;
}

/* A launcher makes its mailbox just after it has taken the lock, and removes it just before. */
static int post(const char *folder, const char *control, const char *name, const char *request) {
    for (int tries = 1; mailbox_put(control, name, ".ask", request) < 0; tries++) {
        if (errno != ENOENT || tries == TRIES_FOR_MAILBOX || !client_job_runs(folder))
            return -1;
        client_pause();
    }
    return 0;
}

/* A request that is given up must not be carried out later, so Ctrl-C waits for its removal. */
static json_t *exchange(const char *folder, const char *request, struct fault *fault) {
    struct path control = path_join(folder, CONTROL_FOLDER);
    char name[64];
    snprintf(name, sizeof name, "%d-%llx", (int)getpid(), (long long)clock_now_ns());
    sigset_t stops, before;
    sigemptyset(&stops);
    sigaddset(&stops, SIGINT);
    sigaddset(&stops, SIGTERM);
    sigprocmask(SIG_BLOCK, &stops, &before);
    json_t *answer = NULL;
    if (post(folder, control.text, name, request) < 0)
        fault_set(fault, "%s",
                  errno == EACCES   ? "only the job's owner can ask it anything"
                  : errno == ENOENT ? "the program runs without accel-launch"
                                    : strerror(errno));
    else if (!(answer =
                   await_answer(folder, mailbox_path(control.text, name, ".answer").text, &stops)))
        fault_set(fault, "its launcher does not answer; it may be suspended");
    unlink(mailbox_path(control.text, name, ".ask").text);
    unlink(mailbox_path(control.text, name, ".answer").text);
    sigprocmask(SIG_SETMASK, &before, NULL);
    return answer;
}

json_t *client_ask(const char *folder, const char *request, bool quiet) {
    struct fault fault = {"it has only just started"};
    json_t *answer = client_job_runs(folder) ? exchange(folder, request, &fault) : NULL;
    if (answer && !json_object_get(answer, "error"))
        return answer;
    if (answer)
        complain("\"%s\" is refused: %s", request, text_at(answer, "error"));
    else if (client_job_runs(folder))
        complain("cannot reach the job in %s: %s", folder, fault.text);
    else if (!quiet)
        complain("no job is running in %s", folder);
    json_decref(answer);
    return NULL;
}
