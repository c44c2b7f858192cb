#include "launcher/coordinator/checkup.h"

#include <string.h>

#include "launcher/coordinator/speech.h"
#include "launcher/coordinator/timings.h"
#include "launcher/policy/recovery.h"

/* A machine that has been quiet this long may be why the job stands still. */
#define QUIET_NS NS_PER_S
enum { TICKS_BEFORE_REPORT = 2, TICKS_BEFORE_NOTICE = 2 * TICKS_PER_S };

struct checkup {
    struct meter meter;
    int64_t longest_start_ns; /* from an attempt's start to its first step */

    /* The attempt: */
    struct machine {
        bool excused;
        uint64_t output_bytes;
    } * machines;                /* per place */
    int64_t mpi_absent_since_ns; /* or 0 */
    int ticks_failing;
    int64_t losses; /* as of the last tick, like the next */
    const struct sample *lead;
};

void checkup_open(struct coordinator *coordinator) {
    coordinator->checkup = allocate(1, sizeof *coordinator->checkup);
    coordinator->checkup->meter = (struct meter){
        .began_ns = coordinator_now(coordinator),
        .is_shown = settings_word(coordinator->settings, LAUNCH_PROGRESS) != WORD_OFF};
}

void checkup_close(struct coordinator *coordinator) {
    free(coordinator->checkup->machines);
    free(coordinator->checkup);
}

const struct meter *checkup_meter(const struct coordinator *coordinator) {
    return &coordinator->checkup->meter;
}

void checkup_begin_attempt(struct coordinator *coordinator) {
    struct checkup *checkup = coordinator->checkup;
    struct outcome *attempt = &coordinator->attempt;
    struct health_policy policy = health_policy_of(coordinator->settings, attempt->world);
    if (attempt->supervisor->restarts.best_step > 0)
        policy.restart_timeout_ns = DEFAULT_HANG_TIMEOUT_NS + 2 * checkup->longest_start_ns;
    health_init(&attempt->health, policy, coordinator_now(coordinator));
    free(checkup->machines);
    checkup->machines = allocate((size_t)attempt->places, sizeof *checkup->machines);
    checkup->meter.speed = (struct speed){0};
    checkup->mpi_absent_since_ns = 0;
    checkup->ticks_failing = 0;
    checkup->losses = 0;
    checkup->lead = attempt->samples;
}

/* A sample that is marked stays so until the rank's next, which may be a tick after it is a member.
 */
static void mark_absent(struct outcome *attempt) {
    for (int rank = 0; attempt->supervisor->recovery.losses > 0 && rank < attempt->world; rank++)
        if (recovery_is_away(&attempt->supervisor->ranks[rank]))
            attempt->samples[rank].presence = RANK_ABSENT;
}

void checkup_begin_replacement(struct coordinator *coordinator, int rank) {
    mark_absent(&coordinator->attempt);
    coordinator->attempt.workers[rank].start =
        (struct start_watch){.longest_start_ns = coordinator->checkup->longest_start_ns,
                             .progress_at_ns = coordinator_now(coordinator)};
}

void checkup_forgive(struct coordinator *coordinator) {
    struct outcome *attempt = &coordinator->attempt;
    health_forgive(&attempt->health, coordinator_now(coordinator));
    for (int rank = 0; rank < attempt->world; rank++)
        attempt->workers[rank].start.progress_at_ns = coordinator_now(coordinator);
}

static void report_new_stops(struct coordinator *coordinator) {
    struct outcome *attempt = &coordinator->attempt;
    for (int rank = 0; rank < attempt->world; rank++) {
        struct buffer words = {0};
        if (!attempt->samples[rank].stopped)
            attempt->workers[rank].ticks_stopped = 0;
        else if (++attempt->workers[rank].ticks_stopped == TICKS_BEFORE_REPORT)
            say_report(coordinator, report_stopped(attempt, rank, &words), &words);
    }
}

static void handle(struct coordinator *coordinator, enum event_kind kind, int rank) {
    membership_handle(&coordinator->membership, (struct event){.kind = kind, .rank = rank},
                      coordinator_now(coordinator));
}

static void blame_each(struct coordinator *coordinator, enum event_kind kind) {
    for (int rank = 0; rank < coordinator->attempt.world; rank++)
        if (coordinator->attempt.health.blamed[rank])
            handle(coordinator, kind, rank);
}

static struct observation observe(const struct coordinator *coordinator) {
    const struct membership *membership = &coordinator->membership;
    struct observation observation = {.samples = coordinator->attempt.samples,
                                      .now = coordinator_now(coordinator)};
    for (int place = 0; place < coordinator->attempt.places; place++) {
        int member = membership->roster.order[place];
        const struct machine *machine = &coordinator->checkup->machines[place];
        bool is_quiet =
            place > 0 && observation.now - membership->states[member].heard_ns > QUIET_NS;
        observation.output_bytes += machine->output_bytes;
        observation.excused |=
            membership->roster.members[member].present && (machine->excused || is_quiet);
    }
    return observation;
}

static void declare_hang(struct coordinator *coordinator, const struct finding *finding) {
    struct outcome *attempt = &coordinator->attempt;
    buffer_truncate(&attempt->hang, 0);
    report_finding(attempt, finding, &attempt->hang);
    say(coordinator, NULL, "hang: %s%s (supervisor.hang_timeout is %s)",
        buffer_text(&attempt->hang),
        attempt->supervisor->recovery.is_wanted ? "" : "; ending the attempt",
        duration_text(finding->timeout_ns).text);
    blame_each(coordinator, EVENT_HUNG);
}

static void judge_replacements(struct coordinator *coordinator,
                               const struct observation *observation) {
    struct outcome *attempt = &coordinator->attempt;
    for (int rank = 0; rank < attempt->world && supervisor_is_calm(attempt->supervisor); rank++) {
        if (attempt->supervisor->ranks[rank].history.absence != ABSENT_STARTING)
            continue;
        struct finding finding = health_observe_replacement(
            &attempt->health, &attempt->workers[rank].start, observation, rank);
        if (finding.kind != FOUND_HANG)
            continue;
        for (int other = 0; other < attempt->world; other++) {
            attempt->health.blamed[other] = other == rank;
            attempt->health.waiting[other] = attempt->supervisor->ranks[other].awaits;
        }
        declare_hang(coordinator, &finding);
    }
}

static void judge_health(struct coordinator *coordinator, const struct observation *observation) {
    struct outcome *attempt = &coordinator->attempt;
    /* A rank that has closed its run may go on with other work, and then only its output tells. */
    for (int rank = 0; !attempt->supervisor->linked && rank < attempt->world; rank++)
        if (attempt->samples[rank].presence == RANK_GONE && !attempt->workers[rank].facts.exited)
            attempt->samples[rank].presence = RANK_UNLINKED;
    report_new_stops(coordinator);

    struct finding finding = health_observe(&attempt->health, observation);
    int64_t start_ns = observation->now - attempt->supervisor->started_ns;
    if (attempt->health.first_step_at_ns == observation->now &&
        start_ns > coordinator->checkup->longest_start_ns)
        coordinator->checkup->longest_start_ns = start_ns;
    if (outcome_lead(attempt)->stage == STAGE_ENDED)
        handle(coordinator, EVENT_LOOP_ENDED, 0);
    if (finding.kind == FOUND_HANG) {
        declare_hang(coordinator, &finding);
    } else if (finding.kind == FOUND_ABANDONMENT) {
        blame_each(coordinator, EVENT_ABANDONED);
    } else {
        struct buffer words = {0};
        say_report(coordinator, report_finding(attempt, &finding, &words), &words);
    }
}

/* MPI itself waits for ever: for a rank that never calls MPI_Init, and for a connection that cannot
 * be made. So after cluster.join_timeout the attempt ends as it does for a hang. */
static void judge_mpi_start(struct coordinator *coordinator, bool excused) {
    struct outcome *attempt = &coordinator->attempt;
    int waiting = 0, absent = 0, overdue = 0, gone = -1;
    for (int rank = 0; rank < attempt->world; rank++) {
        const struct worker_facts *facts = &attempt->workers[rank].facts;
        waiting += facts->in_mpi && !facts->exited;
        absent += !facts->began_mpi;
        overdue += facts->mpi_overdue;
        gone = gone < 0 && facts->exited && !facts->began_mpi ? rank : gone;
    }
    bool awaited = attempt->plan->wants_mpi && waiting > 0 && absent > 0;
    if (awaited && gone >= 0) {
        say(coordinator, "warning", "rank %d exited without MPI_Init", gone);
        handle(coordinator, EVENT_ABANDONED, gone);
        return;
    }
    if (!has_waited(awaited && !excused, &coordinator->checkup->mpi_absent_since_ns,
                    coordinator->membership.policy.join_timeout_ns, coordinator_now(coordinator)) &&
        (overdue == 0 || excused))
        return;
    for (int rank = 0; rank < attempt->world; rank++) {
        const struct worker_facts *facts = &attempt->workers[rank].facts;
        attempt->health.blamed[rank] = awaited ? !facts->began_mpi : facts->mpi_overdue;
    }
    report_mpi_overdue(attempt, awaited, &attempt->hang);
    say(coordinator, NULL, "%s", buffer_text(&attempt->hang));
    blame_each(coordinator, EVENT_HUNG);
}

static void judge(struct coordinator *coordinator) {
    struct outcome *attempt = &coordinator->attempt;
    struct checkup *checkup = coordinator->checkup;
    struct observation observation = observe(coordinator);
    /* After a loss the survivors begin their step again, so the time before it does not count. */
    if (recovery_all_members_await(attempt->supervisor) ||
        checkup->losses != attempt->supervisor->recovery.losses)
        health_forgive(&attempt->health, observation.now);
    checkup->losses = attempt->supervisor->recovery.losses;
    judge_health(coordinator, &observation);
    judge_replacements(coordinator, &observation);
    if (supervisor_is_calm(attempt->supervisor))
        judge_mpi_start(coordinator, observation.excused);
    timings_tick(coordinator);
    if (checkup->lead != outcome_lead(attempt)) /* Each rank counts its own samples. */
        checkup->meter.speed = (struct speed){0};
    checkup->lead = outcome_lead(attempt);
    meter_tick(&checkup->meter, checkup->lead, checkup->machines[0].excused,
               coordinator->setup.services->console, observation.now);
}

bool checkup_take_samples(struct coordinator *coordinator, int number,
                          const struct message *report) {
    const struct member *member = &coordinator->membership.roster.members[number];
    struct outcome *attempt = &coordinator->attempt;
    if (report->size != (size_t)member->workers * sizeof(struct sample))
        return false;
    memcpy(attempt->samples + member->first_rank, report->data, report->size);
    coordinator->checkup->machines[member->place] =
        (struct machine){report->body.sampling.excused, report->body.sampling.output_bytes};
    mark_absent(attempt);
    if (attempt->samples[0].has_own_state && attempt->samples[0].stage != STAGE_OPENED)
        membership_pin(&coordinator->membership);
    if (number == 0 && report->body.sampling.when == SAMPLED_ON_TICK &&
        supervisor_is_calm(attempt->supervisor))
        judge(coordinator);
    return true;
}

void checkup_tick(struct coordinator *coordinator) {
    const struct outcome *attempt = &coordinator->attempt;
    const struct supervisor *supervisor = attempt->supervisor;
    struct buffer words = {0};
    if (attempt->world > 0 && supervisor->rescue >= AWAITING_OFFERS &&
        supervisor->cause.rank >= 0 && !attempt->lost_node &&
        !supervisor->recovery.cause_is_reported &&
        ++coordinator->checkup->ticks_failing == TICKS_BEFORE_NOTICE)
        say_report(coordinator, report_slow_ending(attempt, &words), &words);
}
