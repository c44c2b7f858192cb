#include "launcher/job/job.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "config/base/clock.h"
#include "launcher/commands/launch/delegate.h"
#include "launcher/job/state.h"
#include "launcher/nodes/nodes.h"
#include "launcher/report/report.h"

enum { TICK_MS = 200, LAST_WORDS_MS = 2000 };

int64_t job_now(const struct job *job) {
    return clock_now_ns() - job->suspended_ns;
}

_Noreturn void job_abandon(struct job *job) {
    hooks_close(job->hooks);
    _exit(job->status);
}

static void on_last_words_overdue(uv_timer_t *timer) {
    job_abandon(timer->data);
}

static void await_last_words(void *context) {
    struct job *job = context;
    /* Otherwise a slow reader gets all of the output, however long it takes. */
    if (job->stop_signal)
        uv_timer_start(&job->timer, on_last_words_overdue, LAST_WORDS_MS, 0);
    uv_async_send(&job->console.wake);
}

static void requeue(struct job *job) {
    const struct slurm *slurm = &job->plan->placement.slurm;
    struct fault fault;
    if (settings_word(job->settings, SLURM_REQUEUE) == WORD_OFF)
        return;
    if (job->folder_moved) {
        records_say(job, "warning",
                    "not requeueing Slurm job %s, which would not find the run folder and so begin "
                    "again; submit it with --run-dir %s",
                    slurm->job, job->folder.shown.text);
        return;
    }
    records_say(job, "note", "requeueing Slurm job %s", slurm->job);
    if (slurm_requeue(slurm, &fault) < 0)
        records_say(job, "warning", "%s; submit the job again", fault.text);
}

void job_conclude(struct job *job, int status) {
    if (job->status >= 0)
        return;
    job->status = status;
    report_verdict(job);
    error_files_conclude(job);
    if (job->supervisor.paused && job->supervisor.warned && status == EXIT_PREEMPTED &&
        !job->follower)
        requeue(job);
    if (!job->follower)
        delegate_tell_verdict(status);
    nodes_close(job);
    uv_timer_stop(&job->tick);
    uv_timer_stop(&job->timer);
    hooks_finish(job->hooks);
    if (hooks_are_idle(job->hooks))
        await_last_words(job);
}

void job_announce(struct job *job, const char *format, ...) {
    struct buffer text = {0};
    va_list arguments;
    va_start(arguments, format);
    buffer_vprintf(&text, format, arguments);
    va_end(arguments);
    console_say(&job->console, "%s", buffer_text(&text));
    if (job->coordinator)
        coordinator_announce(job, buffer_text(&text));
    buffer_free(&text);
}

static void discard_plan(struct plan *plan) {
    if (plan)
        plan_free(plan);
    free(plan);
}

/* Each worker has two pipes, two logs and a link, and for a moment the pipes' other ends. An MPI
 * rank has a socket for PMI and one for PMIx as well. */
static rlim_t files_for(const struct job *job, int workers) {
    return (job->plan->wants_mpi ? 7 : 5) * (rlim_t)workers + 48;
}

static int check_file_limit(const struct job *job, int workers, struct fault *fault) {
    rlim_t most = job->inheritance.open_files.rlim_max;
    if (files_for(job, workers) <= most)
        return 0;
    return fail(fault, "%d workers need %lu open files, but the hard limit (ulimit -Hn) is %lu",
                workers, (unsigned long)files_for(job, workers), (unsigned long)most);
}

int job_resize(struct job *job, int workers, struct fault *fault) {
    struct plan *plan = allocate(1, sizeof *plan);
    if (check_file_limit(job, workers, fault) < 0 ||
        plan_resize(plan, job->plan, workers, fault) < 0) {
        discard_plan(plan);
        return -1;
    }
    discard_plan(job->next_plan);
    job->next_plan = plan;
    records_say(job, "note", "resizing from %d to %d worker%s", job->plan->workers, workers,
                plural((uint64_t)workers));
    job_supervise(job, (struct event){.kind = EVENT_RESIZE, .code = workers});
    return 0;
}

static void adopt_next_plan(struct job *job) {
    discard_plan(job->resized);
    job->plan = job->resized = job->next_plan;
    job->next_plan = NULL;
    job->seat.world = job->plan->workers;
}

static void carry_out(struct job *job, struct action action) {
    if (job->status >= 0)
        return;
    if (action.kind == ACTION_VERDICT && job->follower && !job->coordinator) {
        follower_end_alone(job, action.code);
        return;
    }
    if (action.kind == ACTION_VERDICT) {
        job_conclude(job, action.code);
        return;
    }
    if (action.kind == ACTION_START && job->next_plan)
        adopt_next_plan(job);
    report_action(job, action);
    if (job->coordinator)
        coordinator_relay(job, action);
    orders_carry_out(job, action);
}

static void on_timer(uv_timer_t *timer) {
    disk_tick(timer->data); /* a save may have begun since the last tick */
    job_supervise(timer->data, (struct event){.kind = EVENT_TIMER});
}

/* An action may cause an event, whose actions then join the end of the list. */
static void dispatch(struct job *job) {
    struct buffer *actions = &job->supervisor.actions;
    if (job->dispatching)
        return;
    job->dispatching = true;
    for (size_t i = 0; i < actions->size / sizeof(struct action); i++)
        carry_out(job, ((const struct action *)actions->data)[i]);
    buffer_truncate(actions, 0);
    job->dispatching = false;
    if (job->status >= 0)
        return;

    int64_t due = supervisor_next_timer(&job->supervisor), now = job_now(job);
    uv_update_time(&job->loop);
    if (due == NEVER)
        uv_timer_stop(&job->timer);
    else
        uv_timer_start(&job->timer, on_timer,
                       due > now ? divide_up((uint64_t)(due - now), NS_PER_MS) : 0, 0);
}

void job_supervise(struct job *job, struct event event) {
    supervisor_handle(&job->supervisor, event, job_now(job));
    dispatch(job);
}

void job_event(struct job *job, struct event event) {
    if (job->status >= 0)
        return;
    if (event.kind == EVENT_SIGNAL && !job->stop_signal)
        job->stop_signal = event.code;
    if (job->coordinator)
        coordinator_take_event(job, 0, event);
    else if (job->following)
        follower_report(job, event);
    else
        job_supervise(job, event);
}

static struct supervisor_policy policy_of(const struct settings *settings, int workers) {
    return (struct supervisor_policy){
        .workers = workers,
        .grace_ns = ns_from_seconds(settings_real(settings, SUPERVISOR_GRACE)),
        .max_restarts = settings_has_number(settings, SUPERVISOR_MAX_RESTARTS)
                            ? (int64_t)settings_count(settings, SUPERVISOR_MAX_RESTARTS)
                            : RESTARTS_AUTO};
}

void job_take_over(struct job *job, const struct event *past, size_t count) {
    const struct attempt *attempt = &job->attempt;
    struct supervisor *supervisor = &job->supervisor;
    int64_t now = job_now(job);
    job->following = false;
    supervisor_free(supervisor);
    supervisor_begin(supervisor, policy_of(job->settings, attempt->world), now);
    buffer_truncate(&supervisor->actions, 0); /* it has started */
    supervisor->final = true;
    for (size_t i = 0; i < count; i++)
        supervisor_handle(supervisor, past[i], now);
    supervisor_handle(supervisor, (struct event){EVENT_NODE_LOST, 0, attempt->first, 0}, now);
    job_supervise(job,
                  (struct event){EVENT_NODE_LOST, attempt->end, attempt->world - attempt->end, 0});
}

static void on_tick(uv_timer_t *timer) {
    struct job *job = timer->data;
    /* After SIGSTOP the timer fires before the SIGCONT is read that excuses the gap. */
    signals_read(job);
    for (int rank = job->attempt.first; rank < job->attempt.end; rank++)
        for (int which = 0; which < STREAM_COUNT; which++)
            stream_tick(&job->attempt.workers[rank].streams[which], rank == 0);
    stacks_tick(job);
    hosting_tick(job);
    if (job->attempt.active)
        checkup_tick(job);
    disk_tick(job);
    folder_tick(job);
    control_tick(job);
    nodes_tick(job);
}

static void handle_write_errors(struct job *job) {
    int error = sink_take_error(&job->console.sinks[STREAM_OUT]);
    if (error && error != EPIPE && !job->warned_of_output)
        console_say(&job->console, "cannot write the output: %s; the job goes on", strerror(error));
    job->warned_of_output |= error != 0;
    if (error == EPIPE || sink_take_error(&job->console.sinks[STREAM_ERR]) == EPIPE)
        job_event(job, (struct event){.kind = EVENT_SIGNAL, .code = SIGPIPE});
}

static void on_warning(void *job, const char *text) {
    records_say(job, "warning", "%s", text);
}

static void on_drained(uv_async_t *wake) {
    struct job *job = wake->data;
    handle_write_errors(job);
    orders_resume_streams(job);
    if (job->status >= 0 && hooks_are_idle(job->hooks) && console_is_drained(&job->console))
        uv_stop(&job->loop);
}

static int raise_file_limit(struct job *job, struct fault *fault) {
    struct rlimit *limit = &job->inheritance.open_files;
    getrlimit(RLIMIT_NOFILE, limit);
    rlim_t wanted = files_for(job, MOST_WORKERS) + 2 * (rlim_t)job->plan->placement.most_nodes +
                    MOST_STRANGERS + limit->rlim_cur;
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){min_u64(wanted, limit->rlim_max), limit->rlim_max});
    return check_file_limit(job, job->plan->workers, fault);
}

static int check_named_port(const struct plan *plan, struct fault *fault) {
    const struct settings *settings = &plan->request->settings;
    struct port port = {.claim_fd = -1};
    int wanted = plan_named_port(plan);
    if (wanted > 0 && port_claim(&port, wanted) < 0)
        return fail(fault, "%s cannot be used: %s; name another, or leave it out for a free one",
                    settings_cite(settings, LAUNCH_MASTER_PORT).text, strerror(errno));
    port_release(&port);
    return 0;
}

static int prepare(struct job *job, struct fault *fault) {
    if (raise_file_limit(job, fault) < 0)
        return -1;
    if (job->plan->placement.most_nodes > 1 && nodes_open(job, fault) < 0)
        return -1;
    /* Before any thread starts, since each inherits the signal mask. */
    if (signals_open(job) < 0)
        return fail(fault, "cannot watch for signals: %s", strerror(errno));
    if (!job->following) {
        records_name_folder(job);
        if (check_named_port(job->plan, fault) < 0)
            return -1;
    }
    if (settings_has(job->settings, LAUNCH_RUN_DIR) && records_open_folder(job, fault) < 0)
        return -1;
    if (records_prepare_logs(job, fault) < 0 || hosting_open(job, fault) < 0)
        return -1;
    condition_open(job);
    job->shares_terminal = tcgetpgrp(STDIN_FILENO) >= 0;
    children_list(&job->strangers);
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    return 0;
}

static void begin(struct job *job) {
    struct supervisor_policy policy = policy_of(job->settings, job->plan->workers);
    policy.gathers = job->coordinator != NULL;
    policy.warning_signal = signals_warning(job);
    policy.resumes =
        job->default_folder.text[0] && run_folder_has_checkpoint(job->default_folder.text);
    uv_timer_start(&job->tick, on_tick, TICK_MS, TICK_MS);
    nodes_tick(job);
    if (job->following)
        return;
    supervisor_begin(&job->supervisor, policy, job_now(job));
    dispatch(job);
}

static void close_job(struct job *job) {
    watch_close(&job->signals);
    mpi_host_stop(&job->mpi);
    uv_close((uv_handle_t *)&job->timer, NULL);
    uv_close((uv_handle_t *)&job->tick, NULL);
    control_close(job);
    hooks_close(job->hooks);
    console_close(&job->console);
    uv_run(&job->loop, UV_RUN_DEFAULT);
    uv_loop_close(&job->loop);
    nodes_free(job);
    supervisor_free(&job->supervisor);
    json_decref(job->recorded_error);
    free(job->rank_counts);
    free(job->network);
    close_fd(&job->events_fd);
    close_fd(&job->timings_fd);
    control_free(job);
    discard_plan(job->resized);
    discard_plan(job->next_plan);
    run_folder_close(&job->folder);
    free(job);
}

int job_run(const struct plan *plan) {
    struct job *job = allocate(1, sizeof *job);
    job->plan = plan;
    job->settings = &plan->request->settings;
    job->folder = NO_RUN_FOLDER;
    job->events_fd = job->timings_fd = job->status = -1;
    job->began_ns = job->timed_at_ns = clock_now_ns();
    job->seat = (struct seat){.world = plan->workers, .machines = 1, .places = 1, .log_number = -1};
    snprintf(job->master, sizeof job->master, "127.0.0.1");
    int error = uv_loop_init(&job->loop);
    if (error < 0) {
        complain("cannot start the event loop: %s", uv_strerror(error));
        free(job);
        return EXIT_FAILURE;
    }
    uv_timer_init(&job->loop, &job->timer);
    uv_timer_init(&job->loop, &job->tick);
    job->timer.data = job->tick.data = job;
    console_open(&job->console, &job->loop, on_drained, job);
    job->console.on_warning = on_warning;
    job->hooks = hooks_open(&job->loop, job->settings,
                            (struct hook_calls){on_warning, await_last_words, job});

    placement_warn(&plan->placement);
    struct fault fault;
    if (prepare(job, &fault) == 0) {
        begin(job);
    } else if (job->coordinator && job->signals && placement_shares_console(&plan->placement)) {
        console_say(&job->console, "%s", fault.text);
        coordinator_refuse_all(job);
        begin(job);
    } else {
        console_say(&job->console, "%s", fault.text);
        job->status = EXIT_WRONG_SETTING;
        nodes_close(job);
    }
    uv_run(&job->loop, UV_RUN_DEFAULT);
    int status = job->status;
    close_job(job);
    return status;
}
