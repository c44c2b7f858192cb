/* The toy model of toy.h cut into several parameters, which can be sharded, and frozen ones.
 *
 *   pieces=N     of unequal sizes, each with its momentum
 *   frozen=N     floats in each of four parameters that feed the weights, and never change
 *   teacher=N    floats in a frozen parameter that follows the weights
 *   touch=STEP   in which one float of a frozen parameter changes, far from any probe
 *   overlap=1    registers the last float once more, as a trained parameter of its own
 *   unshared=1   leaves accel_share_update out */
#pragma once

#include "tests/workers/toy.h"

enum { MOST_PIECES = 64, FROZEN_TENSORS = 4 };

struct pieces {
    char **argv;
    accel_run *run;
    struct toy each[MOST_PIECES];
    size_t count, frozen_floats, teacher_floats;
    float *frozen, *teacher;
};

static inline void pieces_register_frozen(struct pieces *pieces) {
    size_t floats = pieces->frozen_floats = (size_t)argument(pieces->argv, "frozen", 0);
    pieces->teacher_floats = (size_t)argument(pieces->argv, "teacher", 0);
    pieces->frozen = calloc(FROZEN_TENSORS * floats + 1, sizeof(float));
    pieces->teacher = calloc(pieces->teacher_floats + 1, sizeof(float));
    if (!pieces->frozen || !pieces->teacher)
        abort();
    random_fill(pieces->frozen, FROZEN_TENSORS * floats, 1, &(uint64_t){5});
    for (size_t i = 0; floats > 0 && i < FROZEN_TENSORS; i++)
        accel_parameter(pieces->run, &ACCEL_TENSOR(.name = (char[]){'f', (char)('0' + i), 0},
                                                   .data = pieces->frozen + i * floats,
                                                   .shape = {floats}, .flags = ACCEL_FROZEN));
    if (pieces->teacher_floats > 0)
        accel_parameter(pieces->run,
                        &ACCEL_TENSOR(.name = "teacher", .data = pieces->teacher,
                                      .shape = {pieces->teacher_floats}, .flags = ACCEL_FROZEN));
}

/* Returns the whole model. Without `pieces` that is also the only piece. */
static inline struct toy pieces_register(struct pieces *pieces, accel_run *run, char **argv) {
    size_t size = (size_t)argument(argv, "size", 3000), count = (size_t)argument(argv, "pieces", 0);
    struct toy whole = count > 0 ? toy_make(run, size) : toy_register(run, size);
    *pieces = (struct pieces){argv, run, {whole}, .count = count > 0 ? count : 1};
    char name[32];
    for (size_t i = 0; i < count; i++) {
        size_t first = size * i * (i + count) / (2 * count * count);
        size_t floats = size * (i + 1) * (i + 1 + count) / (2 * count * count) - first;
        snprintf(name, sizeof name, "weights.%zu", i);
        pieces->each[i] = (struct toy){
            floats, whole.weights + first, whole.momentum + first,
            accel_parameter(run, &ACCEL_TENSOR(.name = name, .data = whole.weights + first,
                                               .shape = {floats}))};
    }
    if (argument(argv, "overlap", 0))
        accel_parameter(
            run, &ACCEL_TENSOR(.name = "again", .data = whole.weights + size - 1, .shape = {1}));
    for (struct toy *piece = pieces->each; piece < pieces->each + count; piece++) {
        snprintf(name, sizeof name, "momentum.%td", piece - pieces->each);
        if (accel_owns(piece->tensor))
            accel_optimizer_state(
                piece->tensor,
                &ACCEL_TENSOR(.name = name, .data = piece->momentum, .shape = {piece->count}));
    }
    pieces_register_frozen(pieces);
    return whole;
}

static inline double pieces_backward(const struct pieces *pieces, const accel_batch *batch) {
    double loss = 0;
    for (size_t i = 0; i < pieces->count; i++)
        loss += toy_backward(&pieces->each[i], batch);
    return loss;
}

static inline void pieces_update(struct pieces *pieces, const accel_step *step) {
    for (size_t i = 0; i < pieces->count; i++)
        if (accel_owns(pieces->each[i].tensor))
            toy_update(&pieces->each[i], step);
    if (!argument(pieces->argv, "unshared", 0))
        accel_share_update(pieces->run);
    float *first = pieces->each[0].weights, *touched = pieces->frozen + pieces->frozen_floats / 7;
    if (pieces->frozen_floats > 0) {
        *touched += (float)(argument(pieces->argv, "touch", 0) == (int64_t)step->number);
        *first += *touched;
    }
    for (size_t i = 0; i < pieces->teacher_floats; i++)
        pieces->teacher[i] += (*first - pieces->teacher[i]) / 8;
    if (pieces->teacher_floats > 0)
        *first += pieces->teacher[0] / 16;
}

static inline void pieces_free(struct pieces *pieces) {
    free(pieces->frozen);
    free(pieces->teacher);
}
