/* The condition of the workers' GPUs. Each machine looks at its own, and node 0 learns of the
 * others' with their samples. */
#include "launcher/job/state.h"
#include "launcher/system/gpu/monitor.h"

void condition_open(struct job *job) {
    const struct plan *plan = job->plan;
    if (plan->gpus == 0)
        return;
    monitor_start(plan->cards->list + plan->first_gpu,
                  plan->placement.per_task ? plan->workers : plan->gpus);
    for (int local = 0; local < plan->workers; local++) {
        struct card_reading card = monitor_reading(local);
        if (card.used_mib > card.total_mib / 4)
            records_say(job, "warning",
                        "another process holds %.1f of GPU %u's %.1f GiB; see nvidia-smi, or "
                        "choose others with --gpus",
                        card.used_mib / 1024.0, card.number, card.total_mib / 1024.0);
    }
}

void condition_check(struct job *job, int rank) {
    struct attempt *attempt = &job->attempt;
    struct card_reading now = monitor_reading(rank - attempt->first),
                        *told = &attempt->workers[rank].card_told;
    attempt->samples[rank].card = now;
    if (!reading_is_worse(&now, told))
        return;
    struct buffer text = {0};
    reading_describe(&now, &text);
    records_say(job, "warning", "rank %d's %s", rank, buffer_text(&text));
    buffer_free(&text);
    now.throttled |= told->throttled; /* it comes and goes, and once is enough */
    *told = now;
}
