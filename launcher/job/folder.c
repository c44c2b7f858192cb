/* Keeps track of the run folder, which somebody may move or remove while the job runs.
 *
 * A survey finds the folder by its open descriptor, and puts back those of the launcher's files
 * that have gone. One is made now and then off the loop, since the folder may be on a slow server,
 * and one on the loop wherever a stale path would do harm. Only node 0 speaks of what it finds. */
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "launcher/job/state.h"
#include "launcher/system/mailbox.h"

#define SURVEY_EVERY_NS NS_PER_S

static void prepare(struct survey *survey, struct job *job, bool may_restore) {
    *survey = (struct survey){.work.data = job,
                              .folder = job->folder,
                              .events_fd = job->events_fd,
                              .timings_fd = job->timings_fd,
                              .has_control = job->control != NULL,
                              .may_restore = may_restore};
}

/* The descriptor keeps its number, since lines may be queued for it. */
static bool reopen(const struct run_folder *folder, const char *name, int fd) {
    int new_fd = openat(folder->fd, name, LINES_FILE_FLAGS, 0666);
    bool done = new_fd >= 0 && dup3(new_fd, fd, O_CLOEXEC) >= 0;
    close_fd(&new_fd);
    return done;
}

static void carry_out(uv_work_t *work) {
    struct survey *survey = (struct survey *)work;
    const struct run_folder *folder = &survey->folder;
    survey->result = run_folder_locate(folder, &survey->found, &survey->fault);
    if (survey->result < 0 || folder->lock_fd < 0)
        return;
    bool lock = run_folder_has_lost(folder, LOCK_FILE, folder->lock_fd),
         events = run_folder_has_lost(folder, EVENTS_FILE, survey->events_fd),
         timings = run_folder_has_lost(folder, TIMINGS_FILE, survey->timings_fd),
         control = survey->has_control && faccessat(folder->fd, CONTROL_FOLDER, F_OK, 0) < 0;
    survey->has_lost_files = lock || events || timings || control;
    if (!survey->may_restore)
        return;
    if (lock)
        run_folder_restore_lock(folder);
    survey->reopened_events = events && reopen(folder, EVENTS_FILE, survey->events_fd);
    survey->reopened_timings = timings && reopen(folder, TIMINGS_FILE, survey->timings_fd);
    survey->remade_control = control && mkdirat(folder->fd, CONTROL_FOLDER, 0700) == 0;
}

/* Makes `path` follow the move, if it lies in the folder. `real` is what it was resolved to. */
static bool move_along(struct path *path, const char *real, const char *from, const char *to) {
    size_t size = strlen(from);
    if (strncmp(real, from, size) != 0 || (real[size] != '/' && real[size] != '\0'))
        return false;
    *path = path_join(to, real[size] ? real + size + 1 : ".");
    return true;
}

static void follow(struct job *job, const struct path *now) {
    struct path before = job->folder.path, *logs = &job->attempt.log_folder;
    if (move_along(&job->log_root, job->real_log_root.text, before.text, now->text)) {
        job->real_log_root = job->log_root;
        if (logs->text[0])
            *logs = path_join(job->log_root.text, path_last_part(logs->text));
    }
    job->default_folder = job->folder.shown = job->folder.path = *now;
    job->folder_moved = true;
    if (!job->follower || job->coordinator)
        records_say(job, "note", "the run folder %s has been moved to %s; the job goes on there",
                    before.text, now->text);
}

static void say_reopened(struct job *job, const char *name) {
    records_say(job, "warning",
                "%s has been removed or replaced by another program, and may lack "
                "earlier lines; it goes on",
                name);
}

static void conclude(struct job *job, const struct survey *survey) {
    if (survey->result == 0 && strcmp(survey->found.text, job->folder.path.text) != 0)
        follow(job, &survey->found);
    if (survey->reopened_events)
        say_reopened(job, EVENTS_FILE);
    if (survey->reopened_timings)
        say_reopened(job, TIMINGS_FILE);
    if (survey->remade_control)
        control_watch(job);
    if (survey->result != RUN_FOLDER_REMOVED || job->folder_removed)
        return;
    job->folder_removed = true;
    if (job->follower && !job->coordinator)
        return;
    records_say(job, "warning",
                "%s, with all that was saved in it; the job can neither save nor restart",
                survey->fault.text);
    job_supervise(job, (struct event){.kind = EVENT_FOLDER_REMOVED});
}

static void on_surveyed(uv_work_t *work, int status) {
    (void)status;
    struct job *job = work->data;
    job->surveying = false;
    /* A survey on the loop may have overtaken this one. */
    if (job->status < 0 && strcmp(job->survey.folder.path.text, job->folder.path.text) == 0)
        conclude(job, &job->survey);
}

void folder_tick(struct job *job) {
    if (!job->has_folder || job->folder_removed || job->surveying ||
        job_now(job) < job->next_survey_ns)
        return;
    /* Not at first sight, since that would get in the way of a removal of the whole folder. */
    prepare(&job->survey, job, job->survey.has_lost_files);
    job->next_survey_ns = job_now(job) + SURVEY_EVERY_NS;
    job->surveying = uv_queue_work(&job->loop, &job->survey.work, carry_out, on_surveyed) == 0;
}

int folder_find(struct job *job, struct fault *fault) {
    /* A server that keeps a survey waiting would hold up the loop too, and with it any stop. */
    bool is_stalled = job->surveying && job_now(job) >= job->next_survey_ns;
    if (!job->has_folder || is_stalled)
        return 0;
    struct survey survey;
    prepare(&survey, job, true);
    carry_out(&survey.work);
    conclude(job, &survey);
    return survey.result < 0 ? fail(fault, "%s", survey.fault.text) : 0;
}
