/* A trained tensor with its AdamW state (PyTorch's defaults), registered with the runtime. */
#pragma once

#include <accel.h>

struct weights {
    float *values;
    float *mean, *variance; /* of the gradient, as running averages; only on its owners */
    size_t rows, columns, count;
    accel_device device;
    const char *name;
    accel_tensor *tensor;
};

/* A matrix, or with `columns` 0 a vector, uniform in [-bound, bound). Exits if out of memory. */
void weights_init(struct weights *weights, size_t rows, size_t columns, float bound,
                  uint64_t *random);
/* Has the runtime save the values, and the optimizer's state for those that this worker owns. */
void weights_register_all(struct weights *all, size_t count, accel_run *run,
                          const char *const *names);
/* The two halves of that, for a program that allocates the zeroed state itself. */
void weights_register(struct weights *weights, accel_run *run, const char *name);
void weights_register_state(struct weights *weights, float *mean, float *variance);
/* Does nothing on a worker that does not own them. */
void weights_update(struct weights *weights, const accel_step *step);
void weights_free(struct weights *weights);

/* A hash of all the values' bytes. */
uint64_t weights_digest(const struct weights *all, size_t count);
