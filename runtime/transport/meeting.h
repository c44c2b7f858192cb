/* Collectives that check agreement. Each opens with a gather in which every rank says what call it
 * is in, so ranks in different calls all fail at once, showing both sides, instead of hanging. */
#pragma once

#include "runtime/transport/transport.h"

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
};

struct call {
    uint64_t kind;
    uint64_t arguments[3]; /* those that must be equal on all ranks */
};

struct meeting {
    struct transport *transport;
    struct buffer message;
    struct gathered all;
    int64_t left_at_ns; /* the last meeting */
};

bool meeting_init(struct meeting *meeting, struct transport *transport);
void meeting_free(struct meeting *meeting);

/* Returns the buffer to which this rank appends its contribution. */
struct buffer *meeting_prepare(struct meeting *meeting, struct call call);
int meeting_hold(struct meeting *meeting, struct fault *fault);
/* A rank's contribution, aligned to 8 and valid until the next meeting. `size` may be NULL. */
const void *meeting_part(const struct meeting *meeting, int rank, uint64_t *size);

/* A meeting with nothing to contribute. */
int meeting_barrier(struct meeting *meeting, struct call call, struct fault *fault);

/* Turns each rank's own result into everyone's: the error of the lowest rank that has one. */
int meeting_agree(struct meeting *meeting, enum call_kind kind, int result, struct fault *fault);

/* Replaces `bytes` on the other ranks with `root`'s. */
int meeting_share(struct meeting *meeting, struct buffer *bytes, int root, struct fault *fault);
