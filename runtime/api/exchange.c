/* The tries at a step's micro-batches. Each begins with a dealing among the workers that are
 * present, and ends with the exchange of their losses and gradients. A loss before the sum is safe
 * on every survivor leads to another try. */
#include <math.h>

#include "runtime/api/run.h"

/* Followed by the rank's leaves, its logged values, and a byte per parameter for "has
 * a gradient". */
struct contribution {
    uint64_t requests;
    uint64_t logged_bytes;
    uint64_t balance; /* of the replicas */
    uint64_t opinion; /* in an audit */
};

static void copy_buffer(struct buffer *to, const struct buffer *from) {
    buffer_truncate(to, 0);
    buffer_append(to, from->data, from->size);
    to->failed |= from->failed;
}

void run_deal_again(accel_run *run) {
    struct step *step = &run->step;
    if (step->is_prepared) {
        copy_buffer(&run->logbook.unsent, &step->logged_before);
        buffer_truncate(&run->logbook.received, 0);
    }
    if (step->dealt.group != run->recovery.present.group)
        run_deal(run, &run->recovery.present);
    step->share = run_share(run, step->window.micro_batches, step->dealt.index);
    step->repeats_first = run_repeats_first_batch(run, run->cursor.step + 1);
    step->taken = 0;
    step->place = PLACE_BEFORE_BATCHES;
    step->is_prepared = step->is_exchanged = false;
}

/* If the micro-batch has killed its worker, it is about to kill another. That must not be the last
 * to hold any of the state. */
static bool needs_caution(const accel_run *run) {
    const struct members *present = &run->recovery.present;
    int copies = registry_is_sharded(&run->registry) ? run->registry.copies : run->link.workers;
    return present->follows_loss_in_batch && present->absent_count > 0 &&
           copies - present->absent_count <= 1 && run->recovery.caution_group != present->group;
}

static int save_as_caution(accel_run *run) {
    run->recovery.caution_group = run->recovery.present.group;
    int result = run_save_shorthanded(run, KIND_RESCUE, NULL);
    return result == ACCEL_ERROR_CHECKPOINT || result == NOT_CONFIRMED ? 0 : result;
}

static int renew_gradients(accel_run *run) {
    struct recovery *recovery = &run->recovery;
    uint32_t group = recovery->present.group;
    int result = run_group_is_intact(run) ? run_renew_gradients(run) : ACCEL_ERROR_PEER;
    bool lacks_memory = result == ACCEL_ERROR_MEMORY && run_is_shorthanded(run);
    if (result < 0 && result != ACCEL_ERROR_PEER && !lacks_memory)
        return run_give_up(run);
    result = run_confirm(run, lacks_memory ? ACCEL_ERROR_PEER : result);
    if (result == 0)
        recovery->gradients_group = group;
    /* With no loss, that is the one reason for which any member can have failed. */
    recovery->shared.lacks_memory |= result == NOT_CONFIRMED && recovery->present.group == group;
    return result < 0 ? result : 0;
}

static int fit_to_members(accel_run *run) {
    struct recovery *recovery = &run->recovery;
    int result = 0;
    if (recovery->is_alone) {
        recovery->is_alone = false;
        result = run_confirm(run, ACCEL_ERROR_PEER);
    }
    while (result >= 0 && recovery->gradients_group != recovery->present.group) {
        const char *why = run_why_wait_for_step(run);
        if (why && (result = run_await_replacement(run, JOIN_IN_STEP, why)) == 0)
            result = run_confirm(run, ACCEL_ERROR_PEER);
        else if (!why)
            result = needs_caution(run) ? save_as_caution(run) : renew_gradients(run);
    }
    return result < 0 ? result : 0;
}

int run_prepare_step(accel_run *run) {
    struct step *step = &run->step;
    if (step->is_prepared)
        return 0;
    int result = fit_to_members(run);
    if (result < 0)
        return result;
    run_deal_again(run);
    gradients_begin_step(run->group.gradients, step->window.micro_batches);
    copy_buffer(&step->logged_before, &run->logbook.unsent);
    step->is_prepared = true;
    return 0;
}

bool run_can_exchange(const accel_run *run) {
    return run->recovery.gradients_group == run->link.members.group &&
           !link_is_outdated(&run->link);
}

static int contribute(accel_run *run, enum call_kind kind, uint64_t balance) {
    const struct step *step = &run->step;
    uint64_t opinion = run_audits(run, step->facts.number) ? run_audit_opinion(run) : 0;
    const struct buffer *logged = &run->logbook.unsent;
    struct buffer *message =
        collective_prepare(&run->group.collective, (struct call){kind, {run->step.facts.number}});
    buffer_append(message, &(struct contribution){run->requests, logged->size, balance, opinion},
                  sizeof(struct contribution));
    buffer_append(message, step->leaves + step->repeats_first,
                  step->share.count * sizeof *step->leaves);
    buffer_append(message, logged->data, logged->size);
    buffer_append(message, run->group.gradients->given, run->registry.trainable_count);
    return run_gather(run);
}

static void take_contribution(accel_run *run, int member) {
    struct sums *sums = &run->step.sums;
    uint64_t micro_batch = run->recipe.order.micro_batch;
    const struct contribution *head = run_gathered(run, member, NULL);
    const struct leaf *leaf = (const struct leaf *)(head + 1);
    struct share share = run_share(run, run->step.window.micro_batches, member);
    for (uint64_t index = 0; index < share.count; index++, leaf++) {
        uint64_t number = share_at(share, index);
        run->step.losses[number] = leaf->loss;
        run->step.weights[number] = leaf->weight;
        sums->items += leaf->items;
        sums->samples += leaf->samples;
        if (leaf->items > 0)
            sums->last_with_items = max_u64(sums->last_with_items, number);
        if (leaf->items < min_u64(micro_batch, run->step.window.samples - number * micro_batch)) {
            sums->first_short = sums->ended ? min_u64(sums->first_short, number) : number;
            sums->ended = true;
        }
    }
    run->requests |= (unsigned)head->requests;
    sums->balance += head->balance;
    run->step.opinions[member] = head->opinion;
    buffer_append(&run->logbook.received, leaf, head->logged_bytes);
    const uint8_t *given = (const uint8_t *)leaf + head->logged_bytes;
    for (size_t i = 0; i < run->registry.trainable_count; i++)
        run->group.gradients->given[i] |= given[i];
}

static void take_contributions(accel_run *run) {
    struct step *step = &run->step;
    struct sums *sums = &step->sums;
    *sums = (struct sums){0};
    for (int member = 0; member < run->recovery.present.count; member++)
        take_contribution(run, member);
    buffer_truncate(&run->logbook.unsent, 0);
    sums->weight = tree_total(step->weights, step->window.micro_batches);
    sums->loss = sums->weight > 0
                     ? tree_total(step->losses, step->window.micro_batches) / sums->weight
                     : NAN;
    sums->has_mean = sums->weight > 0 && !(sums->ended && run->recipe.order.drop_last);
}

static int form_mean(accel_run *run) {
    struct sums *sums = &run->step.sums;
    if (!run_can_exchange(run))
        return fail_aborted(&run->fault);
    if (!sums->has_mean)
        return gradients_discard(run->group.gradients, &run->fault);
    int result =
        gradients_reduce(run->group.gradients, (float)(sums->weight * run->step.facts.loss_scale),
                         run->recipe.clip_norm, &sums->gradient_norm, &run->fault);
    /* Nobody begins an update until all have their means, or a failure in the exchange would leave
     * the shards at different steps. In one machine's memory the reducer has seen to that, and with
     * recovery the confirmation does. */
    if (result == 0 && registry_is_sharded(&run->registry) && !run->recovery.is_on &&
        (run->group.within || run->group.across))
        result = run_barrier(run, (struct call){CALL_SYNC, {run->step.facts.number}});
    return result;
}

static int exchange(accel_run *run, bool is_early, uint64_t balance) {
    int result =
        run_can_exchange(run) ? gradients_await_machine(run->group.gradients, &run->fault) : 0;
    if (result == 0 || (result == ACCEL_ERROR_PEER && link_regroups(&run->link)))
        result = contribute(run, is_early ? CALL_EXCHANGE : CALL_SYNC, balance);
    if (result != 0)
        return result == GATHER_VOID ? EXCHANGE_PUT_OFF : result;
    if (run->recovery.present.group != run->step.dealt.group)
        return EXCHANGE_LOST;
    take_contributions(run);
    result = run_judge_part(run, run->step.sums.balance);
    if (result == 0 && run_audits(run, run->step.facts.number))
        result = run_judge_audit(run, run->step.opinions);
    if (result == 0)
        result = run_confirm(run, form_mean(run));
    return result == NOT_CONFIRMED ? EXCHANGE_LOST : result;
}

int run_exchange(accel_run *run, bool is_early) {
    int result = run_prepare_step(run);
    /* Before the collective, so that a GPU that is stuck or broken is known as this rank's. */
    if (result == 0 && run->gpu)
        result = run->gpu->ops->wait(run->gpu, &run->fault);
    uint64_t balance = 0;
    if (result == 0)
        result = run_balance_part(run, &balance);
    if (result < 0)
        return result;
    run->step.place = PLACE_AFTER_BATCHES;
    link_enter(&run->link, PHASE_EXCHANGE);
    result = exchange(run, is_early, balance);
    if (result == EXCHANGE_LOST && !is_early)
        return run_give_up_because(run, "the loss came after the loop over the micro-batches");
    run->step.is_exchanged = result == EXCHANGED;
    if (result >= 0 && is_early)
        link_enter(&run->link, PHASE_COMPUTE);
    return result;
}
