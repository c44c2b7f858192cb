#include "runtime/math/sum_plan.h"

#include <assert.h>
#include <stdlib.h>

bool sum_plan_init(struct sum_plan *plan, size_t most_terms) {
    *plan = (struct sum_plan){
        .terms = calloc(most_terms + 1, sizeof *plan->terms),
        .additions = calloc(most_terms + 2 * (size_t)MOST_LEVELS, sizeof *plan->additions)};
    return plan->terms && plan->additions;
}

void sum_plan_free(struct sum_plan *plan) {
    free(plan->terms);
    free(plan->additions);
    *plan = (struct sum_plan){0};
}

void sum_plan_begin(struct sum_plan *plan, bool continues) {
    plan->term_count = plan->addition_count = plan->slots = 0;
    if (!continues)
        plan->stack.depth = 0;
}

static void add_to_level_below(struct sum_plan *plan, unsigned top) {
    uint32_t out = FIRST_TEMPORARY + top - 1;
    plan->makers[top - 1] = plan->addition_count;
    plan->additions[plan->addition_count++] =
        (struct addition){out, plan->operands[top - 1], plan->operands[top]};
    plan->operands[top - 1] = out;
}

static void push_node(struct sum_plan *plan, struct tree_node node, struct sum_term term) {
    unsigned top = plan->stack.depth;
    assert(top < MOST_LEVELS);
    plan->operands[top] = FIRST_TERM + (uint32_t)plan->term_count;
    plan->terms[plan->term_count++] = term;
    plan->slots = (unsigned)max_u64(plan->slots, term.slot + 1);
    for (unsigned merges = tree_push(&plan->stack, node); merges > 0; merges--)
        add_to_level_below(plan, top--);
}

void sum_plan_push_range(struct sum_plan *plan, struct range leaves, int holder) {
    for (unsigned slot = 0; leaves.first < leaves.end; slot++)
        push_node(plan, tree_take_node(&leaves), (struct sum_term){holder, slot});
}

static bool is_temporary(uint32_t operand) {
    return operand >= FIRST_TEMPORARY && operand < FIRST_TERM;
}

void sum_plan_end(struct sum_plan *plan, bool is_whole) {
    for (; is_whole && plan->stack.depth > 1; plan->stack.depth--)
        add_to_level_below(plan, plan->stack.depth - 1);
    for (unsigned level = 0; level < plan->stack.depth; level++) {
        uint32_t operand = plan->operands[level], home = FIRST_LEVEL + level;
        if (is_temporary(operand))
            plan->additions[plan->makers[level]].out = home;
        else if (operand != home)
            plan->additions[plan->addition_count++] = (struct addition){home, operand, NO_OPERAND};
        plan->operands[level] = home;
    }
    plan->temporaries = 0;
    for (size_t i = 0; i < plan->addition_count; i++)
        if (is_temporary(plan->additions[i].out))
            plan->temporaries =
                (unsigned)max_u64(plan->temporaries, plan->additions[i].out - FIRST_TEMPORARY + 1);
}
