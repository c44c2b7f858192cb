#include "launcher/coordinator/office.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <sodium.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "launcher/base/old_logs.h"
#include "launcher/coordinator/lease_file.h"
#include "launcher/plan/folder_name.h"
#include "launcher/policy/silence.h"
#include "launcher/protocol/joining.h"
#include "launcher/system/mailbox.h"
#include "runtime/store/fence.h"

/* A lock that we could take says that its holder is dead, unless locks are local to a machine. */
enum { BEATS_OF_THE_UNLOCKED = 3 };
/* Beside OFFICE_FAILED and OFFICE_HELD: the lease's file cannot be made. */
enum { NO_LEASE = -3 };

static struct office *make_office(void) {
    struct office *office = allocate(1, sizeof *office);
    *office = (struct office){
        .references = 1, .folder = NO_RUN_FOLDER, .events_fd = -1, .timings_fd = -1};
    return office;
}

struct office *office_keep(struct office *office) {
    office->references++;
    return office;
}

void office_release(struct office *office, struct console *console) {
    if (!office || --office->references > 0)
        return;
    int *fds[] = {&office->events_fd, &office->timings_fd, &office->folder.lock_fd,
                  &office->folder.fd};
    for (size_t i = 0; i < COUNT_OF(fds); i++) {
        if (*fds[i] >= 0 && console)
            sink_close_fd(console->records.sink, *fds[i]);
        else
            close_fd(fds[i]);
    }
    free(office);
}

/* A launcher that was killed may have left half a line, which must not spoil the next. */
int office_open_record(const struct run_folder *folder, const char *name) {
    int fd = openat(folder->fd, name, O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    off_t size = fd < 0 ? 0 : lseek(fd, 0, SEEK_END);
    char last = '\n';
    if (size > 0 && file_read_at(fd, &last, 1, (uint64_t)size - 1) == 0 && last != '\n')
        file_write_all(fd, "\n", 1);
    return fd;
}

static int cannot_write(const struct office *office, const char *name, struct fault *fault) {
    return fail(fault, "cannot write %s: %s", path_join(office->folder.shown.text, name).text,
                strerror(errno));
}

static int open_records(struct office *office, struct fault *fault) {
    if ((office->events_fd = office_open_record(&office->folder, EVENTS_FILE)) < 0)
        return cannot_write(office, EVENTS_FILE, fault);
    if ((office->timings_fd = office_open_record(&office->folder, TIMINGS_FILE)) < 0)
        return cannot_write(office, TIMINGS_FILE, fault);
    mailbox_open(path_join(office->folder.path.text, CONTROL_FOLDER).text, !office->predecessor[0],
                 &office->mailbox_warning);
    office->is_open = true;
    return 0;
}

/* The drafts lie in the term's own folder, so that none can be put in place once it has ended. The
 * former coordinator may still have its files open, and is left with ones that have no name. */
static int replace_files(struct office *office, struct fault *fault) {
    const char *folder = office->folder.path.text;
    struct term_name own = fence_folder_name(office->lease.term);
    struct path drafts = path_join(folder, own.text);
    if (run_folder_seize_lock(&office->folder, path_join(own.text, ".lock").text, fault) < 0 ||
        fence_renew_file(folder, EVENTS_FILE, drafts.text, fault) < 0)
        return -1;
    return fence_renew_file(folder, TIMINGS_FILE, drafts.text, fault);
}

/* Makes the lease's file, fences the earlier terms out, and opens the records. */
static int begin_term(struct office *office, struct fault *fault) {
    const struct run_folder *folder = &office->folder;
    if (lease_make(folder->fd, &office->lease) < 0) {
        bool is_taken = errno == EEXIST;
        fault_set(fault, "cannot take the coordinator's lease in %s: %s", folder->shown.text,
                  is_taken ? "another job has just taken it" : strerror(errno));
        return is_taken ? OFFICE_HELD : NO_LEASE;
    }
    close_fd(&(int){openat(folder->fd, MEMBERS_FILE, O_WRONLY | O_CREAT | O_CLOEXEC, 0666)});
    struct pulse pulse;
    pulse_start(&pulse, folder->fd, &office->lease);
    bool is_done = fence_begin_term(folder->path.text, office->lease.term, fault) == 0 &&
                   (folder->lock_fd >= 0 || replace_files(office, fault) == 0) &&
                   open_records(office, fault) == 0;
    pulse_stop(&pulse, &office->lease);
    if (is_done)
        return 0;
    return lease_is_superseded(folder->fd, office->lease.term) ? OFFICE_HELD : OFFICE_FAILED;
}

/* Without the lock, which the former coordinator may still hold. */
static int take_over(struct office *office, struct fault *fault) {
    return run_folder_check_takeover(&office->folder, fault) < 0 ? OFFICE_FAILED
                                                                 : begin_term(office, fault);
}

/* The folder is locked, as `fault` says. If the holder has a lease, then it is either this job's
 * coordinator, or that of another job, whose machine may have died with the lock. */
static int contest(struct office *office, struct fault *fault) {
    struct fault ignored;
    struct lease held;
    if (run_folder_visit(&office->folder, office->name.text, &ignored) < 0 ||
        !run_folder_is_leased(&office->folder) || lease_read(office->folder.fd, &held) < 0)
        return OFFICE_FAILED;
    if (held.state != LEASE_ENDED && held.job == office->lease.job) {
        office->lease = held;
        return OFFICE_HELD;
    }
    if (held.state != LEASE_ENDED && lease_has_heartbeat(office->folder.fd, &held, held.timeout_ns))
        return OFFICE_FAILED;
    office->lease.term = held.term + 1;
    return take_over(office, fault) < 0 ? OFFICE_FAILED : 0;
}

static int open_with_lease(struct office *office, struct fault *fault) {
    struct lease last;
    if (run_folder_open_leased(&office->folder, office->name.text, &office->lock_warning, fault) <
        0)
        return contest(office, fault);
    bool was_held =
        lease_read(office->folder.fd, &last) == 0 && last.term > 0 && last.state == LEASE_HELD;
    if (was_held && !endpoint_is_here(&last.coordinator) &&
        lease_has_heartbeat(office->folder.fd, &last,
                            BEATS_OF_THE_UNLOCKED * heartbeat_ns(last.timeout_ns))) {
        fault_set(fault,
                  "the run folder %s is in use by a job on %s; wait for it or choose another",
                  office->folder.shown.text, last.coordinator.host);
        bool is_ours = last.job == office->lease.job;
        office->lease = is_ours ? last : office->lease;
        return is_ours ? OFFICE_HELD : OFFICE_FAILED;
    }
    office->lease.term = last.term + 1;
    run_folder_mark_leased(&office->folder, true);
    int result = begin_term(office, fault);
    /* The lock is enough for a job with one coordinator, as on a file system with no hard links. */
    if (result == NO_LEASE) {
        fault_set(&office->lock_warning, "%s; node 0 cannot be replaced", fault->text);
        run_folder_mark_leased(&office->folder, false);
        office->lease.term = 0;
        return open_records(office, fault);
    }
    /* One of the job's other launchers has been quicker to succeed its last coordinator. */
    if (result == OFFICE_HELD && lease_read(office->folder.fd, &last) == 0 &&
        last.job == office->lease.job) {
        office->lease = last;
        return OFFICE_HELD;
    }
    return result < 0 ? OFFICE_FAILED : 0;
}

static int open_office(struct office *office, struct fault *fault) {
    if (office->lease.term > 0)
        return open_with_lease(office, fault);
    if (run_folder_open(&office->folder, office->name.text[0] ? office->name.text : NULL,
                        &office->lock_warning, fault) < 0)
        return OFFICE_FAILED;
    return open_records(office, fault);
}

/* On several machines the name must be known beforehand. */
static struct path name_folder(const struct plan *plan, uint64_t instance) {
    const struct settings *settings = &plan->request->settings;
    struct path name = {""};
    time_t now = time(NULL);
    struct tm local;
    if (settings_has(settings, LAUNCH_RUN_DIR)) {
        snprintf(name.text, sizeof name.text, "%s", settings_text(settings, LAUNCH_RUN_DIR));
    } else if (plan->placement.slurm.in_job) {
        name = folder_name_for_slurm(plan);
    } else if (plan->placement.most_nodes > 1) {
        size_t size = strftime(name.text, sizeof name.text, RUNS_FOLDER "/%Y%m%d-%H%M%S",
                               localtime_r(&now, &local));
        snprintf(name.text + size, sizeof name.text - size, "-%06" PRIx64, instance & 0xffffff);
    }
    return name;
}

/* Machines that share the logs' folder must agree on each attempt's number there. */
static void look_around(struct office *office, const struct plan *plan) {
    const char *named = settings_text(&plan->request->settings, LAUNCH_LOG_DIR);
    struct path own = path_join(office->name.text, "logs");
    office->resumes = office->name.text[0] && run_folder_has_checkpoint(office->name.text);
    while (
        plan->placement.most_nodes > 1 &&
        access(
            path_join(named ? named : own.text, log_folder_name(office->next_log_number).text).text,
            F_OK) == 0)
        office->next_log_number++;
}

static void sign(struct lease *lease, const struct plan *plan, const struct endpoint *address) {
    snprintf(lease->holder, HOST_BYTES, "%.*s", HOST_BYTES - 1, plan->request->hardware->host);
    lease->coordinator = *address;
}

struct office *office_plan(const struct plan *plan, const struct endpoint *address) {
    const struct settings *settings = &plan->request->settings;
    struct office *office = make_office();
    struct lease *lease = &office->lease;
    if (plan->placement.most_nodes > 1)
        randombytes_buf(&lease->instance, sizeof lease->instance);
    if (placement_can_replace_node_0(&plan->placement)) {
        lease->term = 1;
        lease->job = join_identity(plan);
        sign(lease, plan, address);
        lease->timeout_ns = settings_ns(settings, CLUSTER_PEER_TIMEOUT);
        lease->legacy.saved_step = -1;
    }
    office->name = name_folder(plan, lease->instance);
    look_around(office, plan);
    return office;
}

int office_begin(struct office *office, const struct plan *plan, struct fault *fault) {
    /* The workers are told the term when they start, and only in a new folder is it known to be 1.
     */
    bool is_due = settings_has(&plan->request->settings, LAUNCH_RUN_DIR) ||
                  (office->lease.term > 0 && access(office->name.text, F_OK) == 0);
    return is_due ? open_office(office, fault) : 0;
}

struct office *office_open_late(const struct office *closed, struct fault *fault) {
    struct office *office = make_office();
    office->name = closed->name;
    office->lease = closed->lease;
    int result = open_office(office, fault);
    if (result == 0 && office->lease.term > closed->lease.term)
        result =
            fail(fault, "another job has used the run folder %s since this one began; start again",
                 office->name.text);
    if (result == 0)
        return office;
    office_release(office, NULL);
    return NULL;
}

int office_claim(struct office **made, const struct plan *plan, const char *folder,
                 const struct lease *stale, const struct endpoint *address, struct fault *fault) {
    struct office *office = make_office();
    snprintf(office->name.text, sizeof office->name.text, "%s", folder);
    office->lease = *stale;
    memcpy(office->predecessor, stale->holder, HOST_BYTES);
    sign(&office->lease, plan, address);
    office->lease.term++;
    office->lease.state = LEASE_HELD;
    look_around(office, plan);
    int result = run_folder_visit(&office->folder, folder, fault);
    if (result == 0)
        result = take_over(office, fault);
    if (result < 0)
        office_release(office, NULL);
    *made = result < 0 ? NULL : office;
    return result;
}
