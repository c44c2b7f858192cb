/* Audits. A worker that computes wrongly spoils every replica alike, so only computing something
 * twice can show it.
 *
 * In a step with an audit, every member begins with the step's first micro-batch. That takes no
 * longer than if one did, since all wait for the slowest; it checks each of them, and the third
 * opinion is already there. Only the first member's result goes into the sum. */
#include <inttypes.h>

#include "config/base/majority.h"
#include "runtime/api/run.h"
#include "runtime/store/checksum.h"

static uint64_t steps_between_audits(const accel_run *run) {
    return topology_workers(&run->step.dealt.topology) > 1
               ? settings_count(&run->settings, TRAINING_AUDIT_EVERY)
               : 0;
}

int run_check_audits(accel_run *run) {
    if (settings_count(&run->settings, TRAINING_AUDIT_EVERY) == 0)
        return 0;
    struct citation setting = settings_cite(&run->settings, TRAINING_AUDIT_EVERY);
    if (run_service(run) != SERVICE_FULL)
        return fail_as(ACCEL_ERROR_SETTINGS, &run->fault,
                       "%s, but the script's loaders deal the batches, so none can be computed "
                       "twice",
                       setting.text);
    for (size_t i = 0; i < run->registry.count; i++) {
        const accel_tensor *tensor = run->registry.tensors[i];
        if (tensor_depends_on_dealing(tensor))
            return fail_as(ACCEL_ERROR_SETTINGS, &run->fault,
                           "%s, but \"%s\" %s, so two workers need not get the same from one "
                           "micro-batch",
                           setting.text, tensor->name, tensor_dependence(tensor));
    }
    if (run->link.workers == 1 && run->link.attempt == 0)
        link_say(&run->link, "%s does nothing on one worker", setting.text);
    return 0;
}

bool run_is_audited(const accel_run *run) {
    return run->link.workers > 1 && settings_count(&run->settings, TRAINING_AUDIT_EVERY) > 0;
}

bool run_audits(const accel_run *run, uint64_t step) {
    uint64_t every = steps_between_audits(run);
    return every > 0 && step % every == 0 && step_ranges_run_from(&run->recipe.skipped, step) == 0;
}

bool run_repeats_first_batch(const accel_run *run, uint64_t step) {
    return run->step.dealt.index > 0 && run_audits(run, step);
}

uint64_t run_steps_until_audit(const accel_run *run, uint64_t step) {
    uint64_t every = steps_between_audits(run);
    return every > 0 ? every - 1 - step % every : UINT64_MAX;
}

uint64_t run_audit_opinion(const accel_run *run) {
    return XXH3_64bits_withSeed(run->step.leaves, sizeof *run->step.leaves,
                                run->step.audited_gradient);
}

static int convict(accel_run *run, bool is_at_fault, size_t agreeing) {
    uint64_t passed = run->checks.shared.last_audit;
    run->checks.has_failed_audit = true;
    if (run->recovery.present.index == 0)
        doubt_write(run->link.folder.fd, passed);
    fault_set(&run->fault,
              "the audit of step %" PRIu64 " has found rank %d at fault: its result for a "
              "micro-batch differs from that of %zu other ranks, which agree. Every step after "
              "%" PRIu64 " is in doubt",
              run->step.facts.number, run->link.rank, agreeing, passed);
    return run_go_back(run, is_at_fault);
}

static void go_on_undecided(accel_run *run, int rival) {
    const struct members *present = &run->recovery.present;
    run->checks.shared.audit_was_undecided = true;
    fault_set(&run->fault,
              "in the audit of step %" PRIu64 ", ranks %d and %d got different results for one "
              "micro-batch, and %s. One of them computes wrongly, or the pass does not repeat; "
              "accel-launch --verify shows the latter",
              run->step.facts.number, members_rank_at(present, 0), members_rank_at(present, rival),
              present->count == 2 ? "there is no third opinion" : "no majority agrees");
    run_suspect(run);
}

int run_judge_audit(accel_run *run, const uint64_t *opinions) {
    struct findings *shared = &run->checks.shared;
    size_t count = (size_t)run->recovery.present.count, rival = 0;
    uint64_t right = 0;
    size_t agreeing = majority_of(opinions, count, &right);
    if (agreeing == count && !*shared->suspicion)
        shared->last_audit = run->step.facts.number;
    /* In a program that does not repeat, most workers will sometimes agree by chance. */
    if (agreeing == count || shared->replicas_differ || shared->audit_was_undecided ||
        run_is_trial(run))
        return 0;
    /* A wrong weight is the likelier cause, and going back cures that. */
    run->checks.is_tainted = true;
    int result = run_compare_replicas(run);
    if (result == NOT_CONFIRMED)
        return run_give_up_because(run, "an audit had just failed");
    if (result < 0 || shared->replicas_differ)
        return result;
    if (agreeing > 0)
        return convict(run, opinions[run->recovery.present.index] != right, agreeing);
    while (opinions[rival] == opinions[0])
        rival++;
    run->checks.is_tainted = false;
    go_on_undecided(run, (int)rival);
    return 0;
}
