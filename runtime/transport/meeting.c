#include "runtime/transport/meeting.h"

#include <inttypes.h>
#include <string.h>

#include "config/base/clock.h"
#include "runtime/result.h"

struct header {
    struct call call;
    int64_t
        busy_ns; /* since the last meeting, which all left together, so it needs no common clock */
};

bool meeting_init(struct meeting *meeting, struct transport *transport) {
    *meeting = (struct meeting){.transport = transport};
    return gathered_init(&meeting->all, transport->link->workers);
}

void meeting_free(struct meeting *meeting) {
    buffer_free(&meeting->message);
    gathered_free(&meeting->all);
}

struct buffer *meeting_prepare(struct meeting *meeting, struct call call) {
    buffer_truncate(&meeting->message, 0);
    buffer_append(&meeting->message, &(struct header){.call = call}, sizeof(struct header));
    return &meeting->message;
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

/* The last to arrive takes the others' waiting on itself. */
static void charge_waiting(const struct meeting *meeting, int64_t own_ns) {
    const struct link *link = meeting->transport->link;
    int64_t waited = 0;
    for (int rank = 0; rank < link->workers; rank++) {
        int64_t theirs = ((const struct header *)gathered_part(&meeting->all, rank))->busy_ns;
        if (theirs > own_ns)
            return;
        waited += own_ns - theirs;
    }
    page_add(link->page->caused_ns, waited / link->workers);
}

int meeting_hold(struct meeting *meeting, struct fault *fault) {
    if (meeting->message.failed)
        return fail_memory(fault);
    struct transport *transport = meeting->transport;
    struct gathered *all = &meeting->all;
    struct header *own = (struct header *)meeting->message.data;
    own->busy_ns = own->call.kind == CALL_START || !meeting->left_at_ns
                       ? 0
                       : clock_now_ns() - meeting->left_at_ns;
    int result =
        transport->ops->gather(transport, meeting->message.data, meeting->message.size, all, fault);
    for (int rank = 1; result == 0 && rank < transport->link->workers; rank++)
        if (memcmp(gathered_part(all, 0), gathered_part(all, rank), sizeof(struct call)) != 0)
            result = report_mismatch(all, rank, fault);
    if (result == 0)
        charge_waiting(meeting, own->busy_ns);
    meeting->left_at_ns = clock_now_ns();
    return result;
}

const void *meeting_part(const struct meeting *meeting, int rank, uint64_t *size) {
    if (size)
        *size = meeting->all.sizes[rank] - sizeof(struct header);
    return (const char *)gathered_part(&meeting->all, rank) + sizeof(struct header);
}

int meeting_barrier(struct meeting *meeting, struct call call, struct fault *fault) {
    meeting_prepare(meeting, call);
    return meeting_hold(meeting, fault);
}

int meeting_agree(struct meeting *meeting, enum call_kind kind, int result, struct fault *fault) {
    if (result == ACCEL_ERROR_PEER)
        return result;
    struct buffer *message = meeting_prepare(meeting, (struct call){.kind = kind});
    if (result < 0) {
        buffer_append(message, &result, sizeof result);
        buffer_append(message, fault->text, strlen(fault->text) + 1);
    }
    result = meeting_hold(meeting, fault);
    for (int rank = 0; result == 0 && rank < meeting->transport->link->workers; rank++) {
        uint64_t size = 0;
        const int *verdict = meeting_part(meeting, rank, &size);
        if (size > 0)
            result = fail_as(*verdict, fault, "%s", (const char *)(verdict + 1));
    }
    return result;
}

int meeting_share(struct meeting *meeting, struct buffer *bytes, int root, struct fault *fault) {
    struct transport *transport = meeting->transport;
    uint64_t size = bytes->size;
    int result = transport->ops->broadcast(transport, &size, sizeof size, root, fault);
    if (result < 0)
        return result;
    if (transport->link->rank != root) {
        buffer_truncate(bytes, 0);
        buffer_extend(bytes, size);
    }
    if (bytes->failed)
        return fail_memory(fault);
    return transport->ops->broadcast(transport, bytes->data, size, root, fault);
}
