#include "runtime/comm/collective.h"

#include <inttypes.h>
#include <string.h>

#include "config/base/clock.h"
#include "runtime/protocol/result.h"

struct header {
    struct call call;
    int64_t busy_ns; /* since the last collective, so that it needs no common clock */
};

bool collective_init(struct collective *collective, int workers) {
    *collective = (struct collective){0};
    return gathered_init(&collective->all, workers);
}

void collective_free(struct collective *collective) {
    buffer_free(&collective->message);
    gathered_free(&collective->all);
}

struct buffer *collective_prepare(struct collective *collective, struct call call) {
    buffer_truncate(&collective->message, 0);
    buffer_append(&collective->message, &(struct header){.call = call}, sizeof(struct header));
    return &collective->message;
}

static void describe(struct buffer *out, const struct gathered *all, int rank) {
    static const struct {
        const char *name;
        const char *arguments[3];
    } calls[] = {
        [CALL_START] = {"accel_start", {0}},
        [CALL_NEXT_STEP] = {"accel_next_step", {"after step"}},
        [CALL_SYNC] = {"accel_sync", {"step"}},
        [CALL_SAVE] = {"a save", {0}},
        [CALL_EVAL] = {"accel_eval_end", {"samples", "batch", "values"}},
        [CALL_BARRIER] = {"accel_barrier", {0}},
        [CALL_SUM] = {"accel_sum", {"count"}},
        [CALL_MAX] = {"accel_max", {"count"}},
        [CALL_BROADCAST] = {"accel_broadcast", {"bytes", "root"}},
        [CALL_GATHER] = {"accel_gather", {0}},
        [CALL_CLOSE] = {"accel_close", {0}},
        [CALL_HOOKS_BEGIN] = {"accel_hooks_begin", {"step"}},
        [CALL_HOOKS_END] = {"accel_hooks_end", {"step"}},
        [CALL_SAVE_AS] = {"accel_save_as", {"tensors"}},
        [CALL_SHARE_UPDATE] = {"accel_share_update", {"step"}},
        [CALL_EXCHANGE] = {"accel_next_batch", {"step"}},
        [CALL_RECOVERY] = {"a recovery", {0}},
        [CALL_COMPARE] = {"a comparison of the replicas", {0}},
        [CALL_SHARE_MEANS] = {"a request for the whole mean gradient", {"step"}},
    };
    const struct call *call = gathered_part(all, rank);
    const char *const *labels = calls[call->kind].arguments;
    buffer_printf(out, "rank %d is in %s", rank, calls[call->kind].name);
    for (size_t i = 0; i < COUNT_OF(call->arguments) && labels[i]; i++)
        buffer_printf(out, "%s%s %" PRIu64, i == 0 ? " (" : ", ", labels[i], call->arguments[i]);
    buffer_puts(out, labels[0] ? ")" : "");
}

static int report_mismatch(const struct gathered *all, int other, struct fault *fault) {
    struct buffer sides = {0};
    describe(&sides, all, 0);
    buffer_puts(&sides, ", but ");
    describe(&sides, all, other);
    fault_set(fault, "%s; every rank must make the same collective calls in the same order",
              buffer_text(&sides));
    buffer_free(&sides);
    return ACCEL_ERROR_MISMATCH;
}

int gathered_compare_calls(const struct gathered *all, int count, struct fault *fault) {
    for (int rank = 1; rank < count; rank++)
        if (memcmp(gathered_part(all, 0), gathered_part(all, rank), sizeof(struct call)) != 0)
            return report_mismatch(all, rank, fault);
    return 0;
}

/* The last to arrive takes the others' waiting on itself. */
static void charge_waiting(const struct collective *collective, int64_t own_ns) {
    const struct link *link = collective->channel->link;
    int64_t waited = 0;
    for (int rank = 0; rank < link->members.count; rank++) {
        int64_t theirs = ((const struct header *)gathered_part(&collective->all, rank))->busy_ns;
        if (theirs > own_ns)
            return;
        waited += own_ns - theirs;
    }
    page_add(link->page->caused_ns, waited / link->members.count);
}

/* This clock stands still while the worker waits for its peers, as it does between rounds. */
static int64_t busy_clock_ns(struct status_page *page) {
    return clock_now_ns() - page_get(page->phase_ns[PHASE_WAITING]);
}

int collective_all_gather(struct collective *collective, struct fault *fault) {
    if (collective->message.failed)
        return fail_memory(fault);
    struct channel *channel = collective->channel;
    struct gathered *all = &collective->all;
    struct header *own = (struct header *)collective->message.data;
    struct status_page *page = channel->link->page;
    own->busy_ns = own->call.kind == CALL_START || !collective->left_at_ns
                       ? 0
                       : busy_clock_ns(page) - collective->left_at_ns;
    atomic_store_explicit(&page->calls, page_get(page->calls) + 1, memory_order_release);
    int result = channel->ops->gather(channel, collective->message.data, collective->message.size,
                                      all, fault);
    if (result == 0)
        result = gathered_compare_calls(all, channel->link->members.count, fault);
    if (result == 0)
        charge_waiting(collective, own->busy_ns);
    collective->left_at_ns = busy_clock_ns(page);
    return result;
}

const void *gathered_contribution(const struct gathered *all, int rank, uint64_t *size) {
    if (size)
        *size = all->sizes[rank] - sizeof(struct header);
    return (const char *)gathered_part(all, rank) + sizeof(struct header);
}

int collective_barrier(struct collective *collective, struct call call, struct fault *fault) {
    collective_prepare(collective, call);
    return collective_all_gather(collective, fault);
}

int collective_agree(struct collective *collective, enum call_kind kind, int result,
                     struct fault *fault) {
    if (result == ACCEL_ERROR_PEER)
        return result;
    struct buffer *message = collective_prepare(collective, (struct call){.kind = kind});
    if (result < 0) {
        buffer_append(message, &result, sizeof result);
        buffer_append(message, fault->text, strlen(fault->text) + 1);
    }
    result = collective_all_gather(collective, fault);
    for (int rank = 0; result == 0 && rank < collective->channel->link->members.count; rank++) {
        uint64_t size = 0;
        const int *verdict = collective_part(collective, rank, &size);
        if (size > 0)
            result = fail_as(*verdict, fault, "%s", (const char *)(verdict + 1));
    }
    return result;
}

int collective_all_hold(struct collective *collective, enum call_kind kind, bool *holds,
                        struct fault *fault) {
    buffer_append(collective_prepare(collective, (struct call){.kind = kind}), holds,
                  sizeof *holds);
    int result = collective_all_gather(collective, fault);
    *holds = result == 0;
    for (int rank = 0; result == 0 && rank < collective->channel->link->members.count; rank++)
        *holds &= *(const bool *)collective_part(collective, rank, NULL);
    return result;
}

int collective_broadcast(struct collective *collective, struct buffer *bytes, int root,
                         struct fault *fault) {
    struct channel *channel = collective->channel;
    uint64_t size = bytes->size;
    int result = channel->ops->broadcast(channel, &size, sizeof size, root, fault);
    if (result < 0)
        return result;
    if (channel->link->members.index != root) {
        buffer_truncate(bytes, 0);
        buffer_extend(bytes, size);
    }
    if (bytes->failed)
        return fail_memory(fault);
    return channel->ops->broadcast(channel, bytes->data, size, root, fault);
}
