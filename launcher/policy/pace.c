#include "launcher/policy/pace.h"

enum { MUCH_SLOWER = 3 };

/* A rank's own work. Waiting is somebody else's, and saves and evaluations come and go. */
static const enum phase own_phases[] = {PHASE_DATA, PHASE_COMPUTE, PHASE_UPDATE};
static const enum phase step_phases[] = {PHASE_DATA, PHASE_COMPUTE, PHASE_UPDATE, PHASE_EXCHANGE};

struct stretch {
    const struct sample *before, *now;
    int workers;
    double elapsed;
};

static double spent(const struct stretch *stretch, int rank, enum phase phase) {
    return (double)(stretch->now[rank].phase_ns[phase] - stretch->before[rank].phase_ns[phase]);
}

static double mean_spent(const struct stretch *stretch, enum phase phase) {
    double total = 0;
    for (int rank = 0; rank < stretch->workers; rank++)
        total += spent(stretch, rank, phase);
    return total / stretch->workers;
}

static int longest_in(const struct stretch *stretch, enum phase phase) {
    int longest = 0;
    for (int rank = 1; rank < stretch->workers; rank++)
        if (spent(stretch, rank, phase) > spent(stretch, longest, phase))
            longest = rank;
    return longest;
}

static double busy(const struct stretch *stretch, int rank) {
    double total = 0;
    for (size_t i = 0; i < COUNT_OF(own_phases); i++)
        total += spent(stretch, rank, own_phases[i]);
    return total;
}

/* Per micro-batch, so that a longer share is no slowness; 0 if it had none. */
static double time_each(const struct stretch *stretch, int rank) {
    uint64_t count = stretch->now[rank].micro_batches - stretch->before[rank].micro_batches;
    return count > 0 ? busy(stretch, rank) / (double)count : 0;
}

static struct slowness find_slow_rank(const struct stretch *stretch) {
    struct slowness found = {.phase = PHASE_COMPUTE};
    for (int rank = 1; rank < stretch->workers; rank++)
        if (time_each(stretch, rank) > time_each(stretch, found.rank))
            found.rank = rank;
    double peers = 0, each = 0, waited = 0, most = 0;
    for (int rank = 0; rank < stretch->workers; rank++) {
        if (rank == found.rank || time_each(stretch, rank) == 0)
            continue;
        peers++;
        each += time_each(stretch, rank);
        waited += spent(stretch, rank, PHASE_WAITING);
    }
    if (peers == 0 || busy(stretch, found.rank) <= stretch->elapsed / 2)
        return found;
    for (size_t i = 0; i < COUNT_OF(own_phases); i++) {
        double excess =
            spent(stretch, found.rank, own_phases[i]) - mean_spent(stretch, own_phases[i]);
        found.phase = excess > most ? own_phases[i] : found.phase;
        most = excess > most ? excess : most;
    }
    found.ratio = time_each(stretch, found.rank) / (each / peers);
    found.share = waited / peers / stretch->elapsed;
    found.kind = found.ratio >= MUCH_SLOWER && found.share > 0.5 ? SLOW_RANK : NOT_SLOW;
    return found;
}

static struct slowness find_slow_data(const struct stretch *stretch) {
    double share = mean_spent(stretch, PHASE_DATA) / stretch->elapsed;
    return (struct slowness){share > 0.5 ? SLOW_DATA : NOT_SLOW, longest_in(stretch, PHASE_DATA),
                             PHASE_DATA, .share = share};
}

static struct slowness find_slowing(struct pace *pace, const struct stretch *stretch) {
    double steps = (double)(stretch->now->steps_here - stretch->before->steps_here), most = 0;
    double step = (stretch->elapsed - mean_spent(stretch, PHASE_CHECKPOINT) -
                   mean_spent(stretch, PHASE_EVALUATION)) /
                  steps;
    bool is_best = pace->best_step <= 0 || step < pace->best_step;
    pace->best_step = is_best ? step : pace->best_step;
    struct slowness found = {
        .phase = PHASE_WAITING, .ratio = step / pace->best_step, .step_ns = (int64_t)step};
    for (size_t i = 0; i < COUNT_OF(step_phases); i++) {
        enum phase phase = step_phases[i];
        double each = spent(stretch, longest_in(stretch, phase), phase) / steps;
        pace->best[phase] = is_best ? each : pace->best[phase];
        found.phase = each - pace->best[phase] > most ? phase : found.phase;
        most = found.phase == phase ? each - pace->best[phase] : most;
    }
    found.rank = longest_in(stretch, found.phase);
    /* One slow stretch may be a neighbour's burst of work. */
    pace->slow_stretches = found.ratio >= MUCH_SLOWER ? pace->slow_stretches + 1 : 0;
    found.kind = pace->slow_stretches >= 2 ? SLOWED : NOT_SLOW;
    return found;
}

struct slowness pace_review(struct pace *pace, const struct sample *before,
                            const struct sample *now, int workers, int64_t elapsed_ns) {
    struct stretch stretch = {before, now, workers, (double)elapsed_ns};
    const struct slowness found[] = {find_slow_rank(&stretch), find_slow_data(&stretch),
                                     find_slowing(pace, &stretch)};
    for (size_t i = 0; i < COUNT_OF(found); i++) {
        if (found[i].kind == NOT_SLOW || pace->told[found[i].kind])
            continue;
        pace->told[found[i].kind] = true;
        return found[i];
    }
    return (struct slowness){.kind = NOT_SLOW};
}
