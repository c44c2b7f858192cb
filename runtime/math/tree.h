/* The one order of summation: a binary tree over the leaves' global numbers.
 *
 * The node (first, width) is the sum of its two halves, where width is a power of two and divides
 * first. A half with no leaves is absent, not zero. Nodes pushed from left to right merge on a
 * stack as soon as both halves are there; what is left at the very end folds from the right. */
#pragma once

#include "config/base/basics.h"
#include "runtime/math/cursor.h"

enum { TREE_DEPTH = 128 };

struct tree_node {
    uint64_t first, width;
};

struct tree_stack {
    unsigned depth;
    struct tree_node nodes[TREE_DEPTH];
};

/* Returns how many times the top two partial sums must now be added. */
unsigned tree_push(struct tree_stack *stack, struct tree_node node);

/* Takes from `leaves` the first of the nodes that pushing them one by one would leave. */
struct tree_node tree_take_node(struct range *leaves);

/* The most partial sums that are held at once while pushing `leaves`. */
unsigned tree_peak_depth(struct range leaves);

/* Sums vectors of doubles along the tree. */
struct tree_sum {
    struct tree_stack stack;
    size_t width;
    double *partials; /* the caller's: TREE_DEPTH * width */
};

void tree_sum_push(struct tree_sum *sum, struct tree_node node, const double *values);
/* Zeros if nothing was pushed. */
void tree_sum_finish(struct tree_sum *sum, double *totals);

double tree_total(const double *leaves, uint64_t count);
