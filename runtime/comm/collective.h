/* Collectives that check agreement. Each opens with a gather in which every rank says what call it
 * is in, so ranks in different calls all fail at once, showing both sides, instead of hanging. */
#pragma once

#include "runtime/comm/channel.h"

enum call_kind {
    CALL_START,
    CALL_NEXT_STEP,
    CALL_SYNC,
    CALL_SAVE,
    CALL_EVAL,
    CALL_BARRIER,
    CALL_SUM,
    CALL_MAX,
    CALL_BROADCAST,
    CALL_GATHER,
    CALL_CLOSE,
    CALL_HOOKS_BEGIN,
    CALL_HOOKS_END,
    CALL_SAVE_AS,
    CALL_SHARE_UPDATE,
    CALL_SHARE_MEANS,
    CALL_EXCHANGE,
    CALL_RECOVERY,
    CALL_COMPARE,
};

struct call {
    uint64_t kind;
    uint64_t arguments[3]; /* those that must be equal on all ranks */
};

struct collective {
    struct channel *channel;
    struct buffer message;
    struct gathered all;
    int64_t left_at_ns; /* the last collective */
};

/* The caller sets the channel, which may have up to `workers` members. */
bool collective_init(struct collective *collective, int workers);
void collective_free(struct collective *collective);

/* Returns the buffer to which this rank appends its contribution. */
struct buffer *collective_prepare(struct collective *collective, struct call call);
int collective_all_gather(struct collective *collective, struct fault *fault);
/* ACCEL_ERROR_MISMATCH, as from that, unless all `count` members were in the same call. */
int gathered_compare_calls(const struct gathered *all, int count, struct fault *fault);
/* A rank's contribution, aligned to 8. `size` may be NULL. */
const void *gathered_contribution(const struct gathered *all, int rank, uint64_t *size);

static inline const struct call *gathered_call(const struct gathered *all, int rank) {
    return gathered_part(all, rank);
}

/* Valid until the next collective. */
static inline const void *collective_part(const struct collective *collective, int rank,
                                          uint64_t *size) {
    return gathered_contribution(&collective->all, rank, size);
}

/* A collective with nothing to contribute. */
int collective_barrier(struct collective *collective, struct call call, struct fault *fault);

/* Turns each rank's own result into everyone's: the error of the lowest rank that has one. */
int collective_agree(struct collective *collective, enum call_kind kind, int result,
                     struct fault *fault);

/* Leaves `*holds` set only if it was on every rank. A failure clears it too. */
int collective_all_hold(struct collective *collective, enum call_kind kind, bool *holds,
                        struct fault *fault);

/* Replaces `bytes` on the other ranks with `root`'s. */
int collective_broadcast(struct collective *collective, struct buffer *bytes, int root,
                         struct fault *fault);
