/* A list of additions that pushes some of the tree's nodes, the terms, onto a stack of partial
 * sums. It is made once, and carried out for every slice, on any device.
 *
 * An addition names its operands by number. The stack's levels come first, then the temporaries,
 * and then the terms. A level is written once, after the last use of what it held, and a term never
 * is. */
#pragma once

#include "runtime/math/tree.h"

/* A range that is not aligned leaves a node of each width on its way up, and on its way down. */
enum { MOST_LEVELS = 34 };
_Static_assert(MOST_MICRO_BATCHES <= 1 << (MOST_LEVELS / 2 - 1), "the stack is too shallow");

enum { FIRST_LEVEL = 0, FIRST_TEMPORARY = MOST_LEVELS, FIRST_TERM = 2 * MOST_LEVELS };
#define NO_OPERAND UINT32_MAX

struct sum_term {
    int holder;    /* a worker of this machine, or a machine */
    unsigned slot; /* which of the holder's partial sums it is */
};

struct addition {
    uint32_t out, left, right; /* without a `right` it is a copy */
};

struct sum_plan {
    struct sum_term *terms;
    struct addition *additions;
    size_t term_count, addition_count;
    unsigned slots;       /* the most terms that one holder has */
    unsigned temporaries; /* set by sum_plan_end */
    struct tree_stack stack;
    uint32_t operands[MOST_LEVELS]; /* where each of the stack's sums lies */
    size_t makers[MOST_LEVELS];     /* the addition that made it, if that is a temporary */
};

/* False if out of memory; call sum_plan_free even then. */
bool sum_plan_init(struct sum_plan *plan, size_t most_terms);
void sum_plan_free(struct sum_plan *plan);

/* With `continues`, the levels hold what the plan before has left in them. */
void sum_plan_begin(struct sum_plan *plan, bool continues);
/* Pushes the nodes that `leaves` amount to, as the holder's slots from 0 on. */
void sum_plan_push_range(struct sum_plan *plan, struct range leaves, int holder);
/* With `is_whole` no leaf is missing, and the last addition puts the total in level 0. */
void sum_plan_end(struct sum_plan *plan, bool is_whole);
