#include "launcher/coordinator/inspection.h"

#include "launcher/coordinator/speech.h"

#define INSPECT_EVERY_NS (60 * NS_PER_S)

struct inquiry {
    struct errand errand;
    const struct plan *plan;
    struct office *office;
    struct console *console;
    bool has_doubts;
    bool has_answer; /* from Slurm already, which is then spared the question while srun lives */
    struct allocation allocation;
};

struct inspection {
    struct errand *inquiry;
    struct allocation findings;
    int64_t next_ns;
    int64_t warn_at_ns; /* in Slurm's place, or NEVER */
};

static void inquire(struct errand *errand) {
    struct inquiry *inquiry = (struct inquiry *)errand;
    if (!inquiry->has_answer || allocation_has_lost_script(inquiry->plan))
        inquiry->allocation = allocation_inspect(inquiry->plan, inquiry->office->folder.fd,
                                                 inquiry->has_doubts, inquiry->has_doubts);
}

/* Slurm sends its warning of the time limit to the batch script, or through it. */
static void stand_in_for_script(struct coordinator *coordinator, int64_t left_ns) {
    if (!coordinator->has_no_console) {
        coordinator->has_no_console = true;
        command_all(coordinator, (struct message){.kind = COMMAND_MUTE});
        say(coordinator, "warning",
            "the batch script's machine is gone, and the job's output with it; the job goes on, "
            "and each rank's output is in the logs");
    }
    if (left_ns != NEVER && plan_warning_signal(coordinator->setup.plan))
        coordinator->inspection->warn_at_ns =
            coordinator_now(coordinator) + left_ns -
            ns_from_seconds(slurm_warning_lead_s(coordinator->settings));
}

static void take_findings(struct coordinator *coordinator, struct allocation findings) {
    struct inspection *inspection = coordinator->inspection;
    inspection->findings = findings;
    coordinator->membership.can_requeue =
        allocation_can_requeue(&findings, coordinator->setup.plan);
    if (findings.has_lost_script)
        stand_in_for_script(coordinator, findings.job.left_ns);
    /* The first coordinator dies with the script's machine, but a successor may outlive it. */
    if (!findings.job.is_running || (coordinator->setup.is_successor && !findings.has_lost_script))
        inspection->next_ns = coordinator_now(coordinator) + INSPECT_EVERY_NS;
}

static void on_inquired(struct errand *errand) {
    struct inquiry *inquiry = (struct inquiry *)errand;
    struct coordinator *coordinator = errand->owner;
    if (coordinator)
        coordinator->inspection->inquiry = NULL;
    if (coordinator && !coordinator_is_decided(coordinator))
        take_findings(coordinator, inquiry->allocation);
    office_release(inquiry->office, inquiry->console);
    free(inquiry);
}

void inspection_tick(struct coordinator *coordinator) {
    struct inspection *inspection = coordinator->inspection;
    int64_t now = coordinator_now(coordinator);
    if (now >= inspection->warn_at_ns) {
        inspection->warn_at_ns = NEVER;
        membership_handle(&coordinator->membership, (struct event){.kind = EVENT_WARNING}, now);
    }
    if (now < inspection->next_ns || coordinator_is_decided(coordinator))
        return;
    struct inquiry *inquiry = allocate(1, sizeof *inquiry);
    *inquiry =
        (struct inquiry){.errand = {.work = inquire, .done = on_inquired, .owner = coordinator},
                         .plan = coordinator->setup.plan,
                         .office = office_keep(coordinator->office),
                         .console = coordinator->setup.services->console,
                         .has_doubts = coordinator->setup.is_successor,
                         .has_answer = inspection->findings.job.is_running,
                         .allocation = inspection->findings};
    inspection->next_ns = NEVER;
    inspection->inquiry = &inquiry->errand;
    errand_run(coordinator->setup.services->errands, &inquiry->errand);
}

void inspection_open(struct coordinator *coordinator) {
    coordinator->inspection = allocate(1, sizeof *coordinator->inspection);
    coordinator->inspection->warn_at_ns = NEVER;
    coordinator->inspection->next_ns = allocation_is_spread(coordinator->setup.plan) ? 0 : NEVER;
    inspection_tick(coordinator);
}

void inspection_close(struct coordinator *coordinator) {
    errand_abandon(coordinator->inspection->inquiry);
    free(coordinator->inspection);
}

struct allocation inspection_findings(const struct coordinator *coordinator) {
    return coordinator->inspection->findings;
}
