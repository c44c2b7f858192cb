/* How a run deals its micro-batches and exchanges its gradients, and what it says of that. */
#include <inttypes.h>
#include <string.h>

#include "config/base/number.h"
#include "runtime/api/managed.h"
#include "runtime/api/run.h"

/* Below this, rounds would save little memory, and only add waiting. */
#define LEAST_BYTES_FOR_ROUNDS (UINT64_C(16) << 20)

void accel_keep_ranges(accel_run *run, const char *why) {
    if (run_expect(run, RUN_OPENED, __func__) == 0)
        run->why_ranges = why;
}

/* NULL if nothing does. */
static const char *what_needs_ranges(const accel_run *run) {
    if (run_service(run) != SERVICE_FULL)
        return "the script's loaders deal the batches";
    if (!(run->options.flags & ACCEL_ALLOWS_ROUNDS))
        return "the program lacks the flag ACCEL_ALLOWS_ROUNDS";
    if (!run->recipe.exact)
        return "training.reduction is fast";
    if (run->why_ranges)
        return run->why_ranges;
    if (run->group.across && run->group.across->needs_training_thread)
        return "the program calls MPI itself";
    for (size_t i = 0; i < run->registry.count; i++)
        if (tensor_depends_on_dealing(run->registry.tensors[i]))
            return "some state is per worker, or changes in the forward pass";
    return run->registry.gradient_floats == 0 ? "nothing is trained" : NULL;
}

/* Only some ranks may have an obstacle, such as an import of mpi4py. Collective. */
static int choose_dealing(accel_run *run, enum dealing *dealing) {
    struct collective *collective = &run->group.collective;
    const char *obstacle = what_needs_ranges(run);
    buffer_append(collective_prepare(collective, (struct call){.kind = CALL_START}),
                  obstacle ? obstacle : "", obstacle ? strlen(obstacle) + 1 : 1);
    int result = collective_all_gather(collective, &run->fault);
    if (result < 0)
        return result;
    obstacle = "";
    for (int rank = 0; rank < run->link.workers && !*obstacle; rank++)
        obstacle = collective_part(collective, rank, NULL);
    int wanted = settings_word(&run->settings, TRAINING_DEALING);
    if (wanted == DEALING_ROUNDS && *obstacle && run->link.rank == 0 && run->link.attempt == 0)
        link_say(&run->link, "training.dealing is rounds, but ranges are used, because %s",
                 obstacle);
    bool is_large = run->registry.gradient_floats * sizeof(float) >= LEAST_BYTES_FOR_ROUNDS;
    *dealing = !*obstacle && (wanted == DEALING_ROUNDS || (wanted == DEALING_AUTO && is_large))
                   ? DEALT_IN_ROUNDS
                   : DEALT_IN_RANGES;
    return 0;
}

static uint64_t micro_batches_in_window(const struct order *order) {
    return divide_up(min_u64(order->global_batch, order->samples), order->micro_batch);
}

static bool needs_leaf(const accel_run *run) {
    for (size_t i = 0; i < run->registry.trainable_count; i++)
        if (!run->registry.trainable[i]->gradient.apart)
            return !(run->options.flags & ACCEL_HANDS_OVER);
    return false;
}

static struct device *gradient_device(const accel_run *run) {
    return run->registry.gradient_device ? run->registry.gradient_device : &host_device;
}

static int open_gradients(accel_run *run, uint64_t lent_floats) {
    const struct order *order = &run->recipe.order;
    struct device *device = gradient_device(run);
    uint64_t rest = order->drop_last || order->samples == ACCEL_STREAM
                        ? 0
                        : order->samples % order->global_batch;
    struct plan_request request = {
        .topology = &run->group.topology,
        .rank = run->link.members.index,
        .floats = run->registry.gradient_floats,
        .bucket_floats = settings_count(&run->settings, TRAINING_BUCKET_KIB) * 1024 / sizeof(float),
        .dealing = run->dealing,
        .window = micro_batches_in_window(order),
        .last_window = rest ? divide_up(rest, order->micro_batch) : micro_batches_in_window(order),
        .any_window = run_service(run) == SERVICE_SUMS,
        .exact = run->recipe.exact,
        .on_gpu = device != &host_device,
        .overwrites = run->options.flags & (ACCEL_OVERWRITES_GRADIENTS | ACCEL_HANDS_OVER),
        .lends_mean = run->options.flags & ACCEL_HANDS_OVER,
        .lent_floats = lent_floats,
        .needs_leaf = needs_leaf(run),
        .copies = run->registry.copies,
        .owned_floats = run->registry.owned_floats};
    return gradients_open(&run->group, &run->registry, device, &request, &run->fault);
}

int run_begin_dealing(accel_run *run) {
    run_deal(run, &run->link.members);
    int result = group_connect(&run->group, gradient_device(run), &run->fault);
    if (result == 0)
        result = choose_dealing(run, &run->dealing);
    return result < 0 ? result : open_gradients(run, 0);
}

int run_renew_gradients(accel_run *run) {
    struct group *group = &run->group;
    if (!group_close_retired(group))
        return run_give_up_because(run, "NCCL did not let go of the lost worker");
    gradients_retire(group->gradients);
    group->gradients = NULL;
    int result = group_connect(group, gradient_device(run), &run->fault);
    return result < 0 ? result : open_gradients(run, run->lent_floats);
}

void run_deal(accel_run *run, const struct members *members) {
    struct dealt *dealt = &run->step.dealt;
    dealt->group = members->group;
    dealt->index = members->index;
    group_describe(&run->group, members, &dealt->topology);
}

struct share run_share(const accel_run *run, uint64_t micro_batches, int index) {
    return dealt_to_rank(&run->step.dealt.topology, run->dealing, micro_batches, index);
}

/* Those next below and above `workers` that divide the micro-batches. */
static void suggest_workers(struct buffer *out, uint64_t micro_batches, uint64_t workers) {
    uint64_t fewer = workers, more = workers;
    while (micro_batches % fewer != 0)
        fewer--;
    while (more < micro_batches && micro_batches % more != 0)
        more++;
    buffer_printf(out, "%" PRIu64, fewer);
    if (more > workers)
        buffer_printf(out, " or %" PRIu64, more);
    buffer_printf(out, " worker%s", more > workers ? "s" : plural(fewer));
}

static void announce_idle_time(const accel_run *run) {
    const struct order *order = &run->recipe.order;
    uint64_t count = micro_batches_in_window(order), workers = (uint64_t)run->link.workers;
    if (count % workers == 0)
        return;
    struct buffer text = {0};
    buffer_printf(&text,
                  "a step has %" PRIu64 " micro-batch%s for %" PRIu64
                  " workers, so %s, which costs "
                  "%.0f%% of the computing time; ",
                  count, count == 1 ? "" : "es", workers,
                  count < workers ? "some have nothing to compute" : "some wait for the others",
                  100 * idle_fraction(count, run->link.workers));
    suggest_workers(&text, count, workers);
    buffer_puts(&text, " would leave none idle, as would a new run with a global batch of ");
    if (count > workers)
        buffer_printf(&text, "%" PRIu64 " or ", (count - count % workers) * order->micro_batch);
    buffer_printf(&text, "%" PRIu64, round_up(count, workers) * order->micro_batch);
    link_say(&run->link, "%s", buffer_text(&text));
    buffer_free(&text);
}

void run_announce_dealing(const accel_run *run) {
    const struct exchange_plan *plan = &run->group.gradients->plan;
    announce_idle_time(run);
    if (!plan_has_rounds(plan))
        return;
    struct buffer text = {0};
    buffer_printf(&text,
                  "the gradient's %s go in rounds, in %" PRIu64
                  " bucket%s; a worker needs %s for that",
                  number_format_bytes(plan->of.floats * sizeof(float)).text, plan->buckets,
                  plural(plan->buckets), number_format_bytes(plan_bytes(plan)).text);
    if (run->group.topology.machines > 1)
        buffer_printf(&text, ", and sends %s a step to other machines",
                      number_format_bytes((uint64_t)plan_traffic(plan).across).text);
    link_say(&run->link, "%s", buffer_text(&text));
    buffer_free(&text);
}
