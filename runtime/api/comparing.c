/* Comparing the replicas. One word from each member shows whether any differ, and only then do they
 * exchange a digest of every tensor, to find which and whose. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/api/managed.h"
#include "runtime/api/run.h"
#include "runtime/recovery/replicas.h"

_Static_assert(TENSOR_NAME_BYTES > (int)LONGEST_TENSOR_NAME, "a difference holds any name");

int run_begin_checks(accel_run *run, const struct manifest *saved, uint64_t doubt) {
    struct findings *shared = &run->checks.shared;
    if (saved)
        shared->last_audit = saved->is_audited ? saved->last_audit : saved->cursor.step;
    if (saved && saved->suspicion)
        snprintf(shared->suspicion, sizeof shared->suspicion, "%s",
                 json_string_value(saved->suspicion));
    else if (saved && saved->cursor.step > doubt)
        snprintf(shared->suspicion, sizeof shared->suspicion,
                 "a worker has failed an audit, and no checkpoint was from step %" PRIu64
                 " or before, when it was last known to be right",
                 doubt);
    if (run->link.rank == 0)
        shared->earlier = difference_read(run->link.folder.fd);
    return run->group.channel->ops->broadcast(run->group.channel, shared, sizeof *shared, 0,
                                              &run->fault);
}

/* A trial traces every rank's tensors, and so sees a difference for itself. */
static bool compares(const accel_run *run) {
    return run->recovery.present.count > 1 && !run->checks.shared.replicas_differ &&
           !run_is_trial(run);
}

/* The step whose outcome the state is. */
static uint64_t step_of_state(const accel_run *run) {
    return run->state == RUN_UPDATING ? run->step.next.step : run->cursor.step;
}

void run_suspect(accel_run *run) {
    struct findings *shared = &run->checks.shared;
    const char *sequel = "training goes on, but its checkpoints are marked as suspect, and any "
                         "last sound one is kept";
    if (run->state == RUN_ENDED)
        sequel = "rank 0's values are saved, and marked as suspect";
    else if (run_service(run) != SERVICE_FULL || *shared->suspicion)
        sequel = "training goes on";
    if (run->recovery.present.index == 0)
        link_warn(&run->link, WARNING_OF_ANY_KIND, "%s; %s", run->fault.text, sequel);
    if (!*shared->suspicion)
        snprintf(shared->suspicion, sizeof shared->suspicion, "%.511s", run->fault.text);
}

static struct buffer *prepare(accel_run *run) {
    return collective_prepare(&run->group.collective, (struct call){.kind = CALL_COMPARE});
}

/* Something is known to be wrong by now, and a lost worker may have been the one at fault. */
static int gather_from_same_members(accel_run *run) {
    uint32_t group = run->recovery.present.group;
    int result = run_gather(run);
    return result == 0 && run->recovery.present.group != group
               ? run_give_up_because(run, "a check had just failed")
               : result;
}

int run_go_back(accel_run *run, bool is_at_fault) {
    run->checks.is_tainted = true;
    prepare(run); /* Nobody may end the attempt before the evidence is written. */
    int result = gather_from_same_members(run);
    if (result < 0 || is_at_fault)
        return result < 0 ? result : ACCEL_ERROR_HARDWARE;
    /* The first to fail counts as the cause. */
    link_await_interruption(&run->link);
    return fail_aborted(&run->fault);
}

static int judge_own_copies(accel_run *run, struct judgement *own) {
    const struct members *present = &run->recovery.present;
    int result = replicas_digest_each(&run->checks.digester, run->gpu, &run->registry, &run->fault);
    if (result < 0)
        return result;
    replicas_list(&run->checks.digester, &run->registry, prepare(run));
    result = gather_from_same_members(run);
    if (result < 0)
        return result;
    struct replica_list *lists = calloc((size_t)present->count, sizeof *lists);
    for (int member = 0; lists && member < present->count; member++)
        lists[member].entries = run_gathered(run, member, &lists[member].bytes);
    result = lists ? replicas_judge(&run->registry, present, lists, own, &run->fault)
                   : fail_memory(&run->fault);
    free(lists);
    return result;
}

static int find_worst(accel_run *run, const struct judgement *own, struct judgement *worst) {
    buffer_append(prepare(run), own, sizeof *own);
    int result = gather_from_same_members(run);
    for (int member = 0; result == 0 && member < run->recovery.present.count; member++) {
        const struct judgement *theirs = run_gathered(run, member, NULL);
        if (theirs->standing > worst->standing)
            *worst = *theirs;
    }
    return result;
}

static void describe(accel_run *run, const struct judgement *judgement) {
    uint64_t step = step_of_state(run);
    if (judgement->standing == COPY_HAS_NO_MAJORITY)
        fault_set(&run->fault,
                  "after step %" PRIu64 ", \"%s\" differs between ranks %d and %d, and no majority "
                  "shows which is right",
                  step, judgement->tensor, judgement->rank, judgement->rival);
    else if (judgement->rival >= 0)
        fault_set(&run->fault,
                  "after step %" PRIu64 ", \"%s\" differs between its owners, ranks %d and %d; the "
                  "others have been sent their values, so either may be at fault",
                  step, judgement->tensor, judgement->rank, judgement->rival);
    else
        fault_set(&run->fault,
                  "after step %" PRIu64 ", rank %d's \"%s\" differs from that of %d other ranks, "
                  "which agree",
                  step, judgement->rank, judgement->tensor, judgement->agreeing);
}

/* A save by the clock may find it sooner than the first time did. But so may another fault of the
 * same card, so that counts only when it has happened twice. */
static bool comes_again(const struct difference *earlier, const struct difference *now) {
    return now->times > 1 && (now->step == earlier->step || now->times > 2);
}

static struct difference difference_in(const accel_run *run, const struct judgement *worst) {
    const struct difference *earlier = &run->checks.shared.earlier;
    struct difference now = {step_of_state(run), worst->rank, .times = 1};
    memcpy(now.tensor, worst->tensor, sizeof worst->tensor);
    if (earlier->times > 0 && earlier->rank == now.rank && now.step <= earlier->step &&
        strcmp(earlier->tensor, now.tensor) == 0)
        now.times = earlier->times > 1 ? 3 : 2;
    return now;
}

static int go_on_with_difference(accel_run *run, const struct judgement *worst, bool is_own) {
    describe(run, worst);
    if (is_own)
        fault_set(&run->fault,
                  "%s. That has come again after a restart, so it seems to be the program's own",
                  run->fault.text);
    run_suspect(run);
    run->checks.shared.replicas_differ = true;
    run->checks.is_tainted = false;
    return 0;
}

/* Each member may be aborted at any moment of this, and must then not offer a rescue. */
static int investigate(accel_run *run) {
    struct findings *shared = &run->checks.shared;
    struct judgement own = {.standing = COPY_AGREES}, worst = own;
    run->checks.is_tainted = true;
    int result = judge_own_copies(run, &own);
    if (result == 0)
        result = find_worst(run, &own, &worst);
    if (result < 0)
        return result;
    if (worst.standing == COPY_AGREES) { /* Something changed a tensor while it was being read. */
        run->checks.is_tainted = false;
        return 0;
    }
    struct difference now = difference_in(run, &worst);
    bool is_outvoted = worst.standing == COPY_IS_OUTVOTED;
    bool is_own = is_outvoted && comes_again(&shared->earlier, &now);
    /* The final checkpoint has been compared, and one rank may well change its model after that. */
    bool can_go_back =
        run_service(run) == SERVICE_FULL && run->state != RUN_ENDED && !*shared->suspicion;
    /* All ranks together may have a majority, and a fault of the hardware will not come again. */
    if (can_go_back && !is_outvoted && run_is_shorthanded(run)) {
        describe(run, &worst);
        return run_give_up(run);
    }
    if (!can_go_back || !is_outvoted || is_own)
        return go_on_with_difference(run, &worst, is_own);
    if (run->recovery.present.index == 0)
        difference_write(run->link.folder.fd, &now);
    describe(run, &own);
    return run_go_back(run, own.standing == COPY_IS_OUTVOTED);
}

static int balance(accel_run *run, struct rotation rotation, uint64_t *word) {
    struct digester *digester = &run->checks.digester;
    int result = replicas_digest(digester, run->gpu, &run->registry, rotation, &run->fault);
    if (result == 0)
        *word = replicas_balance(digester, &run->registry, &run->recovery.present);
    return result;
}

static bool has_reached_earlier_difference(const accel_run *run) {
    const struct difference *earlier = &run->checks.shared.earlier;
    return earlier->times > 0 && run->cursor.step >= earlier->step;
}

int run_balance_part(accel_run *run, uint64_t *word) {
    *word = 0;
    if (!compares(run))
        return 0;
    return balance(run,
                   has_reached_earlier_difference(run)
                       ? WHOLE_STATE
                       : replicas_rotation(&run->registry, run->cursor.step),
                   word);
}

int run_judge_part(accel_run *run, uint64_t total) {
    struct findings *shared = &run->checks.shared;
    if (total != 0)
        return investigate(run);
    if (has_reached_earlier_difference(run) && !shared->replicas_differ) {
        shared->earlier.times = 0;
        if (run->recovery.present.index == 0)
            difference_forget(run->link.folder.fd);
    }
    return 0;
}

int run_compare_replicas(accel_run *run) {
    if (!compares(run))
        return 0;
    uint32_t group = run->recovery.present.group;
    uint64_t word = 0, total = 0;
    enum phase interrupted = link_enter(&run->link, PHASE_CHECKPOINT);
    int result = balance(run, WHOLE_STATE, &word);
    buffer_append(prepare(run), &word, sizeof word);
    if (result == 0)
        result = run_gather(run);
    if (result == 0 && run->recovery.present.group != group)
        result = NOT_CONFIRMED;
    for (int member = 0; result == 0 && member < run->recovery.present.count; member++)
        total += *(const uint64_t *)run_gathered(run, member, NULL);
    if (total != 0)
        result = investigate(run);
    link_enter(&run->link, interrupted);
    return result;
}

accel_result accel_compare_replicas(accel_run *run) {
    int result = run_expect(run, RUN_STARTED & ~RUN_IN_BATCH, __func__);
    if (result < 0)
        return result;
    while ((result = run_compare_replicas(run)) == NOT_CONFIRMED)
        continue;
    return run_settle(run, result);
}

const char *accel_suspicion(const accel_run *run) {
    return run ? run->checks.shared.suspicion : "";
}

void accel_suspect(accel_run *run, const char *why) {
    if (run_expect(run, RUN_STARTED, __func__) < 0)
        return;
    fault_set(&run->fault, "%s", why);
    run_suspect(run);
}

int run_report_digests(accel_run *run, struct fault *fault) {
    struct digester *digester = &run->checks.digester;
    if (!compares(run))
        return 0;
    int result = replicas_digest(digester, run->gpu, &run->registry, WHOLE_STATE, fault);
    for (size_t sum = 0; result == 0 && sum < digester->count; sum++)
        if (digester->sums[sum] != 0)
            link_report(&run->link, LINK_DIGEST, 2 * (int)sum + (run->state == RUN_IN_HOOKS),
                        digester->sums[sum], NULL);
    return result;
}
