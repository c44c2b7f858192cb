#include "launcher/policy/health.h"

#include <stdlib.h>
#include <string.h>

#include "config/base/clock.h"
#include "launcher/base/support.h"

#define SHORTEST_WARNING_NS (5 * NS_PER_S)
#define STARTUP_WARNING_NS (60 * NS_PER_S)
#define WINDOW_NS (3 * NS_PER_S)
enum { STEPS_BEFORE_WARNING = 10, WINDOW_STEPS = 5 };

struct overview {
    int linked, training;
    uint64_t progress, steps_here, most_collectives;
    bool long_work, past_start, any_absent, any_new;
    /* A script that keeps its own state does not say when its loop ends, and may do anything then.
     * Its standing still means little unless a rank is known to wait for another. */
    bool stateless, any_waits, any_behind;
};

struct health_policy health_policy_of(const struct settings *settings, int workers) {
    struct health_policy policy = {.workers = workers,
                                   .timeout_ns = DEFAULT_HANG_TIMEOUT_NS,
                                   .explicit =
                                       settings_has_number(settings, SUPERVISOR_HANG_TIMEOUT)};
    if (policy.explicit)
        policy.timeout_ns = settings_ns(settings, SUPERVISOR_HANG_TIMEOUT);
    else if (settings_is(settings, SUPERVISOR_HANG_TIMEOUT, "off"))
        policy.timeout_ns = NEVER;
    return policy;
}

int64_t health_save_patience_ns(const struct health_policy *policy) {
    return policy->explicit ? policy->timeout_ns : DEFAULT_HANG_TIMEOUT_NS;
}

void health_init(struct health *health, struct health_policy policy, int64_t now) {
    size_t count = (size_t)policy.workers;
    *health = (struct health){.policy = policy,
                              .blamed = allocate(count, sizeof(bool)),
                              .waiting = allocate(count, sizeof(bool)),
                              .window = allocate(count, sizeof(struct sample)),
                              .began_ns = now,
                              .progress_at_ns = now,
                              .first_step_at_ns = NEVER,
                              .window_at_ns = NEVER};
}

void health_free(struct health *health) {
    free(health->blamed);
    free(health->waiting);
    free(health->window);
    *health = (struct health){0};
}

void health_forgive(struct health *health, int64_t now) {
    health->progress_at_ns = now;
    health->window_at_ns = NEVER;
}

static struct overview survey(const struct health *health, const struct observation *observation) {
    struct overview all = {0};
    for (int rank = 0; rank < health->policy.workers; rank++) {
        const struct sample *sample = &observation->samples[rank];
        all.any_absent |= sample->presence == RANK_ABSENT;
        all.progress += sample->presence == RANK_ABSENT ? 0 : sample->progress;
        all.past_start |= sample->steps_here > 0 || sample->stage == STAGE_ENDED;
        if (sample->presence != RANK_LINKED)
            continue;
        all.linked++;
        all.any_new |= sample->steps_here == 0;
        all.training += sample->stage == STAGE_TRAINING;
        all.steps_here = max_u64(all.steps_here, sample->steps_here);
        all.most_collectives = max_u64(all.most_collectives, sample->collectives);
        all.long_work |= sample->in_long_work;
        all.stateless |= sample->service != SERVICE_FULL;
        all.any_waits |= sample->phase == PHASE_WAITING && sample->stage == STAGE_TRAINING;
    }
    for (int rank = 0; rank < health->policy.workers; rank++)
        all.any_behind |= observation->samples[rank].presence != RANK_ABSENT &&
                          observation->samples[rank].collectives < all.most_collectives;
    /* In the loop, a rank that only prints is getting nowhere. */
    all.progress += all.training > 0 && !all.stateless ? 0 : observation->output_bytes;
    return all;
}

/* False if nobody has gone whom the others wait for. */
static bool blame_the_gone(struct health *health, const struct sample *samples,
                           const struct overview *all) {
    bool any = false;
    for (int rank = 0; rank < health->policy.workers; rank++) {
        const struct sample *sample = &samples[rank];
        /* A watched script's count is only looked at now and then, so its last may be stale. */
        health->blamed[rank] = sample->presence == RANK_GONE && sample->service != SERVICE_WATCH &&
                               sample->collectives < all->most_collectives;
        health->waiting[rank] = sample->presence == RANK_LINKED;
        any |= health->blamed[rank];
    }
    return any;
}

static void blame_the_awaited(struct health *health, const struct sample *samples,
                              const struct overview *all) {
    /* The first of these that singles anybody out decides. */
    enum { BEHIND, STOPPED, NOT_WAITING, ANYBODY };
    bool any = false;
    for (int test = BEHIND; test <= ANYBODY && !any; test++) {
        for (int rank = 0; rank < health->policy.workers; rank++) {
            const struct sample *sample = &samples[rank];
            bool waits = sample->presence == RANK_LINKED &&
                         (sample->service == SERVICE_WATCH ? all->any_behind
                                                           : sample->phase == PHASE_WAITING);
            const bool results[] = {sample->collectives < all->most_collectives, sample->stopped,
                                    !waits, true};
            health->blamed[rank] =
                sample->presence != RANK_GONE && sample->presence != RANK_ABSENT && results[test];
            health->waiting[rank] = waits && !health->blamed[rank];
            any |= health->blamed[rank];
        }
    }
}

static struct finding review_window(struct health *health, const struct observation *observation) {
    const struct sample *samples = observation->samples;
    struct finding finding = {.kind = FOUND_NOTHING};
    if (health->window_at_ns != NEVER) {
        int64_t elapsed = observation->now - health->window_at_ns;
        uint64_t steps = samples[0].steps_here - health->window[0].steps_here;
        if (steps > 0)
            health->step_ns = elapsed / (int64_t)steps;
        if (elapsed < WINDOW_NS || steps < WINDOW_STEPS)
            return finding;
        finding.slowness =
            pace_review(&health->pace, health->window, samples, health->policy.workers, elapsed);
        finding.kind = finding.slowness.kind == NOT_SLOW ? FOUND_NOTHING : FOUND_SLOWNESS;
    }
    memcpy(health->window, samples, (size_t)health->policy.workers * sizeof *samples);
    health->window_at_ns = observation->now;
    return finding;
}

static int64_t warning_threshold(const struct health *health, const struct overview *all) {
    uint64_t usual = max_u64(STEPS_BEFORE_WARNING * (uint64_t)health->step_ns,
                             2 * (uint64_t)health->longest_stall_ns);
    bool is_stepping =
        all->training > 0 && all->steps_here > 0 && (!all->stateless || all->any_behind);
    uint64_t least = is_stepping ? SHORTEST_WARNING_NS : STARTUP_WARNING_NS;
    /* Silence from a program that tells us nothing is only worth a word if it is about to count. */
    uint64_t threshold = all->linked > 0 ? max_u64(usual, least) : NEVER;
    return (int64_t)min_u64(threshold, (uint64_t)health->policy.timeout_ns / 2);
}

static struct finding on_progress(struct health *health, const struct observation *observation,
                                  const struct overview *all) {
    int64_t stalled = observation->now - health->progress_at_ns;
    bool stepping = all->training == health->policy.workers && all->steps_here > 0;
    health->progress = all->progress;
    health->progress_at_ns = observation->now;
    if (health->window_at_ns != NEVER && stalled > health->longest_stall_ns)
        health->longest_stall_ns = stalled;
    if (health->warned) {
        health->warned = false;
        health->window_at_ns = NEVER; /* one stall does not make a straggler */
        return (struct finding){.kind = FOUND_RECOVERY, .stalled_ns = stalled};
    }
    return stepping ? review_window(health, observation) : (struct finding){.kind = FOUND_NOTHING};
}

static int64_t timeout_in_force(const struct health *health, const struct overview *all) {
    const struct health_policy *policy = &health->policy;
    if (all->stateless && !policy->explicit && !all->any_waits)
        return NEVER;
    if (policy->explicit || policy->timeout_ns == NEVER)
        return policy->timeout_ns;
    /* A replacement's first step may take as long as the others' did, as when it compiles. */
    if (all->training > 0 && all->steps_here > 0)
        return policy->timeout_ns +
               (all->any_new ? 2 * (health->first_step_at_ns - health->began_ns) : 0);
    return !all->past_start && policy->restart_timeout_ns > 0 ? policy->restart_timeout_ns : NEVER;
}

struct finding health_observe(struct health *health, const struct observation *observation) {
    struct overview all = survey(health, observation);
    if (all.past_start && health->first_step_at_ns == NEVER)
        health->first_step_at_ns = observation->now;
    if (blame_the_gone(health, observation->samples, &all))
        return (struct finding){.kind = FOUND_ABANDONMENT};
    if (all.any_absent) /* Fewer workers are slower, and that is no news. */
        health->window_at_ns = NEVER;
    if (observation->excused || all.long_work)
        health_forgive(health, observation->now);
    if (all.progress != health->progress)
        return on_progress(health, observation, &all);

    struct finding finding = {.stalled_ns = observation->now - health->progress_at_ns,
                              .timeout_ns = timeout_in_force(health, &all)};
    finding.armed = finding.timeout_ns != NEVER;
    if (finding.stalled_ns >= finding.timeout_ns) {
        finding.kind = FOUND_HANG;
        health->warned = false; /* If the job goes on after this, it has not come back by itself. */
    } else if (!health->warned && (finding.armed || all.linked > 0) &&
               finding.stalled_ns >= warning_threshold(health, &all)) {
        finding.kind = FOUND_STALL;
        health->warned = true;
    }
    if (finding.kind != FOUND_NOTHING)
        blame_the_awaited(health, observation->samples, &all);
    return finding;
}

struct finding health_observe_replacement(const struct health *health, struct start_watch *watch,
                                          const struct observation *observation, int rank) {
    const struct health_policy *policy = &health->policy;
    const struct sample *sample = &observation->samples[rank];
    uint64_t progress = sample->progress + sample->output_bytes;
    if (progress != watch->progress || observation->excused || sample->in_long_work)
        watch->progress_at_ns = observation->now;
    watch->progress = progress;
    bool is_set = policy->explicit || policy->timeout_ns == NEVER;
    struct finding finding = {.stalled_ns = observation->now - watch->progress_at_ns,
                              .timeout_ns =
                                  is_set ? policy->timeout_ns
                                         : DEFAULT_HANG_TIMEOUT_NS + 2 * watch->longest_start_ns};
    finding.kind = finding.stalled_ns >= finding.timeout_ns ? FOUND_HANG : FOUND_NOTHING;
    return finding;
}
