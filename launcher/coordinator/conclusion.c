#include "launcher/coordinator/conclusion.h"

#include "launcher/coordinator/inspection.h"
#include "launcher/coordinator/lease_file.h"
#include "launcher/coordinator/speech.h"
#include "launcher/plan/starter.h"
#include "runtime/store/fence.h"

/* The calls to Slurm have shorter limits of their own, so these are for a disk that has stalled. */
#define PATIENCE_NS (120 * NS_PER_S)
#define PATIENCE_AFTER_STOP_NS (10 * NS_PER_S)
#define PATIENCE_AFTER_SIGNAL_NS (2 * NS_PER_S)

enum slurm_request { NO_REQUEST, REQUEUE_FOR_WARNING, REQUEUE_FOR_NODE, CANCEL };

struct task {
    struct errand errand;
    const struct plan *plan;
    struct office *office;
    struct console *console;
    struct lease lease;
    bool is_outbid;
    bool inspects, has_doubts;
    struct allocation allocation;
    enum slurm_request request;
    struct buffer avoid;
    int status, result;
    struct fault fault;
};

struct conclusion {
    struct task *step;
    struct task *request; /* to Slurm, which waits for the hooks since it would end them */
    int64_t step_due_ns;
    int status;
    bool has_spoken;
};

static struct task *make_task(struct coordinator *coordinator, void (*work)(struct errand *),
                              void (*done)(struct errand *)) {
    struct task *task = allocate(1, sizeof *task);
    *task = (struct task){.errand = {.work = work, .done = done, .owner = coordinator},
                          .plan = coordinator->setup.plan,
                          .office = office_keep(coordinator->office),
                          .console = coordinator->setup.services->console,
                          .has_doubts = coordinator->setup.is_successor,
                          .status = coordinator->conclusion->status};
    return task;
}

static void free_task(struct errand *errand) {
    struct task *task = (struct task *)errand;
    office_release(task->office, task->console);
    buffer_free(&task->avoid);
    free(task);
}

void conclusion_open(struct coordinator *coordinator) {
    coordinator->conclusion = allocate(1, sizeof *coordinator->conclusion);
}

void conclusion_close(struct coordinator *coordinator) {
    errand_abandon((struct errand *)coordinator->conclusion->step);
    free(coordinator->conclusion);
}

struct lease conclusion_describe_lease(struct coordinator *coordinator, enum lease_state state) {
    const struct run_state *run = &coordinator->run;
    const struct sample *first = outcome_lead(&coordinator->attempt);
    coordinator->office->lease.beat++;
    struct lease lease = coordinator->office->lease;
    lease.state = state;
    lease.legacy = membership_legacy(&coordinator->membership);
    lease.legacy.folder_moved = run->folder_moved;
    lease.legacy.saved_step = run->has_checkpoint ? (int64_t)run->saved_step : -1;
    if (first && first->steps_here > 0)
        lease.legacy.highest_step = max_u64(lease.legacy.highest_step, first->step);
    return lease;
}

static struct verdict describe_verdict(const struct coordinator *coordinator) {
    const struct run_state *run = &coordinator->run;
    return (struct verdict){.status = coordinator->conclusion->status,
                            .is_resumable = run->has_checkpoint && !run->finished &&
                                            !run->refused && !run->folder_removed,
                            .uses_runtime = run->uses_runtime,
                            .folder_moved = run->folder_moved,
                            .folder_removed = run->folder_removed,
                            .saved_step = run->saved_step,
                            .is_in_doubt = checkpoint_is_in_doubt(run)};
}

static void run_step(struct coordinator *coordinator, struct task *task) {
    bool is_brief = coordinator->membership.supervisor.stop_signal && !task->inspects &&
                    task->request == NO_REQUEST;
    coordinator->conclusion->step = task;
    coordinator->conclusion->step_due_ns =
        coordinator_now(coordinator) + (is_brief ? PATIENCE_AFTER_STOP_NS : PATIENCE_NS);
    errand_run(coordinator->setup.services->errands, &task->errand);
}

static void let_go(struct coordinator *coordinator) {
    struct message verdict = {.kind = COMMAND_VERDICT,
                              .body.verdict = describe_verdict(coordinator)};
    command_others(coordinator, verdict);
    leave_office(coordinator, verdict);
}

static void tell_slurm(struct errand *errand) {
    struct task *task = (struct task *)errand;
    const char *job = task->plan->placement.slurm.job;
    if (task->request == REQUEUE_FOR_NODE)
        allocation_count_requeue(task->plan, task->office->folder.fd);
    if (task->request == CANCEL)
        task->result = scontrol_cancel(job, &task->fault);
    else if (task->request != NO_REQUEST)
        task->result = scontrol_requeue(job, buffer_text(&task->avoid), &task->fault);
    if (task->result < 0 && task->request != CANCEL && task->allocation.has_lost_script)
        scontrol_cancel(job, &(struct fault){0});
    allocation_tell_verdict(task->status);
}

static void on_slurm_told(struct errand *errand) {
    const struct task *task = (struct task *)errand;
    struct coordinator *coordinator = errand->owner;
    if (coordinator) {
        coordinator->conclusion->step = NULL;
        if (task->result != 0)
            say(coordinator, "warning", "%s%s", task->fault.text,
                task->result < 0 && task->request != CANCEL ? "; submit the job again" : "");
        let_go(coordinator);
    }
    free_task(errand);
}

static void list_nodes_to_avoid(const struct coordinator *coordinator, struct buffer *out) {
    const struct membership *membership = &coordinator->membership;
    const struct roster *roster = &membership->roster;
    bool *sound = allocate((size_t)roster->most, sizeof *sound);
    for (int rank = 0; rank < roster->most; rank++)
        sound[rank] =
            roster->claims[rank] >= 0 &&
            !membership_grievance(membership, roster->claims[rank], coordinator_now(coordinator));
    allocation_list_unsound(sound, roster->most, out);
    free(sound);
}

static enum slurm_request choose_requeue(struct coordinator *coordinator,
                                         const struct allocation *allocation) {
    const struct supervisor *supervisor = &coordinator->membership.supervisor;
    const char *job = coordinator->setup.plan->placement.slurm.job;
    bool for_warning = supervisor->paused && supervisor->warned &&
                       coordinator->conclusion->status == EXIT_PREEMPTED;
    bool for_node = coordinator->membership.lacks_node && allocation->job.can_requeue;
    if (settings_word(coordinator->settings, SLURM_REQUEUE) == WORD_OFF ||
        !(for_warning || for_node))
        return NO_REQUEST;
    if (coordinator->run.folder_moved)
        say(coordinator, "warning",
            "not requeueing Slurm job %s, which would not find the run folder and so begin again; "
            "submit it with --run-dir %s",
            job, coordinator->run.folder.text);
    else if (!for_warning && !allocation_can_requeue(allocation, coordinator->setup.plan))
        say(coordinator, "warning", "not requeueing Slurm job %s, since %s is used up", job,
            settings_cite(coordinator->settings, SLURM_MAX_REQUEUES).text);
    else
        return for_warning ? REQUEUE_FOR_WARNING : REQUEUE_FOR_NODE;
    return NO_REQUEST;
}

/* Each request is said before it is made, since Slurm then ends the srun that carries our words. */
static void speak(struct coordinator *coordinator, struct allocation allocation) {
    const struct plan *plan = coordinator->setup.plan;
    struct verdict verdict = describe_verdict(coordinator);
    struct buffer words = {0};
    coordinator->conclusion->has_spoken = true;
    report_verdict(plan, &verdict, coordinator->run.folder.text, &words);
    if (words.size > 0)
        console_say(coordinator->setup.services->console, "%s", words.data);
    buffer_free(&words);
    enum slurm_request request = choose_requeue(coordinator, &allocation);
    record(coordinator, "verdict",
           json_pack("{si sI so*}", "status", verdict.status, "restarts",
                     (json_int_t)coordinator->membership.supervisor.restarts.used, "requeue",
                     request == NO_REQUEST ? NULL : json_true()));
    if (request == NO_REQUEST && !allocation.has_lost_script && !getenv(DELEGATED_VARIABLE)) {
        let_go(coordinator);
        return;
    }
    struct task *task = make_task(coordinator, tell_slurm, on_slurm_told);
    task->allocation = allocation;
    task->request = request == NO_REQUEST && allocation.has_lost_script ? CANCEL : request;
    if (request == REQUEUE_FOR_NODE)
        list_nodes_to_avoid(coordinator, &task->avoid);
    if (task->request == CANCEL)
        say(coordinator, "note", "cancelling Slurm job %s, since no batch script is left to end it",
            plan->placement.slurm.job);
    else if (request != NO_REQUEST)
        say(coordinator, "note", "requeueing Slurm job %s%s%s", plan->placement.slurm.job,
            task->avoid.size > 0 ? ", away from " : "", buffer_text(&task->avoid));
    hooks_finish(coordinator->setup.hooks);
    if (task->request == NO_REQUEST || hooks_are_idle(coordinator->setup.hooks))
        run_step(coordinator, task);
    else
        coordinator->conclusion->request = task;
}

static void end_term(struct errand *errand) {
    struct task *task = (struct task *)errand;
    const struct run_folder *folder = &task->office->folder;
    struct path now;
    if (task->lease.term > 0) {
        task->is_outbid = !lease_end(folder->fd, task->lease);
        if (!task->is_outbid && run_folder_locate(folder, &now, &task->fault) == 0)
            fence_end_term(now.text, task->lease.term);
    }
    if (task->inspects && !task->is_outbid)
        task->allocation = allocation_inspect(task->plan, folder->fd, task->has_doubts, true);
}

static void on_term_ended(struct errand *errand) {
    const struct task *task = (struct task *)errand;
    struct coordinator *coordinator = errand->owner;
    if (coordinator) {
        coordinator->conclusion->step = NULL;
        if (task->is_outbid)
            leave_office(coordinator, (struct message){.kind = COMMAND_DEPOSED});
        else
            speak(coordinator, task->allocation);
    }
    free_task(errand);
}

void conclusion_begin(struct coordinator *coordinator, int status) {
    bool has_lease = coordinator->office->is_open && coordinator->office->lease.term > 0;
    bool inspects = allocation_is_spread(coordinator->setup.plan) &&
                    (coordinator->membership.lacks_node || coordinator->setup.is_successor);
    coordinator->conclusion->status = status;
    if (!has_lease && !inspects) {
        speak(coordinator, (struct allocation){0});
        return;
    }
    struct task *task = make_task(coordinator, end_term, on_term_ended);
    task->inspects = inspects;
    if (has_lease)
        task->lease = conclusion_describe_lease(coordinator, LEASE_ENDED);
    task->lease.status = status;
    run_step(coordinator, task);
}

static void write_resignation(struct errand *errand) {
    const struct task *task = (struct task *)errand;
    lease_renew(task->office->folder.fd, &task->lease, false);
}

void conclusion_resign(struct coordinator *coordinator, bool is_dropped) {
    struct task *task = make_task(coordinator, write_resignation, free_task);
    task->lease = conclusion_describe_lease(coordinator, LEASE_RESIGNED);
    errand_run(coordinator->setup.services->errands, &task->errand);
    leave_office(coordinator, is_dropped ? (struct message){.kind = COMMAND_VERDICT,
                                                            .body.verdict.status = EXIT_FAILURE}
                                         : (struct message){.kind = COMMAND_DEPOSED});
}

void conclusion_tick(struct coordinator *coordinator) {
    struct conclusion *conclusion = coordinator->conclusion;
    int64_t now = coordinator_now(coordinator);
    if (conclusion->request && hooks_are_idle(coordinator->setup.hooks)) {
        run_step(coordinator, conclusion->request);
        conclusion->request = NULL;
    }
    if (!conclusion->step || now < conclusion->step_due_ns)
        return;
    errand_abandon(&conclusion->step->errand);
    conclusion->step = NULL;
    say(coordinator, "warning",
        "the disk or Slurm does not answer, so the job ends without waiting for it");
    if (conclusion->has_spoken)
        let_go(coordinator);
    else
        speak(coordinator, inspection_findings(coordinator));
}

void conclusion_hurry(struct coordinator *coordinator) {
    struct conclusion *conclusion = coordinator->conclusion;
    int64_t due_ns = coordinator_now(coordinator) + PATIENCE_AFTER_SIGNAL_NS;
    /* A request to Slurm brings a TERM of its own, and has more to do after that. */
    if (conclusion->step && conclusion->step->request == NO_REQUEST &&
        due_ns < conclusion->step_due_ns)
        conclusion->step_due_ns = due_ns;
}
