/* A survivor's part when another worker has failed. It stops writing, offers the last step that it
 * finished, and waits: the launcher has one worker with the highest step write it, then lets all
 * go. In a sharded run it writes its shards before it offers. State is offered only if it is
 * certainly that of a finished step. */
#include <inttypes.h>

#include "runtime/api/run.h"
#include "runtime/api/wording.h"

void run_mark_state(accel_run *run) {
    for (size_t i = 0; i < run->registry.count; i++)
        if (tensor_is_on_host(run->registry.tensors[i])) /* looking would stall a GPU */
            run->registry.tensors[i]->mark = tensor_probe(run->registry.tensors[i]);
}

bool run_state_is_unchanged(const accel_run *run, bool has_computed, struct fault *why_not) {
    for (size_t i = 0; i < run->registry.count; i++) {
        const accel_tensor *tensor = run->registry.tensors[i];
        if (has_computed && tensor_depends_on_dealing(tensor)) {
            fault_set(why_not, "\"%s\" %s", tensor->name, tensor_dependence(tensor));
            return false;
        }
        if (tensor_is_on_host(tensor) && tensor->mark != tensor_probe(tensor)) {
            fault_set(
                why_not,
                "\"%s\" has changed since accel_next_step; change state only after accel_sync",
                tensor->name);
            return false;
        }
    }
    return true;
}

static bool can_rescue(const accel_run *run, struct fault *why_not) {
    why_not->text[0] = '\0';
    if (run->checks.is_tainted) {
        fault_set(why_not, "a wrong value may have reached every worker through the gradients");
        return false;
    }
    bool has_news =
        run->link.briefing ||
        (run->state == RUN_IN_HOOKS ? !run->hooks_due : page_get(run->link.page->steps_here) > 0);
    if (run->state & (RUN_OPENED | RUN_ENDED) || !has_news)
        return false;
    if (registry_is_sharded(&run->registry) && !run->saver.snapshots.shares_storage) {
        fault_set(why_not,
                  "the optimizer is sharded over machines that do not share the run folder");
        return false;
    }
    if (run->step.owes_update) {
        fault_set(why_not, "the failure came during the sharded update, when no worker has all of "
                           "the new weights");
        return false;
    }
    if (run->state == RUN_UPDATING) {
        fault_set(why_not, "the failure came during a collective call between accel_sync and "
                           "accel_next_step, when an update may be half applied");
        return false;
    }
    return run_state_is_unchanged(run, true, why_not) &&
           (!run->gpu || run->gpu->ops->wait(run->gpu, why_not) == 0);
}

static bool program_would_serialise(const accel_run *run) {
    const void *data = NULL;
    uint64_t bytes = 0;
    for (size_t i = 0; i < run->registry.count; i++) {
        const accel_tensor *tensor = run->registry.tensors[i];
        if (tensor_is_opaque(tensor) && !tensor->opaque.save(tensor->opaque.context, &data, &bytes))
            return false;
    }
    return true;
}

int run_check_abort(accel_run *run) {
    if (link_aborted(&run->link))
        return run_settle(run, fail_aborted(&run->fault));
    if (atomic_load(&run->link.board->hurry) && run_service(run) == SERVICE_FULL &&
        can_rescue(run, &run->fault) && program_would_serialise(run))
        return run_settle(run, fail_as(ACCEL_ERROR_PEER, &run->fault,
                                       "the step was given up, to stop within the grace time"));
    return 0;
}

static void rescue_without_launcher(accel_run *run, bool able, struct fault *fault) {
    if (able && run_save_alone(run, fault) == 0)
        link_say(&run->link, "saved step %" PRIu64 ", %s", run->cursor.step,
                 run->state == RUN_IN_HOOKS ? "whose hooks will run again"
                                            : "the last one finished");
    else if (fault->text[0])
        link_say(&run->link, "no rescue, because %s", fault->text);
}

static void take_part_in_rescue(accel_run *run) {
    gradients_stop(run->group.gradients);
    group_abort(&run->group);
    saver_stop(&run->saver);
    journal_stop(&run->journal);
    if (run_service(run) != SERVICE_FULL)
        return;
    struct fault fault;
    if (run->checks.is_tainted)
        link_report(&run->link, LINK_TAINTED, run->checks.has_failed_audit,
                    run->checks.shared.last_audit, NULL);
    bool able = can_rescue(run, &fault);
    /* Only the program can tell whether it has changed a GPU's tensors since the step's end. */
    if (able && (!run->gpu || program_would_serialise(run)))
        able = run_report_digests(run, &fault) == 0;
    if (able && registry_is_sharded(&run->registry)) {
        able = program_would_serialise(run);
        if (!able)
            fault_set(&fault, "the program could not serialise its state");
        able = able && run_leave_shards(run, &fault) == 0;
    }
    reword(&fault);
    if (run->link.fd < 0) {
        rescue_without_launcher(run, able, &fault);
        return;
    }
    link_report(&run->link, LINK_OFFER, able, run->cursor.step, fault.text);
    while (link_await_command(&run->link) == LINK_RESCUE) {
        bool saved = run_save_alone(run, &fault) == 0;
        if (saved && run->missed_hooks)
            link_say(&run->link,
                     "a rank had not reached the hooks of step %" PRIu64
                     ", so what the program does between the update and the hooks may be lost",
                     run->cursor.step);
        link_report(&run->link, LINK_RESCUED, saved, run->cursor.step, saved ? NULL : fault.text);
    }
}

int run_settle(accel_run *run, int result) {
    run_record(run, result);
    /* The launcher would otherwise go on waiting for this worker to regroup. */
    if (result == ACCEL_ERROR_PEER && run->link.page && link_regroups(&run->link) &&
        !run->recovery.has_given_up)
        run_give_up_because(run, "%s",
                            run->recovery.obstacle ? run->recovery.obstacle
                                                   : "the loss cut short what cannot be repeated");
    /* These errors cast no doubt on the state of the last finished step. */
    if ((result == ACCEL_ERROR_PEER || result == ACCEL_ERROR_HARDWARE ||
         result == ACCEL_ERROR_NOT_FINITE) &&
        run->link.page)
        take_part_in_rescue(run);
    return result;
}

void accel_abandon(accel_run *run) {
    if (!run || run->result < 0 || run->state & (RUN_OPENED | RUN_ENDED))
        return;
    /* Not reported as the cause: the program has its own reason, and may be retried. */
    run->result = fail_as(ACCEL_ERROR_USAGE, &run->fault, "the program has abandoned the run");
    take_part_in_rescue(run);
}
