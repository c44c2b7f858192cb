/* Samples the workers for the health check, and acts on what it finds. */
#include <stdlib.h>

#include "config/base/clock.h"
#include "config/base/memory.h"
#include "launcher/job/state.h"
#include "launcher/nodes/nodes.h"
#include "launcher/report/report.h"
#include "launcher/system/gpu/monitor.h"
#include "launcher/system/process/inspect.h"

#define DEFAULT_HANG_TIMEOUT_NS (600 * NS_PER_S)
/* /proc is read when a job has just been still this long or nears its timeout, and else seldom. */
#define LOOK_CLOSER_NS (500 * NS_PER_MS)
enum { TICKS_BEFORE_REPORT = 2, TICKS_BEFORE_NOTICE = 10, TICKS_FOR_PYTHON_DUMP = 10 };
enum { TICKS_PER_MINUTE = 300 };

void checkup_start(struct job *job) {
    const struct settings *settings = job->settings;
    struct health_policy policy = {.workers = job->attempt.world,
                                   .timeout_ns = DEFAULT_HANG_TIMEOUT_NS,
                                   .explicit =
                                       settings_has_number(settings, SUPERVISOR_HANG_TIMEOUT)};
    if (policy.explicit)
        policy.timeout_ns = ns_from_seconds(settings_real(settings, SUPERVISOR_HANG_TIMEOUT));
    else if (settings_is(settings, SUPERVISOR_HANG_TIMEOUT, "off"))
        policy.timeout_ns = NEVER;
    if (job->supervisor.restarts.best_step > 0)
        policy.restart_timeout_ns = DEFAULT_HANG_TIMEOUT_NS + 2 * job->longest_start_ns;
    disk_watch_init(&job->attempt.disk, job->plan->workers,
                    policy.explicit ? policy.timeout_ns : DEFAULT_HANG_TIMEOUT_NS);
    health_init(&job->attempt.health, policy, job_now(job));
    job->attempt.samples = allocate((size_t)policy.workers, sizeof *job->attempt.samples);
}

static struct sample take_sample(const struct job *job, int rank) {
    const struct worker *worker = &job->attempt.workers[rank];
    const struct status_page *page = attempt_page(&job->attempt, rank);
    struct sample sample = {.presence = worker->link ? RANK_LINKED : RANK_UNLINKED,
                            .stage = page_get(page->stage),
                            .service = page_get(page->service),
                            .phase = page_get(page->phase),
                            .step = page_get(page->step),
                            .steps_here = page_get(page->steps_here),
                            .micro_batches = page_get(page->micro_batches),
                            .progress = page_get(page->progress),
                            .collectives = page_get(page->collectives),
                            .caused_ns = page_get(page->caused_ns),
                            .in_long_work = page_get(page->long_work_until_ns) > clock_now_ns(),
                            .stopped = worker->stopped_by != 0};
    for (int phase = 0; phase < PHASE_COUNT; phase++)
        sample.phase_ns[phase] = page_get(page->phase_ns[phase]);
    if (!worker->link && (worker->exited || worker->runtime_pid))
        sample.presence = RANK_GONE;

    return sample;
}

/* Returns whether something outside the program holds the rank up. */
static bool look_closer(struct job *job, int rank, bool at_process) {
    const struct sample *sample = &job->attempt.samples[rank];
    bool excused = false;
    for (int which = 0; which < STREAM_COUNT; which++) {
        struct stream *stream = &job->attempt.workers[rank].streams[which];
        stream_note_work(stream, sample->micro_batches + sample->steps_here);
        excused |= stream->paused || stream_at_debugger_prompt(stream);
    }
    pid_t pid = at_process ? attempt_main_process(job, rank, 0) : 0;
    if (pid > 0) {
        struct process_status status = inspect_status(pid);
        job->attempt.samples[rank].stopped |= status.stopped;
        excused |= status.traced;
    }
    return excused;
}

static void report_new_stops(struct job *job) {
    for (int rank = 0; rank < job->attempt.world; rank++) {
        struct worker *worker = &job->attempt.workers[rank];
        if (!job->attempt.samples[rank].stopped)
            worker->ticks_stopped = 0;
        else if (++worker->ticks_stopped == TICKS_BEFORE_REPORT)
            report_stopped(job, rank);
    }
}

void checkup_blame_each(struct job *job, enum event_kind kind) {
    for (int rank = 0; rank < job->attempt.world; rank++)
        if (job->attempt.health.blamed[rank])
            job_supervise(job, (struct event){.kind = kind, .rank = rank});
}

static bool has_been_still(struct job *job) {
    struct attempt *attempt = &job->attempt;
    uint64_t progress = job->uses_runtime ? 0 : job->console.bytes_read;
    for (int rank = attempt->first; rank < attempt->end; rank++)
        progress += page_get(attempt_page(attempt, rank)->progress);
    if (progress != attempt->progress_here || attempt->ticks == 0)
        attempt->progress_here_at_ns = job_now(job);
    attempt->progress_here = progress;
    int64_t still = job_now(job) - attempt->progress_here_at_ns;
    return (still >= LOOK_CLOSER_NS && still < 3 * LOOK_CLOSER_NS) ||
           still >= attempt->health.policy.timeout_ns / 2;
}

/* Returns whether something outside the program holds this machine's workers up. */
static bool sample_workers(struct job *job) {
    struct attempt *attempt = &job->attempt;
    bool at_process = has_been_still(job) && (job->uses_runtime || attempt->health.policy.explicit);
    /* Also while the job moves, to notice a program that is stopped behind its wrapper. */
    at_process |= ++attempt->ticks % TICKS_BEFORE_NOTICE == 0 || attempt->was_excused;
    bool excused = false;
    for (int rank = attempt->first; rank < attempt->end; rank++) {
        bool was_stopped = attempt->samples[rank].stopped;
        attempt->samples[rank] = take_sample(job, rank);
        condition_check(job, rank);
        excused |= look_closer(job, rank, at_process || was_stopped);
    }
    attempt->was_excused = excused;
    return excused;
}

static void judge(struct job *job, bool excused_here) {
    struct attempt *attempt = &job->attempt;
    /* A rank that has closed its run may go on with other work, and then only its output tells. */
    for (int rank = 0; !job->supervisor.linked && rank < attempt->world; rank++)
        if (attempt->samples[rank].presence == RANK_GONE && !attempt->workers[rank].exited)
            attempt->samples[rank].presence = RANK_UNLINKED;
    report_new_stops(job);

    struct observation observation = {.samples = attempt->samples,
                                      .output_bytes =
                                          job->console.bytes_read + attempt->output_elsewhere,
                                      .excused = excused_here || attempt->excused_elsewhere > 0,
                                      .now = job_now(job)};
    struct finding finding = health_observe(&attempt->health, &observation);
    int64_t start = observation.now - (attempt->started_ns - job->suspended_ns);
    if (attempt->health.first_step_at_ns == observation.now && start > job->longest_start_ns)
        job->longest_start_ns = start;
    report_finding(job, &finding);
    if (attempt->samples[0].stage == STAGE_ENDED)
        job_supervise(job, (struct event){.kind = EVENT_LOOP_ENDED});
    if (finding.kind == FOUND_HANG)
        checkup_blame_each(job, EVENT_HUNG);
    else if (finding.kind == FOUND_ABANDONMENT)
        checkup_blame_each(job, EVENT_ABANDONED);
}

/* A kill for memory that is minutes old is no evidence about a worker that dies now. */
static void age_memory_kills(struct attempt *attempt) {
    if (attempt->ticks % TICKS_PER_MINUTE != 1)
        return;
    attempt->memory_kills = max_u64(attempt->memory_kills, attempt->recent_memory_kills);
    attempt->recent_memory_kills = memory_kills();
}

void checkup_finish(struct job *job) {
    struct attempt *attempt = &job->attempt;
    if (!attempt->board)
        return;
    monitor_catch_up();
    for (int rank = attempt->first; rank < attempt->end; rank++) {
        uint32_t used_mib = attempt->samples[rank].card.used_mib; /* while the worker lived */
        attempt->samples[rank] = take_sample(job, rank);
        struct card_reading *card = &attempt->samples[rank].card;
        *card = monitor_reading(rank - attempt->first);
        card->used_mib = (uint32_t)max_u64(used_mib, card->used_mib);
    }
    if (job->following)
        follower_send_samples(job, false);
}

static bool blamed_have_died(const struct job *job) {
    for (int rank = job->attempt.first; rank < job->attempt.end; rank++)
        if (job->attempt.workers[rank].dumping && !job->attempt.workers[rank].exited)
            return false;
    return true;
}

void checkup_tick(struct job *job) {
    struct attempt *attempt = &job->attempt;
    bool calm = job->following ? !attempt->aborted && !attempt->diagnosing
                               : supervisor_is_calm(&job->supervisor);
    if (calm && attempt->board) {
        bool excused = sample_workers(job);
        age_memory_kills(attempt);
        if (job->following)
            follower_send_samples(job, excused);
        else
            judge(job, excused);
        mpi_start_check(job, excused);
        if (!job->following) {
            timings_tick(job);
            meter_tick(job);
        }
    } else if (attempt->dump_ticks_left > 0) {
        if (--attempt->dump_ticks_left == 0 || blamed_have_died(job)) {
            attempt->dump_ticks_left = 0;
            job_event(job, (struct event){.kind = EVENT_DIAGNOSED});
        }
    } else if (attempt->aborted && !job->following && job->supervisor.cause.rank >= 0 &&
               !attempt->lost_node && ++attempt->ticks_failing == TICKS_BEFORE_NOTICE) {
        report_slow_ending(job);
    }
}

/* Only Python can print its own frames: faulthandler does so on SIGABRT, and then dies. */
static bool ask_python_for_stack(struct job *job, int rank) {
    pid_t pid = attempt_main_process(job, rank, 0);
    if (pid <= 0 || !inspect_is_python(pid))
        return false;
    prlimit(pid, RLIMIT_CORE, &(struct rlimit){0, 0}, NULL);
    return kill(pid, SIGABRT) == 0 && kill(pid, SIGCONT) == 0;
}

static void on_stacks_read(void *context) {
    struct job *job = context;
    struct attempt *attempt = &job->attempt;
    for (int rank = job->attempt.first; rank < job->attempt.end; rank++) {
        struct worker *worker = &attempt->workers[rank];
        worker->dumping = attempt->health.blamed[rank] && ask_python_for_stack(job, rank);
        if (worker->dumping)
            attempt->dump_ticks_left = TICKS_FOR_PYTHON_DUMP;
    }
    if (attempt->dump_ticks_left > 0)
        console_say(&job->console, "sent SIGABRT to make Python print its stack");
    /* Not at once: the other ranks that are to blame may have yet to be named. */
    if (attempt->dump_ticks_left == 0)
        attempt->dump_ticks_left = 1;
}

void checkup_diagnose(struct job *job) {
    job->attempt.diagnosing = true;
    stacks_read_all(job, on_stacks_read);
}
