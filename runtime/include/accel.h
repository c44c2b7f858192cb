/* libaccel: the bookkeeping of a training loop, with the same weights on any number of workers.
 *
 *     accel_open(&ACCEL_OPTIONS(.samples = count), &run);
 *     accel_tensor *w = accel_parameter(run, &ACCEL_TENSOR(.name = "w", .data = p, .shape = {n}));
 *     accel_start(run);
 *     while ((step = accel_next_step(run))) {
 *         while ((batch = accel_next_batch(run)))
 *             accel_add(run, backward(batch, step->loss_scale, accel_gradient(w)),
 *                       batch->count);
 *         if (accel_sync(run))
 *             update(p, accel_mean_gradient(w), step->learning_rate);
 *     }
 *     return accel_exit_status(accel_close(run));
 *
 * The first error sticks: every later call fails too, the loops end, and accel_close returns it.
 * Every call accepts the NULL that a failed call returned. One thread at a time may use a run.
 * Every rank must make the calls marked "collective", in the same order. See accel(3). */
#ifndef ACCEL_H
#define ACCEL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* ACCEL_SIZED makes a struct whose address can be passed; the fields that are left out are zero.
 * C++ wants the fields in the order of their declaration. The C++ definition ends this file. */
#ifdef __cplusplus
template <typename T> const T &accel_addressable(const T &value) {
    return value;
}
extern "C" {
#else
#define ACCEL_SIZED(type, ...) ((type){.size = sizeof(type), __VA_ARGS__})
#endif

typedef struct accel_run accel_run;
typedef struct accel_tensor accel_tensor;
struct accel_tensor_spec;

typedef enum accel_result {
    ACCEL_OK = 0,
    ACCEL_STOPPED = 1,         /* from accel_close: saved before the end, and can be resumed */
    ACCEL_ERROR_USAGE = -1,    /* a bad argument, or a call out of order */
    ACCEL_ERROR_SETTINGS = -2, /* wrong in themselves, or not the checkpoint's */
    ACCEL_ERROR_MEMORY = -3,
    ACCEL_ERROR_SYSTEM = -4,     /* a file or the launcher cannot be reached */
    ACCEL_ERROR_CHECKPOINT = -5, /* none is usable, or the last one could not be written */
    ACCEL_ERROR_NOT_FINITE = -6, /* the gradient holds an infinity or a NaN */
    ACCEL_ERROR_MISMATCH = -7,   /* the ranks disagree on what they are doing */
    ACCEL_ERROR_PEER = -8,       /* another worker failed */
    ACCEL_ERROR_HARDWARE = -9, /* a GPU, the network or a check failed; the launcher may restart */
} accel_result;

/* ---- Opening and closing ---- */

/* For `samples`, when the data's length is unknown. */
#define ACCEL_STREAM UINT64_MAX

typedef struct accel_options {
    size_t size;      /* sizeof(accel_options) */
    uint64_t samples; /* in one epoch */
    /* The factor on the peak rate, as a pure function. It makes `custom` the default
     * scheduler.kind. */
    double (*schedule)(void *context, uint64_t tick, uint64_t total);
    void *schedule_context;
    /* Any of ACCEL_OVERWRITES_GRADIENTS and the ACCEL_ALLOWS_ flags below */
    uint64_t flags;
    /* The cudaStream_t on which the program uses its ACCEL_CUDA tensors; NULL for the default one.
     * Not cudaStreamPerThread.
     */
    void *stream;
    /* For state that is made lazily. accel_start calls it on every rank for each saved state tensor
     * that is not registered, with its name, type and shape; it may then call accel_state. */
    void (*adopt)(void *context, const struct accel_tensor_spec *saved);
    void *adopt_context;
} accel_options;

/* The backward pass sets every element of the gradient buffers, so they need no zeroing. */
#define ACCEL_OVERWRITES_GRADIENTS UINT64_C(1)

/* A worker's micro-batches need not have consecutive numbers, and the program makes no collective
 * call among them except through this library. A large gradient then needs less memory, and is
 * exchanged while the program computes. The result is the same. */
#define ACCEL_ALLOWS_ROUNDS UINT64_C(32)

/* The optimizer treats each parameter apart, and the program uses accel_owns, accel_optimizer_state
 * and accel_share_update. `training.shard = optimizer` is refused without this. */
#define ACCEL_ALLOWS_SHARDING UINT64_C(64)

/* The other workers may go on when one is lost, and its replacement gets the state from them. The
 * program then only sees more micro-batches, some of them repeats and not those that accel_peek
 * foretold. So it calls accel_next_batch and accel_eval_next until they give NULL, which makes them
 * collective, and keeps no sums of its own over those loops. See accel-recovery(7). */
#define ACCEL_ALLOWS_RECOVERY UINT64_C(128)

#define ACCEL_OPTIONS(...) ACCEL_SIZED(accel_options, __VA_ARGS__)

/* Joins the job; without a launcher the process is its only worker. Call accel_close whether or
 * not this succeeds. */
accel_result accel_open(const accel_options *options, accel_run **run);

/* Before accel_start: takes other options, and forgets what accel_default has set. A launch has one
 * run, so this is the way to change one's mind. Pins and what is registered stay. */
accel_result accel_reopen(accel_run *run, const accel_options *options);

/* Frees the run. ACCEL_OK if training finished (or took no step), ACCEL_STOPPED, or the first
 * error. Closing in the middle of the loop saves nothing, and fails the job. */
accel_result accel_close(accel_run *run);

/* ACCEL_OK, ACCEL_STOPPED or the first error, so far. */
accel_result accel_status(const accel_run *run);

/* For a program that cannot go on, although its registered state is sound. It has the last finished
 * step saved, as if another worker had failed. Only accel_close may follow. */
void accel_abandon(accel_run *run);

/* What this thread's last error was. It outlives accel_close. */
const char *accel_error(void);

/* What main() should return: 0 (also after ACCEL_REQUEST_STOP), 2 for wrong settings, 128+N after
 * stop signal N, 75 after a stop that the launcher asked for, otherwise 1. */
int accel_exit_status(accel_result result);

/* Checks every byte of one checkpoint's folder. Needs no run. */
accel_result accel_verify(const char *checkpoint);

const char *accel_version(void);
int accel_rank(const accel_run *run);
int accel_workers(const accel_run *run);
const char *accel_run_dir(const accel_run *run);
/* The steps that are finished, those before a resume included. */
uint64_t accel_steps_done(const accel_run *run);

/* ---- Settings ---- */

/* The program's own default for a [training], [scheduler] or [checkpoint] setting, which a file,
 * the environment or a flag overrides. Before accel_start. */
accel_result accel_default(accel_run *run, const char *name, const char *value);

/* Like accel_default, for a setting that the program depends on, as when it has sized its buffers
 * by training.micro_batch. Any other value is refused; the message includes `why`, if given. */
accel_result accel_pin(accel_run *run, const char *name, const char *value, const char *why);

/* A setting's value as text, or NULL if it has none. After accel_start it is the resolved one. */
const char *accel_setting(accel_run *run, const char *name);

/* training.seed, for initialising the weights. */
uint64_t accel_seed(const accel_run *run);

/* ---- What is saved: register it all before accel_start, in the same order on every rank ---- */

typedef enum accel_type {
    ACCEL_F32,
    ACCEL_F16,
    ACCEL_BF16,
    ACCEL_F64,
    ACCEL_I64,
    ACCEL_I32,
    ACCEL_I16,
    ACCEL_I8,
    ACCEL_U8,
    ACCEL_BOOL,
} accel_type;

typedef enum accel_device { ACCEL_HOST, ACCEL_CUDA } accel_device;

/* The GPU that this worker is to use, for cudaSetDevice. Call it before any use of CUDA. Negative,
 * with accel_error saying why, if there is none. */
int accel_gpu(void);

typedef enum accel_scope {
    ACCEL_REPLICATED, /* equal on all ranks; changes only between accel_sync and accel_next_step */
    ACCEL_PER_WORKER, /* each rank's own; ties the run to its worker count */
} accel_scope;

/* A parameter that is saved with the model but has no gradient. */
#define ACCEL_FROZEN UINT64_C(2)
/* Changes outside the update, as BatchNorm's statistics do. Rank 0's copy is saved. */
#define ACCEL_CHANGES_IN_FORWARD UINT64_C(4)
/* One element with no dimensions. Without this, a missing shape is an error. */
#define ACCEL_SCALAR UINT64_C(8)
/* Replicated state that older checkpoints lack. Resuming from one keeps rank 0's present value. */
#define ACCEL_OPTIONAL UINT64_C(16)

#define ACCEL_MAX_DIMENSIONS 8

typedef struct accel_tensor_spec {
    size_t size; /* sizeof(accel_tensor_spec) */
    const char *name;
    void *data; /* contiguous, and stays in place until accel_close or accel_move */
    uint64_t shape[ACCEL_MAX_DIMENSIONS];
    uint32_t dimensions; /* 0: as many as `shape` has before its first zero */
    accel_type type;
    accel_device device; /* of its gradient too; the same for all that have one */
    accel_scope scope;
    uint32_t group;           /* the program's own note of what to give accel_learning_rate */
    accel_type gradient_type; /* ACCEL_F32, ACCEL_F16 or ACCEL_BF16; always summed in f32 */
    void *gradient;           /* the program's own buffer, or NULL for the runtime's */
    uint64_t flags;
} accel_tensor_spec;

#define ACCEL_TENSOR(...) ACCEL_SIZED(accel_tensor_spec, __VA_ARGS__)

/* Saved, and has a gradient. */
accel_tensor *accel_parameter(accel_run *run, const accel_tensor_spec *spec);
/* Saved only: an optimizer's moments, for example. With `adopt`, every rank may also register more
 * between accel_sync and accel_next_step. */
accel_tensor *accel_state(accel_run *run, const accel_tensor_spec *spec);
/* Whether this worker keeps the parameter's optimizer state, gets its mean gradient and updates it.
 * Always true unless the run is sharded. Register every trained parameter before the first call. */
bool accel_owns(accel_tensor *parameter);
/* Like accel_state, for state that belongs to one parameter. Only its owners register it. */
accel_tensor *accel_optimizer_state(accel_tensor *parameter, const accel_tensor_spec *spec);
/* The tensor's data now lies elsewhere on its device. Between accel_sync and accel_next_step, once
 * this rank has asked to finish, or after the loop. */
accel_result accel_move(accel_tensor *tensor, void *data);

/* State that the program serialises itself, in any number of bytes. Both functions return false
 * to fail the run. The bytes that `save` points to are copied before the next callback. When a stop
 * is short of time, `save` is also tried in mid-step, and false then lets the step go on. */
typedef struct accel_bytes_spec {
    size_t size; /* sizeof(accel_bytes_spec) */
    const char *name;
    bool (*save)(void *context, const void **data, uint64_t *bytes);
    bool (*load)(void *context, const void *data, uint64_t bytes);
    void *context;
    accel_scope scope;
    uint32_t reserved; /* 0 */
    uint64_t flags;    /* ACCEL_CHANGES_IN_FORWARD, ACCEL_OPTIONAL, or 0 */
} accel_bytes_spec;

#define ACCEL_BYTES(...) ACCEL_SIZED(accel_bytes_spec, __VA_ARGS__)

accel_tensor *accel_state_bytes(accel_run *run, const accel_bytes_spec *spec);

/* A resume reads the saved names without this dotted part: with "wrapper", what was saved as
 * "encoder.wrapper.weight" is found as "encoder.weight". Before accel_start. */
accel_result accel_ignore_in_names(accel_run *run, const char *part);

#define ACCEL_MAX_GROUPS 4096

/* A group's rate is the schedule's times `factor`, which is 1 unless set. Before accel_start. */
accel_result accel_group_factor(accel_run *run, uint32_t group, double factor);

/* Records something else that the bits depend on, such as a thread count, so that a resume warns if
 * it has changed. Before accel_start. */
accel_result accel_depends_on(accel_run *run, const char *what, const char *value);

/* Optional: adds bytes to the fingerprint of the data, such as its labels or its files' names. The
 * run warns if that differs between ranks, or from a checkpoint's. Before accel_start. */
accel_result accel_fingerprint_data(accel_run *run, const void *data, uint64_t bytes);

/* Loads the newest sound checkpoint, or else copies rank 0's values to all. Collective. */
accel_result accel_start(accel_run *run);

/* ---- The loop. Its structs belong to the run; later releases may add fields at the end. ---- */

typedef struct accel_step {
    size_t size;
    uint64_t number;        /* from 1 */
    uint64_t update;        /* which update this step makes, from 1; skipped steps do not count */
    uint64_t epoch;         /* from 0 */
    uint64_t total_steps;   /* 0 if unknown */
    uint64_t micro_batches; /* of all workers together */
    uint64_t samples;       /* likewise; for a stream, final after accel_sync */
    double learning_rate;
    double loss_scale;
    /* Set by accel_sync: */
    double loss; /* the mean; NaN if `weight` is 0 */
    double weight;
    double gradient_norm; /* before clipping */
    bool skipped;         /* true from the start of the step, if training.skip_steps has it */
    bool ends_epoch;      /* known from the start of the step, except for a stream */
    uint8_t reserved[6];
} accel_step;

typedef struct accel_batch {
    size_t size;
    const uint64_t *indices; /* of the samples; for a stream, consecutive positions in it */
    uint64_t count;
    uint64_t seed; /* for dropout and augmentation: the same whichever worker gets the batch */
    uint64_t step; /* the number of its step; 0 in an evaluation */
    uint64_t epoch;
    uint64_t number; /* among all workers' micro-batches of the step or evaluation, from 0 */
    /* It is another worker's, and is computed here only to compare (training.audit_every). Treat it
     * as any other: the runtime drops its gradient, its loss and what it logs. */
    bool is_audit;
    uint8_t reserved[7];
} accel_batch;

/* Finishes the previous step, saves if that is due, and begins the next. NULL when training has
 * finished, stopped or failed. Collective. If every rank has asked to stop or finish, it may also
 * be called before accel_sync, and then gives that step up; a stop is refused if the step may
 * have changed registered state. */
const accel_step *accel_next_step(accel_run *run);

/* This worker's next micro-batch of the step, or NULL. A worker may get none. */
const accel_batch *accel_next_batch(accel_run *run);

/* Optional: the micro-batch's samples are loaded. The time since accel_next_batch then counts as
 * the data phase, so that a slow loader is told from a slow model. */
accel_result accel_data_ready(accel_run *run);

/* Where to add the gradient of the micro-batch's summed loss times the step's loss_scale. Ask again
 * for each micro-batch, since it moves. A parameter that is not asked for contributes zero, unless
 * it has the program's own buffer, which is always read. */
void *accel_gradient(accel_tensor *parameter);

/* Optional: the micro-batch adds no more to the parameter's gradient, which may now leave while the
 * backward pass goes on. Gradients leave in the reverse order of their registration, so call it
 * also for a parameter that gets none. The buffer must stay as it is until accel_add. */
accel_result accel_gradient_ready(accel_tensor *parameter);

/* Ends the micro-batch. `loss` is summed and unscaled; `weight` counts its samples or tokens. */
accel_result accel_add(accel_run *run, double loss, double weight);

/* Forms the mean gradient over all workers, unscaled and clipped. True if the program should now
 * apply it; false if the step is skipped, or on an error. Collective. */
bool accel_sync(accel_run *run);

/* Valid until accel_next_step. A parameter's own buffer receives it too, in that buffer's type.
 * In a skipped step it is zero, or holds the overflow. Only a parameter's owners get it. */
const float *accel_mean_gradient(accel_tensor *parameter);

/* With ACCEL_ALLOWS_SHARDING, once this worker has updated the parameters that it owns: gives it
 * the new values of the others. Not needed in a skipped step. Collective. */
accel_result accel_share_update(accel_run *run);

/* After accel_sync: whether any rank gave the parameter a gradient in this step. */
bool accel_has_gradient(accel_tensor *parameter);

double accel_learning_rate(accel_run *run, uint32_t group);

/* For a program with a scheduler of its own: the rates of its groups in this step. The first goes
 * to the metrics, and the run fails if the ranks' rates differ. Before the step's hooks. */
accel_result accel_set_learning_rates(accel_run *run, const double *rates, uint32_t groups);

/* For prefetching: the micro-batch that accel_next_batch will give this worker after `ahead` others
 * (at most 65536), in this step or a later one. NULL past the run's end. Valid until the next peek.
 * For a stream it assumes that the epoch goes on. */
const accel_batch *accel_peek(accel_run *run, uint64_t ahead);

/* Before accel_add: the stream had only `found` of this micro-batch's items, perhaps none. The
 * epoch ends with this step. With none, the micro-batch's gradient buffers need not be set. */
accel_result accel_end_of_stream(accel_run *run, uint64_t found);

/* Before accel_add, where an index stands for a group of samples: how many the micro-batch really
 * had. It changes only the step's `samples`, and so the metrics. */
accel_result accel_count_samples(accel_run *run, uint64_t samples);

/* Adds a value to the step's line in metrics.jsonl. Inside a micro-batch it is a sum, which is
 * totalled over the step and divided by its weight, as the loss is. Elsewhere in the step it is
 * recorded as it is: the one that a single worker would have logged last, and the lowest rank's of
 * those. After the loop, rank 0's is printed and goes to events.jsonl. */
accel_result accel_log(accel_run *run, const char *name, double value);

/* Logs a mean over the micro-batch, before or after its accel_add. The step's line gets the mean
 * over the micro-batches that log it, by their weights. Elsewhere it is accel_log_value. */
accel_result accel_log_mean(accel_run *run, const char *name, double value);

/* Logs a finished figure, such as an evaluation's, as it is. It may come anywhere after
 * accel_start. Before the loop it joins step 1's line, or on a resume is only printed. After a
 * finished loop, rank 0's goes to a last line of its own. */
accel_result accel_log_value(accel_run *run, const char *name, double value);

typedef enum accel_request_kind {
    ACCEL_REQUEST_SAVE = 1,   /* save and go on */
    ACCEL_REQUEST_STOP = 2,   /* save and leave the loop; the next start resumes */
    ACCEL_REQUEST_FINISH = 4, /* save and leave the loop; the run is complete */
} accel_request_kind;

/* Any one rank may ask. All act on it at the next accel_next_step. */
accel_result accel_request(accel_run *run, accel_request_kind request);

/* Whether a signal, the launcher or another worker's failure is going to end the loop at the next
 * accel_next_step. Long work between steps can then be cut short. */
bool accel_stop_is_pending(accel_run *run);

/* Writes the registered state, as it is now, to checkpoints/NAME, which it replaces atomically and
 * which is never pruned or resumed from. The name has up to 63 letters, digits, "-" and "_". True
 * once it is on disk. If only the writing failed, accel_error says why and the run may go on.
 * Collective; anywhere after accel_start but inside a micro-batch. */
bool accel_save_as(accel_run *run, const char *name);

/* Tells the supervisor that the next `seconds` (or INFINITY) without progress are no hang. Holds
 * until then, until the next step begins, or until it is called with 0. */
accel_result accel_long_work(accel_run *run, double seconds);

/* ---- Hooks: work after the update that is done at least once for each step ----
 *
 *     do {
 *         if ((step = accel_hooks_begin(run))) {
 *             evaluate_and_report(step);
 *             accel_hooks_end(run);
 *         }
 *     } while (train_one_step(run));
 */

/* After the update, gives the step. Straight after accel_start it gives the step whose hooks a
 * failure cut short, or NULL if there is none. The mean gradient is gone. Collective. */
const accel_step *accel_hooks_begin(accel_run *run);
/* Returns once every rank has done its hooks. Until then a rescue saves the state that they began
 * with, and the next start does them again. Collective. */
accel_result accel_hooks_end(accel_run *run);

/* ---- Evaluation: at any point after accel_start, with no effect on training ---- */

/* Begins a pass over `samples` in order, shared among the workers, that totals `values` numbers.
 * `batch` may be 0 for training.micro_batch. */
accel_result accel_eval_begin(accel_run *run, uint64_t samples, uint64_t batch, uint64_t values);
const accel_batch *accel_eval_next(accel_run *run);
/* Ends a batch with its `values` sums. */
accel_result accel_eval_add(accel_run *run, const double *sums);
/* Gives every rank the totals, which do not depend on the worker count. Collective. */
accel_result accel_eval_end(accel_run *run, double *totals);

/* ---- Collectives for the program's own use. Their results may depend on the worker count. ---- */

accel_result accel_barrier(accel_run *run);
accel_result accel_sum(accel_run *run, double *values, uint64_t count);
accel_result accel_max(accel_run *run, double *values, uint64_t count);
accel_result accel_broadcast(accel_run *run, void *data, uint64_t bytes, int root);
/* `*all` is every rank's bytes end to end, and `*sizes` has one entry per rank. Both are valid
 * until the next accel_gather. */
accel_result accel_gather(accel_run *run, const void *data, uint64_t bytes, const void **all,
                          const uint64_t **sizes);

#ifdef __cplusplus
}

/* In C++, -Wextra warns of the fields that ACCEL_SIZED leaves out on purpose, and points at the
 * closing brace. The warning is turned off for that brace alone, so the caller's arguments and
 * other code keep theirs. Default member initialisers would make the structs non-trivial. */
#if defined(__clang__)
/* clang-format off */
#define ACCEL_SIZED(type, ...)                                               \
    accel_addressable(type{.size = sizeof(type), __VA_ARGS__                 \
        _Pragma("clang diagnostic push")                                     \
        _Pragma("clang diagnostic ignored \"-Wmissing-field-initializers\"") \
    } _Pragma("clang diagnostic pop"))
/* clang-format on */
#else
/* g++ allows no pragma inside an expression, but spares the tokens of a system header. This pragma
 * holds to the end of the file, so nothing else may follow it. */
#if defined(__GNUC__) && __INCLUDE_LEVEL__ > 0
#pragma GCC system_header
#endif
#define ACCEL_SIZED(type, ...) accel_addressable(type{.size = sizeof(type), __VA_ARGS__})
#endif
#endif

#endif
