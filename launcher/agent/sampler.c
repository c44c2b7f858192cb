#include "launcher/agent/sampler.h"

#include "config/base/memory.h"
#include "config/base/number.h"
#include "launcher/agent/reporting.h"
#include "launcher/agent/signalling.h"
#include "launcher/system/gpu/monitor.h"
#include "launcher/system/process/inspect.h"

/* /proc is read when a job has just been still this long or nears its timeout, and else seldom. */
#define LOOK_CLOSER_NS (500 * NS_PER_MS)
enum { TICKS_BETWEEN_LOOKS = 2 * TICKS_PER_S, TICKS_PER_MINUTE = 60 * TICKS_PER_S };

struct sampler {
    struct health_policy policy;
    struct sample *samples; /* per local rank */
    struct disk_watch disk;
    int ticks;
    bool was_excused; /* at the last tick */
    uint64_t progress;
    int64_t progress_at_ns;
};

void sampler_watch_cards(struct agent *agent) {
    const struct plan *plan = agent->plan;
    if (plan->gpus == 0)
        return;
    monitor_start(plan->cards->list + plan->first_gpu,
                  plan->placement.per_task ? plan->workers : plan->gpus);
    for (int local = 0; local < plan->workers; local++) {
        struct card_reading card = monitor_reading(local);
        if (card.used_mib > card.total_mib / 4)
            tell_user(agent, "warning",
                      "another process holds %.1f of GPU %u's %.1f GiB; see nvidia-smi, or choose "
                      "others with --gpus",
                      card.used_mib / 1024.0, card.number, card.total_mib / 1024.0);
    }
}

void sampler_open(struct agent *agent) {
    int workers = agent->attempt.start.workers;
    struct sampler *sampler = agent->attempt.sampler = allocate(1, sizeof *sampler);
    sampler->policy = health_policy_of(agent->settings, workers);
    sampler->samples = allocate((size_t)workers, sizeof *sampler->samples);
    disk_watch_init(&sampler->disk, workers, health_save_patience_ns(&sampler->policy));
    monitor_begin_attempt();
}

void sampler_close(struct attempt *attempt) {
    disk_watch_free(&attempt->sampler->disk);
    free(attempt->sampler->samples);
    free(attempt->sampler);
}

/* The card's reading stays as it was. */
static struct sample *take_sample(const struct attempt *attempt, int rank) {
    const struct worker *worker = attempt_worker(attempt, rank);
    const struct status_page *page = attempt_page(attempt, rank);
    struct sample *sample = &attempt->sampler->samples[rank - attempt->first];
    *sample = (struct sample){.presence = worker->link ? RANK_LINKED : RANK_UNLINKED,
                              .stage = page_get(page->stage),
                              .service = page_get(page->service),
                              .phase = page_get(page->phase),
                              .in_long_work = page_get(page->long_work_until_ns) > clock_now_ns(),
                              .stopped = worker->facts.stopped_by != 0,
                              .has_own_state = page_get(page->has_own_state),
                              .step = page_get(page->step),
                              .steps_here = page_get(page->steps_here),
                              .micro_batches = page_get(page->micro_batches),
                              .progress = page_get(page->progress),
                              .collectives = page_get(page->collectives),
                              .caused_ns = page_get(page->caused_ns),
                              .total_steps = page_get(page->total_steps),
                              .samples_here = page_get(page->samples_here),
                              .loss = page_get(page->loss),
                              .learning_rate = page_get(page->learning_rate),
                              .output_bytes = worker->streams[STREAM_OUT].bytes_read +
                                              worker->streams[STREAM_ERR].bytes_read,
                              .card = sample->card};
    for (int phase = 0; phase < PHASE_COUNT; phase++)
        sample->phase_ns[phase] = page_get(page->phase_ns[phase]);
    if (!worker->link && (worker->facts.exited || worker->facts.runtime_pid))
        sample->presence = RANK_GONE;
    return sample;
}

static void send_samples(struct agent *agent, enum sampled when) {
    const struct sampler *sampler = agent->attempt.sampler;
    tell(agent,
         (struct message){.kind = REPORT_SAMPLES,
                          .body.sampling = {when, sampler && sampler->was_excused,
                                            agent->setup.services->console->bytes_read},
                          .data = sampler ? (const char *)sampler->samples : NULL,
                          .size = (size_t)agent->attempt.start.workers * sizeof(struct sample)});
}

static void check_card(struct agent *agent, int rank, struct sample *sample) {
    struct card_reading now = monitor_reading(rank - agent->attempt.first),
                        *told = &attempt_worker(&agent->attempt, rank)->card_told;
    sample->card = now;
    if (!reading_is_worse(&now, told))
        return;
    struct buffer text = {0};
    reading_describe(&now, &text);
    tell_user(agent, "warning", "rank %d's %s", rank, buffer_text(&text));
    buffer_free(&text);
    now.throttled |= told->throttled; /* It comes and goes, and once is enough. */
    *told = now;
}

/* Returns whether something outside the program holds the rank up. */
static bool look_closer(struct attempt *attempt, int rank, struct sample *sample, bool at_process) {
    bool excused = false;
    for (int which = 0; which < STREAM_COUNT; which++) {
        struct stream *stream = &attempt_worker(attempt, rank)->streams[which];
        stream_note_work(stream, sample->micro_batches + sample->steps_here);
        excused |= stream->paused || stream_at_debugger_prompt(stream);
    }
    pid_t pid = at_process ? worker_process(attempt, rank, 0) : 0;
    if (pid > 0) {
        struct process_status status = inspect_status(pid);
        sample->stopped |= status.stopped;
        excused |= status.traced;
    }
    return excused;
}

static bool has_been_still(struct agent *agent) {
    struct attempt *attempt = &agent->attempt;
    struct sampler *sampler = attempt->sampler;
    uint64_t progress = agent->uses_runtime ? 0 : agent->setup.services->console->bytes_read;
    for (int rank = attempt->first; rank < attempt->end; rank++)
        progress += page_get(attempt_page(attempt, rank)->progress);
    if (progress != sampler->progress || sampler->ticks == 0)
        sampler->progress_at_ns = agent_now(agent);
    sampler->progress = progress;
    int64_t still = agent_now(agent) - sampler->progress_at_ns;
    return (still >= LOOK_CLOSER_NS && still < 3 * LOOK_CLOSER_NS) ||
           still >= sampler->policy.timeout_ns / 2;
}

/* A kill for memory that is minutes old is no evidence about a worker that dies now. */
static void age_memory_kills(struct attempt *attempt) {
    attempt->memory_kills = max_u64(attempt->memory_kills, attempt->recent_memory_kills);
    attempt->recent_memory_kills = memory_kills();
}

bool sampler_tick(struct agent *agent) {
    struct attempt *attempt = &agent->attempt;
    struct sampler *sampler = attempt->sampler;
    bool at_process = has_been_still(agent) && (agent->uses_runtime || sampler->policy.explicit);
    /* Also while the job moves, to notice a program that is stopped behind its wrapper. */
    at_process |= ++sampler->ticks % TICKS_BETWEEN_LOOKS == 0 || sampler->was_excused;
    sampler->was_excused = false;
    for (int rank = attempt->first; rank < attempt->end; rank++) {
        bool was_stopped = sampler->samples[rank - attempt->first].stopped;
        struct sample *sample = take_sample(attempt, rank);
        check_card(agent, rank, sample);
        sampler->was_excused |= look_closer(attempt, rank, sample, at_process || was_stopped);
    }
    if (sampler->ticks % TICKS_PER_MINUTE == 1)
        age_memory_kills(attempt);
    send_samples(agent, SAMPLED_ON_TICK);
    return sampler->was_excused;
}

static struct disk_look look_at_disk_work(const struct attempt *attempt, int rank) {
    const struct worker *worker = attempt_worker(attempt, rank);
    if (!worker->link || worker->killed)
        return (struct disk_look){0};
    const struct status_page *page = attempt_page(attempt, rank);
    /* A worker that has offered a rescue or failed stays in the phase in which that happened. */
    bool in_save = page_get(page->phase) == PHASE_CHECKPOINT && !worker->facts.released &&
                   !worker->facts.error_code;
    enum disk_work work = page_get(page->disk_work);
    return (struct disk_look){.saving = in_save || worker->rescuing || work == DISK_SAVING,
                              .work = work,
                              .progress = page_get(page->progress),
                              .done = page_get(page->disk_done),
                              .total = page_get(page->disk_total)};
}

static void show_disk_progress(struct agent *agent, const struct disk_finding *finding) {
    bool is_one_of_several = agent->attempt.start.places > 1;
    console_say(agent->setup.services->console, "%s%s%s: %s of %s",
                finding->line == DISK_SAVING ? "saving" : "loading",
                is_one_of_several ? " on " : "",
                is_one_of_several ? agent->plan->request->hardware->host : "",
                number_format_bytes(finding->done).text, number_format_bytes(finding->total).text);
}

void sampler_look_at_disk(struct agent *agent) {
    struct attempt *attempt = &agent->attempt;
    if (attempt->stage != RUNNING)
        return;
    struct disk_look *looks = allocate((size_t)attempt->start.workers, sizeof *looks);
    for (int rank = attempt->first; rank < attempt->end; rank++)
        looks[rank - attempt->first] = look_at_disk_work(attempt, rank);
    struct disk_finding finding =
        disk_watch_observe(&attempt->sampler->disk, looks, agent_now(agent));
    free(looks);
    if (finding.line != DISK_IDLE && finding.total > 0 &&
        settings_word(agent->settings, LAUNCH_PROGRESS) != WORD_OFF)
        show_disk_progress(agent, &finding);
    if (finding.saver >= 0)
        tell_event(agent,
                   (struct event){EVENT_SAVING, attempt->first + finding.saver, finding.moving, 0});
}

void sampler_answer(struct agent *agent) {
    struct attempt *attempt = &agent->attempt;
    sampler_look_at_disk(agent);
    for (int rank = attempt->first; attempt->stage == RUNNING && rank < attempt->end; rank++) {
        bool was_stopped = attempt->sampler->samples[rank - attempt->first].stopped;
        take_sample(attempt, rank)->stopped |= was_stopped;
    }
    send_samples(agent, SAMPLED_ON_REQUEST);
}

void sampler_finish(struct agent *agent) {
    struct attempt *attempt = &agent->attempt;
    if (!attempt->board)
        return;
    for (int rank = attempt->first; rank < attempt->end; rank++) {
        struct card_reading *card = &take_sample(attempt, rank)->card;
        uint32_t used_mib = card->used_mib; /* while the worker lived */
        *card = monitor_reading(rank - attempt->first);
        card->used_mib = (uint32_t)max_u64(used_mib, card->used_mib);
    }
    send_samples(agent, SAMPLED_AT_END);
}
