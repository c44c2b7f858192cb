/* Recovery in place: how a run outlives a peer, and takes in its replacement.
 *
 * The ranks' calls meet in gathers. Every survivor gets the same result of each, and so the same
 * list of who was present, even if a peer dies in the middle of one. All decisions follow from
 * those results alone, so the survivors stay in step.
 *
 * Any other collective work, such as a sum of gradients or a save, can fail on one survivor and
 * succeed on another. So it is tried only in an intact group, and run_confirm follows it. */
#pragma once

#include "runtime/comm/collective.h"
#include "runtime/include/accel.h"

/* Where the survivors wait, and so where a replacement takes up the loop. */
enum join_point {
    JOIN_NOWHERE,
    JOIN_AT_BOUNDARY,
    JOIN_IN_STEP, /* before its micro-batches, which are then dealt again */
    JOIN_AT_HOOKS,
};

/* What is the same on all members, and which a replacement therefore takes over. */
struct consensus {
    uint64_t gathers;    /* that have been completed */
    uint32_t join_point; /* while they wait, or until the replacement has got there */
    uint32_t skips_told; /* telling of one takes a collective call */
    bool makes_own_calls, lacks_memory; /* either makes survivors wait for a replacement */
    bool uses_hooks;
    bool may_be_saving; /* as of the last boundary before a loss */
};

struct recovery {
    bool is_on;           /* the same on all ranks, from accel_start on */
    const char *obstacle; /* why a loss must end the attempt all the same; or NULL */
    bool has_offered, has_given_up;
    struct consensus shared;

    struct gathered last;   /* the result of the last gather */
    struct members present; /* at that */
    /* The groups that these were made for, and the last in which a survivor saved as a caution: */
    uint32_t gradients_group, saver_group, caution_group;
    bool needs_rank_0; /* since the hooks in progress began with it */

    /* In a replacement: */
    bool lacks_state;
    bool is_alone; /* until it reaches the join point, its gathers have only its own part */
    struct inheritance *inheritance;
};

/* regroup.c */

enum { GATHER_VOID = 1 };

/* Like collective_all_gather, among those who are present. CALL_EXCHANGE gives way to any other
 * call, with GATHER_VOID. */
int run_gather(accel_run *run);
/* A member's contribution to that, valid until the next gather. `size` may be NULL. */
const void *run_gathered(const accel_run *run, int index, uint64_t *size);
int run_barrier(accel_run *run, struct call call);

/* Whether the members of the last gather are still the group. */
bool run_group_is_intact(const accel_run *run);

enum { NOT_CONFIRMED = 1 };

/* Passes on the `result` of collective work, unless a loss has kept any survivor from finishing it.
 * Work that was not tried counts as ACCEL_ERROR_PEER. */
int run_confirm(accel_run *run, int result);
/* Follows the launcher into its newest group. */
int run_regroup(accel_run *run);

/* absence.c */

/* In accel_start. Collective. */
int run_decide_recovery(accel_run *run);
/* Once a step is finished: tells the launcher that this worker can outlive a peer. */
void run_offer_recovery(accel_run *run);
/* From now on it cannot, for a reason that outlives the run. An error if a rank is absent. */
int run_forgo_recovery(accel_run *run, const char *why);
/* Does that if no peer could give a replacement this tensor, which has just been registered. */
int run_weigh_new_state(accel_run *run, const accel_tensor *tensor);
/* Has the launcher end the attempt, for the reason in `run->fault`. Returns ACCEL_ERROR_PEER. */
int run_give_up(accel_run *run);
#define run_give_up_because(run, ...) (fault_set(&(run)->fault, __VA_ARGS__), run_give_up(run))

bool run_is_shorthanded(const accel_run *run);
/* For a collective call of the program's, after its gather: an error unless all took part. */
int run_note_own_call(accel_run *run);
/* Why the survivors cannot go on without those who are absent; or NULL. */
const char *run_why_wait(const accel_run *run);
/* Likewise, for the micro-batches of the step at the cursor. */
const char *run_why_wait_for_step(const accel_run *run);
/* The next gather brings the replacements in, unless another loss comes first. `why` is NULL if one
 * is ready. */
int run_await_replacement(accel_run *run, enum join_point point, const char *why);

/* joining.c */

/* Appends what a replacement must know before it has met anybody. */
void run_write_briefing(const accel_run *run, struct buffer *out);
/* In a replacement, in place of group_open. */
int run_read_briefing(accel_run *run);
/* Takes on the settings that the briefing remembers. */
int run_recall_briefing(accel_run *run);
/* Collective, in a group with members that lack the state. `has_state` is by member. */
int run_pass_state_on(accel_run *run, const bool *has_state);
/* In a replacement, in place of the stages of accel_start. */
int run_join(accel_run *run);
