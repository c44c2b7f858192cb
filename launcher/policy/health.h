/* Judges the workers' health from samples of their status pages. Pure.
 *
 * A job is stalled when nobody makes progress. The blame goes to the ranks that the others wait
 * for: those that have arrived at the fewest collectives. A stall draws a warning once it is long
 * for this job, and is a hang only at the timeout. */
#pragma once

#include "config/settings.h"
#include "launcher/policy/pace.h"
#include "runtime/protocol/board.h"

struct health_policy {
    int workers;
    int64_t timeout_ns; /* NEVER for none */
    /* The user set the timeout. It then also holds before the first step, after the last, and for
     * programs that do not use the runtime, where output counts as progress. */
    bool explicit;
    /* Otherwise this holds until the first step. It is 0, for none, unless the job has got that far
     * before. */
    int64_t restart_timeout_ns;
};

/* What the settings say. */
struct health_policy health_policy_of(const struct settings *settings, int workers);
/* For a save that stands still, which has a limit even if a hang has none. */
int64_t health_save_patience_ns(const struct health_policy *policy);

#define DEFAULT_HANG_TIMEOUT_NS (600 * NS_PER_S)

struct observation {
    const struct sample *samples;
    uint64_t output_bytes;
    bool excused; /* a debugger or a stuck reader holds the job up */
    int64_t now;
};

enum finding_kind {
    FOUND_NOTHING,
    FOUND_STALL,
    FOUND_RECOVERY,
    FOUND_HANG,
    FOUND_ABANDONMENT, /* the blamed have gone, and the others wait for them */
    FOUND_SLOWNESS,
};

struct finding {
    enum finding_kind kind;
    int64_t stalled_ns;
    bool armed; /* the stall will count as a hang at the timeout */
    struct slowness slowness;
    int64_t timeout_ns; /* that holds at this point */
};

struct health {
    struct health_policy policy;
    bool *blamed;  /* per rank, for the last finding */
    bool *waiting; /* likewise: those who wait for the blamed */
    uint64_t progress;
    int64_t progress_at_ns;
    int64_t longest_stall_ns; /* that the job has come back from */
    int64_t step_ns;          /* lately */
    bool warned;
    struct pace pace;
    int64_t began_ns;
    int64_t first_step_at_ns; /* NEVER until then */
    struct sample *window;    /* the samples at the start of the current stretch of steps */
    int64_t window_at_ns;
};

/* A replacement's start. */
struct start_watch {
    int64_t longest_start_ns; /* of the job's attempts, up to their first steps */
    uint64_t progress;
    int64_t progress_at_ns;
};

void health_init(struct health *health, struct health_policy policy, int64_t now);
void health_free(struct health *health);
struct finding health_observe(struct health *health, const struct observation *observation);
/* Whether a replacement that is not ready yet hangs. The job may well be moving without it. */
struct finding health_observe_replacement(const struct health *health, struct start_watch *watch,
                                          const struct observation *observation, int rank);
/* After the launcher itself was suspended: the time that passed is nobody's fault. */
void health_forgive(struct health *health, int64_t now);
