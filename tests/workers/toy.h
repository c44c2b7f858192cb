/* What the test trainers share: NAME=VALUE arguments, and a model whose gradient depends on the
 * weights, the samples and the seed, with magnitudes so mixed that any change of order shows. */
#pragma once

#include <accel.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "examples/common/random.h"
#include "runtime/store/checksum.h"

static inline const char *text_argument(char **argv, const char *name, const char *otherwise) {
    size_t size = strlen(name);
    for (char **word = argv + 1; *word; word++)
        if (strncmp(*word, name, size) == 0 && (*word)[size] == '=')
            return *word + size + 1;
    return otherwise;
}

static inline int64_t argument(char **argv, const char *name, int64_t otherwise) {
    const char *text = text_argument(argv, name, NULL);
    return text ? strtoll(text, NULL, 10) : otherwise;
}

struct toy {
    size_t count;
    float *weights, *momentum;
    accel_tensor *tensor;
};

/* Gives defaults too: micro-batch 2, global batch 8, 2 epochs. */
static inline struct toy toy_make(accel_run *run, size_t count) {
    struct toy toy = {count, calloc(count, sizeof(float)), calloc(count, sizeof(float)), NULL};
    if (!toy.weights || !toy.momentum)
        abort();
    accel_default(run, "training.micro_batch", "2");
    accel_default(run, "training.global_batch", "8");
    accel_default(run, "training.epochs", "2");
    uint64_t random = accel_seed(run);
    random_fill(toy.weights, count, 1, &random);
    return toy;
}

/* Makes one, and registers "weights" and "momentum". */
static inline struct toy toy_register(accel_run *run, size_t count) {
    struct toy toy = toy_make(run, count);
    toy.tensor = accel_parameter(
        run, &ACCEL_TENSOR(.name = "weights", .data = toy.weights, .shape = {count}));
    accel_state(run, &ACCEL_TENSOR(.name = "momentum", .data = toy.momentum, .shape = {count}));
    return toy;
}

/* Adds the batch's gradient, and returns its summed loss. */
static inline double toy_backward(const struct toy *toy, const accel_batch *batch) {
    float *gradient = accel_gradient(toy->tensor);
    double loss = 0;
    for (uint64_t sample = 0; sample < batch->count; sample++) {
        uint64_t random = batch->seed ^ batch->indices[sample];
        for (size_t i = 0; i < toy->count; i++) {
            uint64_t bits = random_next(&random);
            float error = toy->weights[i] - (float)(bits >> 40) / (float)(1 << (16 + bits % 12));
            gradient[i] += error;
            loss += (double)error * error;
        }
    }
    return loss;
}

static inline void toy_update(struct toy *toy, const accel_step *step) {
    const float *gradient = accel_mean_gradient(toy->tensor);
    for (size_t i = 0; i < toy->count; i++) {
        toy->momentum[i] = 0.9F * toy->momentum[i] + gradient[i];
        toy->weights[i] -= (float)step->learning_rate * toy->momentum[i];
    }
}

/* Prints "done steps=N digest=HEX" on rank 0 if the run finished, closes it, and returns what main
 * should. */
static inline int toy_close(struct toy *toy, accel_run *run) {
    if (accel_status(run) == ACCEL_OK && accel_rank(run) == 0)
        printf("done steps=%" PRIu64 " digest=%016" PRIx64 "\n", accel_steps_done(run),
               (uint64_t)XXH3_64bits(toy->weights, toy->count * sizeof(float)));
    accel_result result = accel_close(run);
    if (result < 0)
        fprintf(stderr, "error %d: %s\n", (int)result, accel_error());
    free(toy->weights);
    free(toy->momentum);
    return accel_exit_status(result);
}
