#include "launcher/coordinator/lease_file.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <sodium.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/stat.h>
#include <unistd.h>

#include "config/base/number.h"
#include "config/base/thread.h"
#include "launcher/base/support.h"
#include "launcher/policy/silence.h"
#include "runtime/protocol/run_folder.h"
#include "runtime/store/fence.h"

#define LAYOUT "{sI ss si sI sI so ss si sI s{si sb sI sI sb sI si si si si si sb sb sI}}"

/* Every version has one size, so that it is replaced by one write. A new file under the old name
 * would stay unseen for as long as NFS caches the folder. */
enum { LEASE_BYTES = 1024 };

static const char *const state_names[] = {
    [LEASE_HELD] = "held", [LEASE_RESIGNED] = "resigned", [LEASE_ENDED] = "ended"};

static struct short_text name_of(uint64_t term) {
    struct short_text name;
    snprintf(name.text, sizeof name.text, LEASE_PREFIX "%" PRIu64, min_u64(term, UINT32_MAX));
    return name;
}

static int write_lease(int fd, const struct lease *lease) {
    const struct legacy *legacy = &lease->legacy;
    json_t *object = json_pack(
        LAYOUT, "beat", (json_int_t)lease->beat, "state", state_names[lease->state], "status",
        lease->status, "job", (json_int_t)lease->job, "instance", (json_int_t)lease->instance,
        "holder", json_text(lease->holder, strlen(lease->holder)), "host", lease->coordinator.host,
        "port", lease->coordinator.port, "timeout_ns", (json_int_t)lease->timeout_ns, "legacy",
        "attempt", legacy->attempt, "running", legacy->running, "highest_step",
        (json_int_t)legacy->highest_step, "restarts", (json_int_t)legacy->restarts.used,
        "uses_runtime", legacy->restarts.uses_runtime, "best_step",
        (json_int_t)legacy->restarts.best_step, "fruitless", legacy->restarts.fruitless,
        "launchers", legacy->launchers, "workers", legacy->workers, "pinned", legacy->pinned,
        "stop_signal", legacy->stop_signal, "warned", legacy->warned, "folder_moved",
        legacy->folder_moved, "saved_step", (json_int_t)legacy->saved_step);
    char text[LEASE_BYTES];
    memset(text, ' ', sizeof text);
    json_dumpb(object, text, sizeof text - 1, JSON_COMPACT);
    json_decref(object);
    text[sizeof text - 1] = '\n';
    return file_write_all(fd, text, sizeof text);
}

static int unpack(json_t *object, struct lease *lease) {
    struct legacy *legacy = &lease->legacy;
    json_int_t beat = 0, job = 0, instance = 0, timeout = 0, highest = 0, used = 0, best = 0,
               saved = 0;
    int running = 0, uses_runtime = 0, warned = 0, moved = 0;
    const char *state = NULL, *host = NULL;
    json_t *holder = NULL;
    if (json_unpack(object, LAYOUT, "beat", &beat, "state", &state, "status", &lease->status, "job",
                    &job, "instance", &instance, "holder", &holder, "host", &host, "port",
                    &lease->coordinator.port, "timeout_ns", &timeout, "legacy", "attempt",
                    &legacy->attempt, "running", &running, "highest_step", &highest, "restarts",
                    &used, "uses_runtime", &uses_runtime, "best_step", &best, "fruitless",
                    &legacy->restarts.fruitless, "launchers", &legacy->launchers, "workers",
                    &legacy->workers, "pinned", &legacy->pinned, "stop_signal",
                    &legacy->stop_signal, "warned", &warned, "folder_moved", &moved, "saved_step",
                    &saved) < 0)
        return -1;
    for (size_t i = 0; i < COUNT_OF(state_names); i++)
        if (strcmp(state, state_names[i]) == 0)
            lease->state = (enum lease_state)i;
    snprintf(lease->coordinator.host, sizeof lease->coordinator.host, "%s", host);
    snprintf(lease->holder, sizeof lease->holder, "%s",
             json_is_string(holder) ? json_string_value(holder) : "");
    lease->beat = (uint64_t)beat;
    lease->job = (uint64_t)job;
    lease->instance = (uint64_t)instance;
    lease->timeout_ns = timeout;
    legacy->running = running;
    legacy->highest_step = (uint64_t)highest;
    legacy->restarts.used = used;
    legacy->restarts.uses_runtime = uses_runtime;
    legacy->restarts.best_step = (uint64_t)best;
    legacy->warned = warned;
    legacy->folder_moved = moved;
    legacy->saved_step = saved;
    return 0;
}

static int find_newest(int folder, uint64_t *newest) {
    int fd = openat(folder, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    DIR *entries = fd < 0 ? NULL : fdopendir(fd);
    if (!entries) {
        close_fd(&fd);
        return -1;
    }
    int64_t term = 0;
    for (const struct dirent *entry; (entry = readdir(entries));)
        if (starts_with(entry->d_name, LEASE_PREFIX) &&
            number_parse_count(entry->d_name + strlen(LEASE_PREFIX), &term) && term < UINT32_MAX)
            *newest = max_u64(*newest, (uint64_t)term);
    closedir(entries);
    return 0;
}

int lease_read(int folder, struct lease *lease) {
    *lease = (struct lease){0};
    if (find_newest(folder, &lease->term) < 0)
        return -1;
    if (lease->term == 0)
        return 0;
    struct buffer text = {0};
    int fd = openat(folder, name_of(lease->term).text, O_RDONLY | O_CLOEXEC);
    json_t *object = fd >= 0 && file_read_rest(fd, LEASE_BYTES, &text) == 0
                         ? json_loads(buffer_text(&text), 0, NULL)
                         : NULL;
    int result = unpack(object, lease);
    json_decref(object);
    buffer_free(&text);
    close_fd(&fd);
    return result;
}

int lease_make(int folder, const struct lease *lease) {
    char draft[48];
    snprintf(draft, sizeof draft, ".accel-lease-%08" PRIx32 "%08" PRIx32, randombytes_random(),
             randombytes_random());
    int fd = openat(folder, draft, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (fd < 0)
        return -1;
    int result = write_lease(fd, lease) < 0 || fsync(fd) < 0
                     ? -1
                     : linkat(folder, draft, folder, name_of(lease->term).text, 0);
    int error = errno;
    struct stat status;
    /* NFS may repeat a link whose answer was lost, and then report that it exists. */
    if (result < 0 && fstatat(folder, draft, &status, 0) == 0 && status.st_nlink == 2)
        result = 0;
    close_fd(&fd);
    unlinkat(folder, draft, 0);
    errno = error;
    return result;
}

/* Closing the file is what makes NFS send it. If this fails, the lease only goes stale. */
void lease_renew(int folder, const struct lease *lease, bool may_restore) {
    int fd = openat(folder, name_of(lease->term).text,
                    O_WRONLY | O_CLOEXEC | (may_restore ? O_CREAT : 0), 0666);
    if (fd >= 0)
        write_lease(fd, lease);
    close_fd(&fd);
}

bool lease_is_superseded(int folder, uint64_t term) {
    return faccessat(folder, name_of(term + 1).text, F_OK, 0) == 0;
}

bool lease_has_heartbeat(int folder, const struct lease *lease, int64_t patience_ns) {
    struct timespec rest = timespec_from_ns(heartbeat_ns(lease->timeout_ns) / 4);
    for (int64_t end = clock_now_ns() + patience_ns; clock_now_ns() < end;) {
        struct lease now;
        nanosleep(&rest, NULL);
        if (lease_read(folder, &now) == 0 && (now.term != lease->term || now.beat != lease->beat))
            return true;
    }
    return false;
}

bool lease_end(int folder, struct lease held) {
    uint64_t term = held.term++;
    held.state = LEASE_ENDED;
    if (lease_make(folder, &held) < 0 && (errno == EEXIST || lease_is_superseded(folder, term)))
        return false;
    unlinkat(folder, MEMBERS_FILE, 0);
    return true;
}

static void *keep_beating(void *argument) {
    struct pulse *pulse = argument;
    int rest_ms = (int)(heartbeat_ns(pulse->lease.timeout_ns) / NS_PER_MS);
    while (poll(&(struct pollfd){.fd = pulse->stop_fd, .events = POLLIN}, 1, rest_ms) <= 0) {
        pulse->lease.beat++;
        lease_renew(pulse->folder, &pulse->lease, false);
    }
    return NULL;
}

void pulse_start(struct pulse *pulse, int folder, const struct lease *lease) {
    *pulse = (struct pulse){.folder = folder, .lease = *lease, .stop_fd = eventfd(0, EFD_CLOEXEC)};
    if (pulse->stop_fd >= 0 && thread_start(&pulse->thread, keep_beating, pulse) != 0)
        close_fd(&pulse->stop_fd);
}

void pulse_stop(struct pulse *pulse, struct lease *lease) {
    if (pulse->stop_fd < 0)
        return;
    eventfd_write(pulse->stop_fd, 1);
    pthread_join(pulse->thread, NULL);
    close_fd(&pulse->stop_fd);
    lease->beat = pulse->lease.beat;
}
