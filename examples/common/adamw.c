#include "examples/common/adamw.h"

#include <math.h>
#include <stdio.h>
#include <xxhash.h>

#include "examples/common/random.h"
#include "examples/common/support.h"

#ifdef __clang__ /* which warns of loops that it leaves scalar, as it must under a sanitizer */
#pragma clang diagnostic ignored "-Wpass-failed"
#endif

#define BETA1 0.9F
#define BETA2 0.999F
#define EPSILON 1e-8F
#define WEIGHT_DECAY 0.01
/* The averages of an unused weight decay into subnormal numbers, which are very slow. */
#define NEGLIGIBLE 1e-30F

void weights_init(struct weights *weights, size_t rows, size_t columns, float bound,
                  uint64_t *random) {
    size_t count = columns > 0 ? rows * columns : rows;
    *weights = (struct weights){
        .values = allocate(count, sizeof(float)), .rows = rows, .columns = columns, .count = count};
    random_fill(weights->values, count, bound, random);
}

static accel_tensor_spec describe(const struct weights *weights, const char *name, float *data) {
    return ACCEL_TENSOR(.name = name, .data = data, .shape = {weights->rows, weights->columns},
                        .device = weights->device);
}

void weights_register(struct weights *weights, accel_run *run, const char *name) {
    accel_tensor_spec spec = describe(weights, name, weights->values);
    weights->name = name;
    weights->tensor = accel_parameter(run, &spec);
}

void weights_register_state(struct weights *weights, float *mean, float *variance) {
    char name[128];
    snprintf(name, sizeof name, "adam.m.%s", weights->name);
    accel_tensor_spec spec = describe(weights, name, weights->mean = mean);
    accel_optimizer_state(weights->tensor, &spec);
    snprintf(name, sizeof name, "adam.v.%s", weights->name);
    spec.data = weights->variance = variance;
    accel_optimizer_state(weights->tensor, &spec);
}

void weights_register_all(struct weights *all, size_t count, accel_run *run,
                          const char *const *names) {
    for (size_t i = 0; i < count; i++)
        weights_register(&all[i], run, names[i]);
    /* Who owns a parameter depends on all their sizes, so the state comes second. */
    for (size_t i = 0; i < count; i++)
        if (accel_owns(all[i].tensor))
            weights_register_state(&all[i], allocate(all[i].count, sizeof(float)),
                                   allocate(all[i].count, sizeof(float)));
}

void weights_update(struct weights *weights, const accel_step *step) {
    if (!accel_owns(weights->tensor))
        return;
    const float *gradient = accel_mean_gradient(weights->tensor);
    float *values = weights->values, *means = weights->mean, *variances = weights->variance;
    float kept = (float)(1 - step->learning_rate * WEIGHT_DECAY);
    float stride = (float)(step->learning_rate / (1 - pow(BETA1, (double)step->update)));
    float correction = (float)(1 / sqrt(1 - pow(BETA2, (double)step->update)));
#pragma omp simd
    for (size_t i = 0; i < weights->count; i++) {
        float mean = BETA1 * means[i] + (1 - BETA1) * gradient[i];
        float variance = BETA2 * variances[i] + (1 - BETA2) * gradient[i] * gradient[i];
        means[i] = fabsf(mean) < NEGLIGIBLE ? 0 : mean;
        variances[i] = variance < NEGLIGIBLE ? 0 : variance;
        values[i] = kept * values[i] - stride * mean / (sqrtf(variance) * correction + EPSILON);
    }
}

void weights_free(struct weights *weights) {
    free(weights->values);
    free(weights->mean);
    free(weights->variance);
}

uint64_t weights_digest(const struct weights *all, size_t count) {
    uint64_t digest = 0;
    for (size_t i = 0; i < count; i++)
        digest = XXH3_64bits_withSeed(all[i].values, all[i].count * sizeof(float), digest);
    return digest;
}
