/* Looks at this machine's saves and loads, whether the attempt is calm, stopping or failing. The
 * supervisor hears of each save, and the user of long ones. */
#include "config/base/number.h"
#include "launcher/job/state.h"

static struct disk_look look_at(const struct attempt *attempt, int rank) {
    const struct worker *worker = &attempt->workers[rank];
    const struct status_page *page = attempt_page(attempt, rank);
    if (!worker->link || worker->killed)
        return (struct disk_look){0};
    /* A worker that has offered a rescue or failed stays in the phase in which that happened. */
    bool in_save =
        page_get(page->phase) == PHASE_CHECKPOINT && !worker->released && !worker->error_code;
    enum disk_work work = page_get(page->disk_work);
    return (struct disk_look){.saving = in_save || worker->rescuing || work == DISK_SAVING,
                              .work = work,
                              .progress = page_get(page->progress),
                              .done = page_get(page->disk_done),
                              .total = page_get(page->disk_total)};
}

static void show_progress(struct job *job, const struct disk_finding *finding) {
    bool is_one_of_several = job->seat.places > 1;
    console_say(&job->console, "%s%s%s: %s of %s",
                finding->line == DISK_SAVING ? "saving" : "loading",
                is_one_of_several ? " on " : "",
                is_one_of_several ? job->plan->request->hardware->host : "",
                number_format_bytes(finding->done).text, number_format_bytes(finding->total).text);
}

void disk_tick(struct job *job) {
    struct attempt *attempt = &job->attempt;
    if (!attempt->board)
        return;
    struct disk_look *looks = allocate((size_t)(attempt->end - attempt->first), sizeof *looks);
    for (int rank = attempt->first; rank < attempt->end; rank++)
        looks[rank - attempt->first] = look_at(attempt, rank);
    struct disk_finding finding = disk_watch_observe(&attempt->disk, looks, job_now(job));
    free(looks);
    if (finding.line != DISK_IDLE && finding.total > 0 &&
        settings_word(job->settings, LAUNCH_PROGRESS) != WORD_OFF)
        show_progress(job, &finding);
    if (finding.saver >= 0)
        job_event(job,
                  (struct event){EVENT_SAVING, attempt->first + finding.saver, finding.moving, 0});
}
