/* What the launcher keeps on disk: the run folder, events.jsonl and the ranks' logs. A program that
 * does not use the runtime gets none of it unless asked for. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "config/base/words.h"
#include "launcher/job/state.h"
#include "launcher/nodes/nodes.h"
#include "launcher/plan/folder_name.h"

static json_t *time_now(void) {
    struct timespec now;
    struct tm parts;
    char seconds[32];
    clock_gettime(CLOCK_REALTIME, &now);
    strftime(seconds, sizeof seconds, "%Y-%m-%dT%H:%M:%S", gmtime_r(&now.tv_sec, &parts));
    return json_sprintf("%s.%03ldZ", seconds, now.tv_nsec / 1000000);
}

void records_event(struct job *job, const char *kind, json_t *fields) {
    if (job->events_fd >= 0 || job->hooks) {
        json_t *event = json_pack("{so ss}", "time", time_now(), "event", kind);
        if (job->attempt.active)
            json_object_set_new(event, "attempt", json_integer(job->attempt_number));
        json_object_update(event, fields);
        char *line = must_have(json_dumps(event, JSON_COMPACT));
        size_t size = strlen(line);
        line[size] = '\n';
        if (job->events_fd >= 0)
            disk_sink_write(&job->console.records, job->events_fd, line, size + 1);
        if (!job->follower || job->coordinator)
            hooks_run(job->hooks, event, job->has_folder ? job->folder.path.text : NULL);
        free(line);
        json_decref(event);
    }
    json_decref(fields);
}

void records_say(struct job *job, const char *kind, const char *format, ...) {
    struct buffer text = {0};
    va_list arguments;
    va_start(arguments, format);
    buffer_vprintf(&text, format, arguments);
    va_end(arguments);
    if (!job->following || !follower_pass_on(job, kind, buffer_text(&text)))
        job_announce(job, "%s", buffer_text(&text));
    records_event(job, kind, json_pack("{so}", "text", json_text(buffer_text(&text), text.size)));
    buffer_free(&text);
}

/* A launcher that was killed may have left half a line, which must not spoil the next. */
static int open_for_lines(struct job *job, const char *name, struct fault *fault) {
    struct path path = path_join(job->folder.shown.text, name);
    int fd = open(path.text, LINES_FILE_FLAGS, 0666);
    if (fd < 0)
        return fail(fault, "cannot write %s: %s", path.text, strerror(errno));
    off_t size = lseek(fd, 0, SEEK_END);
    char last = '\n';
    if (size > 0 && file_read_at(fd, &last, 1, (uint64_t)size - 1) == 0 && last != '\n')
        disk_sink_write(&job->console.records, fd, "\n", 1);
    return fd;
}

void records_name_folder(struct job *job) {
    const struct slurm *slurm = &job->plan->placement.slurm;
    char *name = job->default_folder.text;
    size_t room = sizeof job->default_folder.text;
    time_t now = time(NULL);
    struct tm local;
    if (settings_has(job->settings, LAUNCH_RUN_DIR)) {
        snprintf(name, room, "%s", settings_text(job->settings, LAUNCH_RUN_DIR));
    } else if (slurm->in_job) {
        job->default_folder = folder_name_for_slurm(job->plan);
    } else if (job->coordinator) {
        size_t size = strftime(name, room, RUNS_FOLDER "/%Y%m%d-%H%M%S", localtime_r(&now, &local));
        snprintf(name + size, room - size, "-%06" PRIx64, job->seat.job_instance & 0xffffff);
    }
}

static void use_folder(struct job *job) {
    job->has_folder = true;
    if (job->log_root.text[0])
        return;
    job->log_root = path_join(job->folder.shown.text, "logs");
    job->real_log_root = path_join(job->folder.path.text, "logs");
}

int records_open_folder(struct job *job, struct fault *fault) {
    const char *named = settings_text(job->settings, LAUNCH_RUN_DIR);
    const char *name = named || !job->default_folder.text[0] ? named : job->default_folder.text;
    if (job->following) {
        if (run_folder_visit(&job->folder, name, fault) < 0)
            return -1;
        use_folder(job);
        return 0;
    }
    struct fault warning;
    if (run_folder_open(&job->folder, name, &warning, fault) < 0)
        return -1;
    if ((job->events_fd = open_for_lines(job, EVENTS_FILE, fault)) < 0 ||
        (job->timings_fd = open_for_lines(job, TIMINGS_FILE, fault)) < 0) {
        run_folder_close(&job->folder);
        return -1;
    }
    if (control_open(job, fault) < 0)
        records_say(job, "warning", "%s, so accel-ctl cannot reach this job", fault->text);
    use_folder(job);
    if (!named)
        job_announce(job, "run folder %s", job->folder.shown.text);
    if (warning.text[0])
        records_say(job, "warning", "%s", warning.text);
    return 0;
}

int records_prepare_logs(struct job *job, struct fault *fault) {
    const char *named = settings_text(job->settings, LAUNCH_LOG_DIR);
    if (named) {
        snprintf(job->log_root.text, sizeof job->log_root.text, "%s", named);
        if (folder_make(named) < 0 || access(named, W_OK) < 0 ||
            !realpath(named, job->real_log_root.text))
            return fail(fault, "cannot write in %s: %s",
                        settings_cite(job->settings, LAUNCH_LOG_DIR).text, strerror(errno));
    } else if (job->plan->needs_logs && !job->has_folder) {
        job->log_root = path_join(temporary_folder(), "accel-logs-XXXXXX");
        if (!mkdtemp(job->log_root.text))
            return fail(fault, "cannot make a folder for the logs: %s; name one with --log-dir",
                        strerror(errno));
        console_say(&job->console, "logs are in %s", job->log_root.text);
    }
    return 0;
}

static struct path log_folder(const char *root, int number) {
    char name[32];
    snprintf(name, sizeof name, "attempt-%d", number);
    return path_join(root, name);
}

int records_free_log_number(struct job *job) {
    struct path root =
        job->log_root.text[0] ? job->log_root : path_join(job->default_folder.text, "logs");
    while (access(log_folder(root.text, job->next_log_number).text, F_OK) == 0)
        job->next_log_number++;
    return job->next_log_number++;
}

/* Numbered on from earlier jobs in the same folder, so that no log is ever overwritten. */
static int make_log_folder(struct job *job) {
    struct path *folder = &job->attempt.log_folder;
    if (folder_make(job->log_root.text) < 0)
        return -1;
    for (;;) {
        /* Other machines may share the folder. */
        bool shared = job->seat.log_number >= 0;
        *folder =
            log_folder(job->log_root.text, shared ? job->seat.log_number : job->next_log_number++);
        if (mkdir(folder->text, 0777) == 0 || (shared && errno == EEXIST))
            return 0;
        if (errno != EEXIST) {
            folder->text[0] = '\0';
            return -1;
        }
    }
}

static int open_logs(struct job *job) {
    if (make_log_folder(job) < 0)
        return -1;
    int number = job->seat.log_number >= 0 ? job->seat.log_number : job->next_log_number - 1;
    uint64_t limit_mib = settings_has_number(job->settings, LAUNCH_LOG_LIMIT_MIB)
                             ? settings_count(job->settings, LAUNCH_LOG_LIMIT_MIB)
                             : 0;
    for (int rank = job->attempt.first; rank < job->attempt.end; rank++) {
        struct logs *logs = logs_open(job->log_root.text, number, rank, limit_mib << 20);
        if (!logs)
            return -1;
        stream_log_to(job->attempt.workers[rank].streams, logs);
    }
    return 0;
}

void records_begin_attempt(struct job *job) {
    const char *logs = job->attempt.log_folder.text, *host = job->plan->request->hardware->host;
    if (job->log_root.text[0] && !*logs && open_logs(job) < 0)
        records_say(job, "warning", "cannot keep logs in %s: %s; the job goes on",
                    job->log_root.text, strerror(errno));
    if (job->events_fd < 0)
        return;
    json_t *command = json_array();
    for (char **word = job->plan->program->argv; *word; word++)
        json_array_append_new(command, json_text(*word, strlen(*word)));
    records_event(job, "start",
                  json_pack("{si si so si so so}", "workers", job->attempt.world, "nodes",
                            job->seat.machines, "host", json_text(host, strlen(host)), "launcher",
                            (int)getpid(), "command", command, "logs",
                            json_text(logs, strlen(logs))));
}
