/* The run, as the files that implement accel.h share it. */
#pragma once

#include "runtime/api/checks.h"
#include "runtime/api/recipe.h"
#include "runtime/api/recovery.h"
#include "runtime/api/step.h"
#include "runtime/gradients/gradients.h"
#include "runtime/metrics/journal.h"
#include "runtime/metrics/logbook.h"
#include "runtime/protocol/result.h"
#include "runtime/recovery/saver.h"

/* Bits, so that a call can name the states that it is allowed in. */
enum run_state {
    RUN_OPENED = 1,
    RUN_BETWEEN_STEPS = 2,
    RUN_IN_STEP = 4,
    RUN_IN_BATCH = 8,
    RUN_UPDATING = 16, /* after the sync: the program may be changing its state */
    RUN_ENDED = 32,
    RUN_IN_HOOKS = 64, /* the state is this step's, but the step is not finished */
    RUN_STEP_OPEN = RUN_IN_STEP | RUN_IN_BATCH | RUN_UPDATING | RUN_IN_HOOKS,
    RUN_STARTED = RUN_BETWEEN_STEPS | RUN_STEP_OPEN | RUN_ENDED,
    RUN_ANY = RUN_OPENED | RUN_STARTED,
};

struct evaluation {
    bool active, batch_open;
    double *totals; /* NULL until the ranks' sums have been added up */
    uint32_t group; /* among whose members the batches are shared */
    uint64_t samples, batch_size;
    struct range remaining;
    struct tree_sum sum;
    accel_batch batch;
    uint64_t *indices;
    enum phase interrupted;
};

/* What lasts as long as the process. */
struct accel_run {
    accel_options options;
    enum run_state state;
    int result; /* ACCEL_OK, ACCEL_STOPPED or the first error */
    struct fault fault;

    struct settings settings;
    struct recipe recipe;
    struct registry registry;
    double *group_factors;
    const char *why_ranges; /* from accel_keep_ranges, or NULL */
    uint64_t run_id;
    uint64_t generation; /* one more than that of the checkpoint it resumed from */
    json_t *environment;
    char *model_config;    /* from accel_describe_model, or NULL */
    json_t *ignored_parts; /* of saved names; used as a set */
    struct {
        size_t tensors;
        uint64_t hash;
    } registered; /* what the ranks last compared */

    struct link link;
    struct device *gpu; /* NULL unless a tensor lies on one */
    struct group group;
    struct recovery recovery;
    enum dealing dealing;
    uint64_t lent_floats; /* of the program's memory, for the mean */
    struct start *start;  /* from accel_recall until accel_start */
    struct saver saver;
    struct journal journal;
    struct logbook logbook;
    struct checks checks;

    struct cursor cursor; /* after the last finished step */
    struct step step;
    struct evaluation evaluation;
    struct buffer gathered_bytes, gathered_sizes, user_metrics;

    unsigned requests;
    uint32_t save_requests_seen;
    int64_t last_save_ns, last_boundary_ns;
    bool marks_data;   /* the program calls accel_data_ready */
    bool hooks_due;    /* from a resume in the middle of a step's hooks, until they end */
    bool missed_hooks; /* another rank failed on its way to them */
    bool finished_early;
    /* At this process's request, which may come with other weights for a saved step. */
    bool finishing;
    bool warned_of_schedule_end, warned_of_dropped_values;
};

/* run.c */

enum service run_service(const accel_run *run);
/* Copies a struct that carries its size, from a program built against any release. */
int read_sized(void *out, size_t size, const void *in, const char *type, struct fault *fault);

/* start.c */

void run_forget_start(accel_run *run);
/* The parts of a start that need no peer. `saved` may be NULL. */
void run_adopt(accel_run *run, const char *name, const struct layout *layout);
int run_resolve_recipe(accel_run *run, const struct manifest *saved);
int run_allocate(accel_run *run);

/* errors.c */

/* 0 if the run is sound and in one of `states`; otherwise the error, which has been recorded. */
int run_expect(accel_run *run, unsigned states, const char *call);

/* Passes `result` on. An error becomes the run's, with `run->fault` as its message, and reaches the
 * launcher. */
int run_record(accel_run *run, int result);

const char *run_expected_call(const accel_run *run);
/* What accel_error gives on this thread. */
struct fault *last_error(void);

/* Makes `run->fault` what accel_error gives, and leaves the run as it is. */
void run_note_error(const accel_run *run);

#define run_refuse(run, ...) run_record(run, fail_as(ACCEL_ERROR_USAGE, &(run)->fault, __VA_ARGS__))

/* agreement.c */

/* Fails, showing the first difference, unless all ranks have set up the same run. Collective. */
int run_check_agreement(accel_run *run);
/* A hash of as much of that as can change after the start. */
uint64_t run_agreement_hash(accel_run *run);

/* sharding.c */

/* Gives each trained parameter its owners, unless that has been done. */
int run_choose_owners(accel_run *run);
/* Likewise for a call about `parameter`. False after an error, which has been recorded. */
bool run_knows_owners(accel_tensor *parameter, const char *call);
void run_announce_sharding(const accel_run *run);
/* Refuses `call` while the ranks' weights differ, between the update and its sharing. */
int run_expect_shared_update(accel_run *run, const char *call);

/* dealing.c */

/* Chooses the dealing, and makes the first group's gradients. Collective. */
int run_begin_dealing(accel_run *run);
/* Makes a later group's in place of those. Collective. */
int run_renew_gradients(accel_run *run);
void run_announce_dealing(const accel_run *run);
/* From here on the micro-batches are dealt among these members. */
void run_deal(accel_run *run, const struct members *members);
struct share run_share(const accel_run *run, uint64_t micro_batches, int index);

/* exchange.c */

/* Before each try at a step's micro-batches: fits the dealing and the gradients to those who are
 * present, or waits for the others. Collective, but only after a loss. */
int run_prepare_step(accel_run *run);
/* Whether the gradients can still be summed. If not, the rest of this try is of no use. */
bool run_can_exchange(const accel_run *run);
/* Forgets the step's micro-batches, for another try among those who are present. */
void run_deal_again(accel_run *run);

enum exchange { EXCHANGED, EXCHANGE_PUT_OFF, EXCHANGE_LOST };

/* Sums the step's gradients and losses. `is_early`: at the end of the micro-batches, before the
 * program has asked for that. Returns one of the above, or an error. Collective. */
int run_exchange(accel_run *run, bool is_early);

/* boundary.c */

/* What the ranks tell each other besides the program's requests. */
struct pooled {
    unsigned news;
    int stop_signal; /* the lowest rank's */
};

/* Gives every rank the others' requests and logged values. Collective. */
int run_pool(accel_run *run, enum call_kind kind, struct pooled *pooled);

/* hooks.c */

/* What a manifest keeps of a step whose hooks have not ended, and the reverse. */
json_t *run_describe_open_step(const accel_run *run);
int run_reopen_step(accel_run *run, json_t *described);

/* saving.c */

bool run_save_is_due(accel_run *run);
/* Between two steps: tells the saver when the next save is likely. */
void run_forecast_save(accel_run *run);
/* True once for each USR1 or request of the launcher's. */
bool run_take_save_signal(accel_run *run);
/* Saves the last finished step. Collective. */
int run_save(accel_run *run, enum checkpoint_kind kind);
/* Likewise from a loss until the saver is reopened: rank 0 writes, and training waits. `name` is
 * that of a named checkpoint, or NULL. It may give NOT_CONFIRMED or, if only the writing has
 * failed, ACCEL_ERROR_CHECKPOINT. */
int run_save_shorthanded(accel_run *run, enum checkpoint_kind kind, const char *name);
/* The manifest of the present state, without its files. */
struct manifest run_describe_state(accel_run *run, enum checkpoint_kind kind);
/* Saves with no help from the others. */
int run_save_alone(accel_run *run, struct fault *fault);
/* In a sharded run every survivor does this first. */
int run_leave_shards(accel_run *run, struct fault *fault);

/* rescue.c */

/* For calls that wait for peers or for a GPU: records the result, and then takes part in a rescue
 * if the error has left the last finished step sound. */
int run_settle(accel_run *run, int result);
/* As a step is finished: notes the state, to tell later whether it is still that step's. */
void run_mark_state(accel_run *run);
/* Whether it still is, as far as can be told. `has_computed`: a micro-batch may have run since. */
bool run_state_is_unchanged(const accel_run *run, bool has_computed, struct fault *why_not);
/* Called between batches: ACCEL_ERROR_PEER, settled, if the launcher wants this step given up. */
int run_check_abort(accel_run *run);

/* step.c */

void run_begin_step(accel_run *run);

/* evaluation.c */

void evaluation_free(struct evaluation *evaluation);
