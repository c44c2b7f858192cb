/* The calls that the Python package needs to manage a script that was not written for accel.
 *
 * They are exported, but are no part of accel.h and carry none of its promises. The package and the
 * library of one release belong together. */
#pragma once

#include "runtime/include/accel.h"
#include "runtime/math/cursor.h"
#include "runtime/protocol/board.h"

/* Flags for accel_options, with which the run keeps no state: it is never saved, rescued or
 * resumed, and it leaves signals to the program. accel_reopen may add one, but not take it away. */
#define ACCEL_SUMS_ONLY (UINT64_C(1) << 32)
/* Such a run is never started either, and its ranks never wait for each other. */
#define ACCEL_WATCH_ONLY (UINT64_C(1) << 33)

/* The program gives gradients by accel_hand_over alone, and lends the mean its memory. */
#define ACCEL_HANDS_OVER (UINT64_C(1) << 34)

/* With ACCEL_ALLOWS_RECOVERY: accel_next_batch and accel_eval_next only end this worker's share.
 * The program exchanges, and begins again after a loss, by the calls at the end of this file. */
#define ACCEL_REPEATS_ITSELF (UINT64_C(1) << 35)

/* Training waits for every save, which then needs no copy of the state. */
#define ACCEL_SAVES_IN_FOREGROUND (UINT64_C(1) << 36)

/* A step's logged values beyond the limit are left out with a message, and fail nothing. */
#define ACCEL_DROPS_EXCESS_VALUES (UINT64_C(1) << 37)

/* From now on this process's messages have `words` in place of the name of `call`. Both texts must
 * outlive every run. Calls beyond the table's room keep their names. */
void accel_reword(const char *call, const char *words);

/* Prints a line as the launcher's own, and keeps it among the run's events. */
void accel_say(accel_run *run, const char *text);

/* Whether the user has chosen the setting, now or at an earlier start. */
bool accel_is_chosen(accel_run *run, const char *name);

/* After accel_start: whether training.skip_steps has the step of this number. */
bool accel_skips(accel_run *run, uint64_t step);

/* From accel_start's loading on, if it loads the checkpoint that `accel-ctl fork` has copied: the
 * value that a setting had in the parent, or with "samples" its count of them. Otherwise NULL. */
const char *accel_parents(accel_run *run, const char *name);

/* After accel_start: whether the run has resumed in the middle of a step's hooks. Their end is that
 * step's, so a checkpoint follows even if the run stops at once. */
bool accel_has_hooks_due(accel_run *run);

/* Like accel_run_dir, but follows a folder that has been moved. The text lasts until this thread's
 * next call. */
const char *accel_find_run_dir(accel_run *run);

/* Before accel_start: finds the checkpoint that it will load, and takes on the settings which that
 * remembers, training.reference_workers included. True if there is one. Collective. */
bool accel_recall(accel_run *run);

/* The run's place: after the last finished step, or in the hooks after theirs. */
accel_result accel_tell(accel_run *run, struct cursor *cursor);
/* Moves the run to another place, between steps or before a step's first micro-batch. All ranks
 * must move alike. */
accel_result accel_seek(accel_run *run, const struct cursor *cursor);

/* With ACCEL_SUMS_ONLY, before the step's first micro-batch: it has only so many. */
accel_result accel_shorten_step(accel_run *run, uint64_t micro_batches);

/* Before accel_start: takes ACCEL_ALLOWS_ROUNDS back. The text must outlive the run. */
void accel_keep_ranges(accel_run *run, const char *why);

/* Makes final the gradients of `count` trainable parameters, numbered from `first` in the order of
 * their registration. Each is contiguous and of the accel_type in `types`, or NULL for none, and is
 * multiplied by `factor`. Returns the number from which on the values are no longer read, or an
 * error. */
int64_t accel_hand_over(accel_run *run, uint64_t first, uint64_t count, const void *const *values,
                        const uint8_t *types, float factor);
#define ACCEL_NOT_IN_MEAN UINT64_MAX
/* Gives where each trainable parameter starts in the mean, or ACCEL_NOT_IN_MEAN if this worker
 * does not own it, and then the mean's size, in floats; and the array that answers
 * accel_has_gradient. True if gradients can leave during the backward pass. */
bool accel_describe_gradient(accel_run *run, uint64_t *offsets, const uint8_t **given);
/* Before the first step, and at any time outside the micro-batches. The memory is the runtime's
 * from a step's first micro-batch to its sync, and holds the mean after that. */
accel_result accel_lend_mean(accel_run *run, float *memory);
/* The rank of a trained parameter's first owner, or -1 if every worker owns everything. */
int accel_first_owner(accel_tensor *parameter);
/* Between the sync and the next step of a sharded run, for a program that wants to see the whole
 * mean gradient: fills in, for each trainable parameter that this worker does not own, the f32
 * buffer of its size that `means` gives. The other entries are not read. Collective. */
accel_result accel_share_means(accel_run *run, float *const *means);
/* Before accel_start: every checkpoint gets this text as its config.json, for transformers. */
accel_result accel_describe_model(accel_run *run, const char *config);
/* Before the sync: replaces the loss that accel_add was given for this worker's `index`-th
 * micro-batch, so that the program need not wait for a GPU to finish each. */
accel_result accel_set_loss(accel_run *run, uint64_t index, double loss);

/* Before accel_start: the ranks' copies of the tensor may differ between steps, and rank 0's
 * counts, as for a buffer under DDP. It is then left out of the comparisons. */
void accel_follow_rank_0(accel_tensor *tensor);
/* Before a save of the program's own: compares the replicas in full, as the runtime's saves do.
 * Collective. */
accel_result accel_compare_replicas(accel_run *run);

/* Why the run's checkpoints are suspect; or empty. */
const char *accel_suspicion(const accel_run *run);
/* On all ranks, for state that has come from a suspect run by another way than its checkpoints. */
void accel_suspect(accel_run *run, const char *why);

/* Counts the time from now on towards `phase`, and counts as progress. Returns the phase that it
 * leaves, or an error. Like accel_next_batch, it gives the step up if the launcher asks
 * for that. */
int accel_enter(accel_run *run, enum phase phase);

/* With ACCEL_WATCH_ONLY: the program has made an update. */
void accel_watch_step(accel_run *run, double learning_rate);
/* Likewise: it has begun so many collective calls in all. Any thread may call this. */
void accel_watch_collectives(accel_run *run, uint64_t count);

/* Recovery in place. A program that needs more of each micro-batch than its gradient does this:
 *
 *     do {
 *         accel_prepare_step; the micro-batches; accel_exchange; its own gathers
 *     } while (accel_deal_again);
 */

struct group_facts {
    uint32_t number;  /* of the group in which the last collective call ended */
    uint32_t dealing; /* of the one among whose members the micro-batches are dealt */
    int32_t count, index;
    bool uses_hooks; /* whether any call of accel_hooks_begin came before this worker's start */
};

void accel_describe_group(const accel_run *run, struct group_facts *facts);
/* From now on a loss ends the attempt. The text must outlive the run. */
accel_result accel_forgo_recovery(accel_run *run, const char *why);

/* Like accel_gather, with a part for each member of the group. */
accel_result accel_gather_present(accel_run *run, const void *data, uint64_t bytes,
                                  const void **all, const uint64_t **sizes);
/* Like accel_broadcast. A root of -1 is the group's first member. After a loss, or if the root is
 * absent, the bytes that arrive mean nothing. */
accel_result accel_broadcast_present(accel_run *run, void *data, uint64_t bytes, int root);

/* What accel_next_batch does first. If the dealing is then another, so is the mean's layout. */
accel_result accel_prepare_step(accel_run *run);
/* What accel_sync does first. Returns 0 if the sum is there, 1 if an early exchange has been put
 * off until the sync, 2 after a loss, or an error. Collective. */
int accel_exchange(accel_run *run, bool is_early);
/* If the members have changed since the dealing, forgets the step's micro-batches. */
bool accel_deal_again(accel_run *run);
