/* Makes the calls that its arguments name, right or wrong, then prints how the run closed.
 *
 * A word is CALL or CALL=NUMBER, and RANK:WORD is for that rank alone. The run has 4 samples in
 * steps of two micro-batches of 1, the parameter "w" and the state "m". */
#include <signal.h>

#include "tests/workers/toy.h"

struct context {
    accel_run *run;
    accel_tensor *parameter, *state;
    float values[2];
    double numbers[16];
};

/* As a program built against a later release would pass them. */
struct later_options {
    accel_options known;
    uint64_t unknown;
};

struct later_tensor {
    accel_tensor_spec known;
    uint64_t unknown;
};

static bool save_nothing(void *context, const void **data, uint64_t *bytes) {
    *data = context;
    *bytes = 0;
    return true;
}

static bool load_nothing(void *context, const void *data, uint64_t bytes) {
    (void)context, (void)data;
    return bytes == 0;
}

#define IS(name) (strcmp(call, name) == 0)

static bool register_something(struct context *context, const char *call, double number) {
    struct later_tensor later = {ACCEL_TENSOR(.name = "x", .data = context->values, .shape = {1}),
                                 0};
    accel_tensor_spec *spec = &later.known;
    if (IS("tensor_size")) {
        spec->size += (size_t)(int64_t)number;
    } else if (IS("tensor_unknown")) {
        spec->size = sizeof later;
        later.unknown = 1;
    } else if (IS("tensor_shape")) {
        spec->shape[0] = (uint64_t)number;
    } else if (IS("tensor_type")) {
        spec->type = (accel_type)number;
    } else if (IS("tensor_gradient_type")) {
        spec->gradient_type = (accel_type)number;
    } else if (IS("tensor_scope")) {
        spec->scope = (accel_scope)number;
    } else if (IS("tensor_twice")) {
        spec->name = "w";
    } else if (IS("tensor_no_data")) {
        spec->data = NULL;
    } else if (IS("bytes_size")) {
        accel_bytes_spec bytes =
            ACCEL_BYTES(.name = "b", .save = save_nothing, .load = load_nothing);
        bytes.size += (size_t)(int64_t)number;
        accel_state_bytes(context->run, &bytes);
        return true;
    } else if (!IS("parameter")) {
        return false;
    }
    accel_parameter(context->run, spec);
    return true;
}

static bool call_loop(struct context *context, const char *call, double number) {
    accel_run *run = context->run;
    if (IS("start"))
        accel_start(run);
    else if (IS("next_step"))
        accel_next_step(run);
    else if (IS("next_batch"))
        accel_next_batch(run);
    else if (IS("gradient"))
        accel_gradient(context->parameter);
    else if (IS("gradient_ready"))
        accel_gradient_ready(context->parameter);
    else if (IS("state_gradient"))
        accel_gradient(context->state);
    else if (IS("add"))
        accel_add(run, 0, number);
    else if (IS("sync"))
        accel_sync(run);
    else if (IS("mean_gradient"))
        accel_mean_gradient(context->parameter);
    else if (IS("has_gradient"))
        accel_has_gradient(context->parameter);
    else if (IS("learning_rate"))
        accel_learning_rate(run, (uint32_t)number);
    else if (IS("peek"))
        accel_peek(run, (uint64_t)number);
    else if (IS("end_of_stream"))
        accel_end_of_stream(run, (uint64_t)number);
    else if (IS("log"))
        accel_log(run, number > 0 ? "name" : "", 0);
    else if (IS("log_mean"))
        accel_log_mean(run, "name", number);
    else if (IS("rate"))
        accel_set_learning_rates(run, (double[]){0.5, number}, 2);
    else if (IS("hooks_begin"))
        accel_hooks_begin(run);
    else if (IS("hooks_end"))
        accel_hooks_end(run);
    else if (IS("abandon"))
        accel_abandon(run);
    else if (IS("request"))
        accel_request(run, (accel_request_kind)number);
    else
        return false;
    return true;
}

static bool call_other(struct context *context, const char *call, double number) {
    accel_run *run = context->run;
    const void *all = NULL;
    const uint64_t *sizes = NULL;
    if (IS("default"))
        accel_default(run, number > 0 ? "training.seed" : "training.sed", "1");
    else if (IS("pin"))
        accel_pin(run, "training.global_batch", "2", "its buffers hold two samples");
    else if (IS("save_as"))
        accel_save_as(run, (const char *[]){"step-1", "best", "other", "../best"}[(int)number]);
    else if (IS("late_state"))
        accel_state(run, &ACCEL_TENSOR(.name = "late", .data = context->numbers,
                                       .shape = {(uint64_t)number}));
    else if (IS("group_factor"))
        accel_group_factor(run, 0, number);
    else if (IS("eval_begin"))
        accel_eval_begin(run, (uint64_t)number, 1, 1);
    else if (IS("eval_next"))
        accel_eval_next(run);
    else if (IS("eval_add"))
        accel_eval_add(run, context->numbers);
    else if (IS("eval_end"))
        accel_eval_end(run, context->numbers);
    else if (IS("barrier"))
        accel_barrier(run);
    else if (IS("sum"))
        accel_sum(run, context->numbers, (uint64_t)number);
    else if (IS("max"))
        accel_max(run, context->numbers, (uint64_t)number);
    else if (IS("broadcast"))
        accel_broadcast(run, context->numbers, 8, (int)number);
    else if (IS("gather"))
        accel_gather(run, context->numbers, 8, &all, &sizes);
    else
        return false;
    return true;
}

static void obey(struct context *context, char *word) {
    if (word[0] >= '0' && word[0] <= '9') {
        if (strtol(word, &word, 10) != accel_rank(context->run))
            return;
        word++;
    }
    char *equals = strchr(word, '=');
    double number = equals ? strtod(equals + 1, NULL) : 1;
    if (equals)
        *equals = '\0';
    if (strncmp(word, "open_", 5) != 0 && !register_something(context, word, number) &&
        !call_loop(context, word, number) && !call_other(context, word, number))
        abort();
}

static void adopt_nothing(void *context, const accel_tensor_spec *saved) {
    (void)context, (void)saved;
}

int main(int argc, char **argv) {
    signal(SIGTERM, SIG_IGN); /* so that every rank gets to report, whichever fails first */
    struct later_options options = {
        ACCEL_OPTIONS(.samples = (uint64_t)argument(argv, "open_samples", 4),
                      .flags = (uint64_t)argument(argv, "open_flags", 0),
                      .adopt = argument(argv, "open_adopt", 0) ? adopt_nothing : NULL),
        (uint64_t)argument(argv, "open_unknown", 0)};
    options.known.size += (size_t)argument(argv, "open_size", 0);
    struct context context = {0};
    accel_open(&options.known, &context.run);
    if (argument(argv, "open_null", 0)) {
        accel_close(context.run);
        context.run = NULL;
    }
    accel_run *run = context.run;
    accel_default(run, "training.micro_batch", "1");
    accel_default(run, "training.global_batch", "2");
    context.parameter = accel_parameter(
        run, &ACCEL_TENSOR(.name = "w", .data = context.values, .flags = ACCEL_SCALAR));
    context.state = accel_state(
        run, &ACCEL_TENSOR(.name = "m", .data = context.values + 1, .flags = ACCEL_SCALAR));
    for (int i = 1; i < argc; i++)
        obey(&context, argv[i]);
    accel_result result = accel_close(run);
    printf("result %d%s%s\n", (int)result, result < 0 ? ": " : "", result < 0 ? accel_error() : "");
    return accel_exit_status(result);
}
