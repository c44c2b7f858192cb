/* Serves accel-ctl, one request at a time. The files are handled off the loop, since the run folder
 * may be on a slow server. */
#include <signal.h>
#include <string.h>
#include <unistd.h>

#include "config/base/number.h"
#include "config/base/words.h"
#include "launcher/job/state.h"
#include "launcher/nodes/nodes.h"
#include "launcher/system/mailbox.h"

#define STACKS_NS (12 * NS_PER_S)
/* A request from this machine is noticed at once. One from another has to be looked for. */
#define POLL_NS (2 * NS_PER_S)

struct control {
    uv_work_t work;
    struct path folder; /* by way of the run folder's descriptor, so that it follows a move */
    uv_fs_event_t watch;
    int64_t next_look_ns;
    bool busy, has_request;
    char name[64];
    struct buffer request, stacks;
    char *answer;   /* to be written */
    int stacks_due; /* machines */
    int64_t stacks_deadline_ns;
    bool owes_save;
    uint64_t step_to_save; /* or a later one */
    int asked_attempt;
};

static void on_change(uv_fs_event_t *watch, const char *name, int events, int status) {
    (void)events;
    (void)status;
    struct job *job = watch->data;
    if (name && !ends_with(name, ".ask"))
        return;
    job->control->next_look_ns = 0;
    if (job->status < 0)
        control_tick(job);
}

/* If this fails, requests are only slower. */
void control_watch(struct job *job) {
    struct control *control = job->control;
    uv_fs_event_stop(&control->watch);
    uv_fs_event_start(&control->watch, on_change, control->folder.text, 0);
}

int control_open(struct job *job, struct fault *fault) {
    struct path folder = path_join(job->folder.path.text, CONTROL_FOLDER);
    if (mailbox_open(folder.text, fault) < 0)
        return -1;
    job->control = allocate(1, sizeof *job->control);
    snprintf(job->control->folder.text, sizeof folder.text, "/proc/self/fd/%d/" CONTROL_FOLDER,
             job->folder.fd);
    job->control->work.data = job->control->watch.data = job;
    uv_fs_event_init(&job->loop, &job->control->watch);
    control_watch(job);
    return 0;
}

void control_close(struct job *job) {
    if (job->control)
        uv_close((uv_handle_t *)&job->control->watch, NULL);
}

void control_free(struct job *job) {
    if (job->control) {
        rmdir(job->control->folder.text); /* unless an answer has yet to be fetched */
        buffer_free(&job->control->request);
        buffer_free(&job->control->stacks);
        free(job->control->answer);
    }
    free(job->control);
}

static void exchange_files(uv_work_t *work) {
    struct control *control = (struct control *)work;
    if (control->answer)
        mailbox_put(control->folder.text, control->name, ".answer", control->answer);
    control->has_request =
        !control->answer && mailbox_take(control->folder.text, control->name, &control->request);
    free(control->answer);
    control->answer = NULL;
}

static void on_exchanged(uv_work_t *work, int status);

static void go_to_mailbox(struct job *job) {
    job->control->busy =
        uv_queue_work(&job->loop, &job->control->work, exchange_files, on_exchanged) == 0;
}

static void answer(struct job *job, json_t *object) {
    job->control->answer = must_have(json_dumps(object, JSON_COMPACT));
    json_decref(object);
    job->control->next_look_ns = 0; /* another may be waiting */
    go_to_mailbox(job);
}

static void answer_with_stacks(struct job *job) {
    struct buffer *stacks = &job->control->stacks;
    if (job->control->stacks_due > 0)
        buffer_puts(stacks, "(some machines did not answer)\n");
    job->control->stacks_due = 0;
    answer(job, json_pack("{so}", "stacks", json_text(buffer_text(stacks), stacks->size)));
    buffer_free(stacks);
}

void control_take_stacks(struct job *job, const char *text) {
    if (!job->control || job->control->stacks_due == 0)
        return;
    buffer_puts(&job->control->stacks, text);
    if (--job->control->stacks_due == 0)
        answer_with_stacks(job);
}

static void on_stacks_read(void *context) {
    struct job *job = context;
    struct attempt *attempt = &job->attempt;
    struct buffer text = {0};
    for (int first = attempt->first, rank = first; rank < attempt->end; rank++) {
        const char *stack = buffer_text(&attempt->workers[rank].stack);
        if (rank + 1 < attempt->end &&
            strcmp(stack, buffer_text(&attempt->workers[rank + 1].stack)) == 0)
            continue;
        if (first == rank)
            buffer_printf(&text, "rank %d", rank);
        else
            buffer_printf(&text, "ranks %d-%d", first, rank);
        buffer_printf(&text, " on %s, innermost call first:\n%s\n", attempt->workers[rank].host,
                      stack);
        first = rank + 1;
    }
    /* They would be taken for those of a later failure. */
    for (int rank = attempt->first;
         !attempt->diagnosing && !attempt->crashes_read && rank < attempt->end; rank++)
        buffer_free(&attempt->workers[rank].stack);
    if (job->following)
        follower_send_stacks(job, buffer_text(&text));
    else
        control_take_stacks(job, buffer_text(&text));
    buffer_free(&text);
}

void control_read_stacks(struct job *job) {
    stacks_read_all(job, on_stacks_read);
}

static void ask_for_stacks(struct job *job) {
    job->control->stacks_due = job->seat.places;
    job->control->stacks_deadline_ns = job_now(job) + STACKS_NS;
    if (job->coordinator)
        coordinator_relay(job, (struct action){ACTION_SHOW_STACKS, -1, 0});
    control_read_stacks(job);
}

static int resize(struct job *job, const char *number, struct fault *fault) {
    int64_t workers = 0;
    if (!number_parse_count(number, &workers) || workers < 1 || workers > MOST_WORKERS)
        return fail(fault, "a machine has 1 to %d workers", MOST_WORKERS);
    if (job->coordinator)
        return fail(fault, "the job has several machines; with --nodes MIN:MAX it takes in a "
                           "launcher that you start, and goes on without one that is killed");
    if (page_get(attempt_page(&job->attempt, 0)->has_own_state))
        return fail(fault,
                    "the program has state for each worker, which ties the run to their number");
    return workers == job->plan->workers && !job->next_plan ? 0
                                                            : job_resize(job, (int)workers, fault);
}

static bool is_training(const struct job *job) {
    return job->attempt.board && page_get(attempt_page(&job->attempt, 0)->stage) == STAGE_TRAINING;
}

static void ask_to_save(struct job *job) {
    atomic_fetch_add(&job->attempt.board->save_requests, 1);
    job->control->step_to_save = page_get(attempt_page(&job->attempt, 0)->step);
    job->control->owes_save = true;
    job->control->asked_attempt = job->attempt_number;
}

/* A request is lost with the attempt that it was made of. */
static void renew_save(struct job *job) {
    struct control *control = job->control;
    if (job->has_checkpoint && job->saved_step >= control->step_to_save)
        control->owes_save = false;
    if (control->owes_save && control->asked_attempt != job->attempt_number && is_training(job) &&
        page_get(attempt_page(&job->attempt, 0)->step) >= control->step_to_save)
        ask_to_save(job);
}

static int obey(struct job *job, const char *request, struct fault *fault) {
    if (strcmp(request, "status") == 0)
        return 0;
    if (strcmp(request, "stop") == 0) {
        records_say(job, "note", "accel-ctl asks for a stop");
        job_event(job, (struct event){.kind = EVENT_SIGNAL, .code = SIGTERM});
        return 0;
    }
    if (!supervisor_is_calm(&job->supervisor))
        return fail(fault, "the job is starting or stopping its workers; try again");
    if (!is_training(job))
        return fail(fault, "the program is not in the runtime's training loop");
    if (page_get(attempt_page(&job->attempt, 0)->service) != SERVICE_FULL)
        return fail(fault,
                    "the script keeps its own state, so accel can neither save nor resize it");
    if (starts_with(request, "resize "))
        return resize(job, request + strlen("resize "), fault);
    if (strcmp(request, "save") != 0)
        return fail(fault, "the job's accel " ACCEL_RELEASE " does not know that request");
    ask_to_save(job);
    return 0;
}

static void on_exchanged(uv_work_t *work, int status) {
    (void)status;
    struct job *job = work->data;
    struct control *control = job->control;
    const char *request = buffer_text(&control->request);
    struct fault fault;
    control->busy = control->has_request;
    if (!control->has_request || job->status >= 0)
        return;
    bool is_sound =
        job->supervisor.phase == SUPERVISING && job->supervisor.cause.kind == CAUSE_NONE;
    if (strcmp(request, "stacks") == 0 && is_sound)
        ask_for_stacks(job);
    else if (obey(job, request, &fault) < 0)
        answer(job, json_pack("{ss}", "error", fault.text));
    else
        answer(job, status_describe(job));
}

void control_tick(struct job *job) {
    struct control *control = job->control;
    if (!control)
        return;
    renew_save(job);
    if (!control->busy && job_now(job) >= control->next_look_ns) {
        control->next_look_ns = job_now(job) + POLL_NS;
        go_to_mailbox(job);
    } else if (control->stacks_due > 0 && job_now(job) > control->stacks_deadline_ns) {
        answer_with_stacks(job);
    }
}
