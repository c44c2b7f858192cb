#include "runtime/math/tree.h"

#include <string.h>

unsigned tree_push(struct tree_stack *stack, struct tree_node node) {
    unsigned merges = 0;
    while (stack->depth > 0 && stack->nodes[stack->depth - 1].width == node.width &&
           (node.first & node.width)) {
        node = (struct tree_node){node.first - node.width, 2 * node.width};
        stack->depth--;
        merges++;
    }
    stack->nodes[stack->depth++] = node;
    return merges;
}

struct tree_node tree_take_node(struct range *leaves) {
    struct tree_node node = {leaves->first, 1};
    while (!(node.first & node.width) && node.width <= (leaves->end - node.first) / 2)
        node.width *= 2;
    leaves->first += node.width;
    return node;
}

unsigned tree_peak_depth(struct range leaves) {
    struct tree_stack stack = {0};
    unsigned peak = 0;
    for (uint64_t leaf = leaves.first; leaf < leaves.end; leaf++) {
        peak = (unsigned)max_u64(peak, stack.depth + 1);
        tree_push(&stack, (struct tree_node){leaf, 1});
    }
    return peak;
}

static void merge(struct tree_sum *sum, unsigned top) {
    double *right = sum->partials + top * sum->width, *left = right - sum->width;
    for (size_t i = 0; i < sum->width; i++)
        left[i] += right[i];
}

void tree_sum_push(struct tree_sum *sum, struct tree_node node, const double *values) {
    unsigned top = sum->stack.depth;
    memcpy(sum->partials + top * sum->width, values, sum->width * sizeof *values);
    for (unsigned merges = tree_push(&sum->stack, node); merges > 0; merges--)
        merge(sum, top--);
}

void tree_sum_finish(struct tree_sum *sum, double *totals) {
    for (; sum->stack.depth > 1; sum->stack.depth--)
        merge(sum, sum->stack.depth - 1);
    for (size_t i = 0; i < sum->width; i++)
        totals[i] = sum->stack.depth > 0 ? sum->partials[i] : 0;
}

double tree_total(const double *leaves, uint64_t count) {
    double partials[TREE_DEPTH], total = 0;
    struct tree_sum sum;
    sum.stack.depth = 0; /* not an initialiser, which would zero 2 KiB several times a step */
    sum.width = 1;
    sum.partials = partials;
    for (uint64_t leaf = 0; leaf < count; leaf++)
        tree_sum_push(&sum, (struct tree_node){leaf, 1}, &leaves[leaf]);
    tree_sum_finish(&sum, &total);
    return total;
}
