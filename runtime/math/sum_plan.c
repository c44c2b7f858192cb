#include "runtime/math/sum_plan.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>

/* Pushed from leaf 0 on, the stack holds one node per set bit of a count, and the newcomer. */
enum { DEEPEST = 18 };
_Static_assert(MOST_MICRO_BATCHES <= 1 << (DEEPEST - 2), "the stack of blocks is too shallow");

bool sum_plan_make(struct sum_plan *plan, uint64_t micro_batches, int workers, bool exact) {
    sum_plan_free(plan);
    plan->terms = calloc(micro_batches, sizeof *plan->terms);
    if (!plan->terms)
        return false;
    plan->micro_batches = micro_batches;
    struct tree_stack stack = {0};
    for (int rank = 0; rank < workers; rank++) {
        struct range leaves = share_of(micro_batches, rank, workers);
        if (!exact && leaves.first < leaves.end)
            leaves = (struct range){(uint64_t)rank, (uint64_t)rank + 1};
        for (unsigned slot = 0; leaves.first < leaves.end; slot++)
            plan->terms[plan->count++] =
                (struct sum_term){rank, slot, tree_push(&stack, tree_take_node(&leaves))};
    }
    plan->terms[plan->count - 1].merges += stack.depth - 1;
    return true;
}

void sum_plan_free(struct sum_plan *plan) {
    free(plan->terms);
    *plan = (struct sum_plan){0};
}

double sum_plan_block(const struct sum_plan *plan, const struct kernels *kernels,
                      const float *const *buffers, size_t first, size_t count, float divisor,
                      float *out) {
    /* 72 KiB, but only as many blocks are touched as the tree is deep. */
    _Alignas(64) float scratch[DEEPEST][BLOCK_FLOATS];
    const float *stack[DEEPEST] = {0};
    size_t depth = 0;
    for (size_t term = 0; term < plan->count; term++) {
        stack[depth++] = buffers[term] + first;
        unsigned merges = plan->terms[term].merges;
        if (term + 1 == plan->count && merges > 0)
            merges--; /* the root's addition is made along with the division */
        for (; merges > 0; merges--, depth--) {
            assert(depth >= 2);
            kernels->add(scratch[depth - 2], stack[depth - 2], stack[depth - 1], count);
            stack[depth - 2] = scratch[depth - 2];
        }
    }
    return kernels->mean(out + first, stack[0], depth > 1 ? stack[1] : NULL, divisor, count);
}

struct range gradient_slice(size_t floats, int rank, int workers) {
    struct range blocks = share_of(divide_up(floats, BLOCK_FLOATS), rank, workers);
    return (struct range){min_u64(blocks.first * BLOCK_FLOATS, floats),
                          min_u64(blocks.end * BLOCK_FLOATS, floats)};
}

float clip_factor(double norm, double clip_norm) {
    return clip_norm > 0 && isfinite(norm) && norm > clip_norm ? (float)(clip_norm / norm) : 1;
}
