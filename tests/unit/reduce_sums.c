/* However the micro-batches are divided, and whichever kernels run, the bits are the oracle's. */
#include <criterion/criterion.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/gradients/plan.h"
#include "runtime/math/kernels.h"
#include "tests/unit/oracle.h"
#include "tests/unit/seeded.h"

struct split {
    size_t micro_batches, floats;
    int workers;
    bool exact;
    int per_machine; /* 0 for one machine */
    enum dealing dealing;
};

static bool same_bits(const void *left, const void *right, size_t bytes) {
    return memcmp(left, right, bytes) == 0;
}

/* What a worker does before the exchange in ranges, in place: its slot N ends up in its Nth leaf.
 */
static void merge_own_share(const struct split *split, const struct kernels *kernels, int rank,
                            float *leaves) {
    struct range share = share_of(split->micro_batches, rank, split->workers);
    size_t floats = split->floats;
    float *slots = leaves + share.first * floats;
    struct tree_stack stack = {0};
    unsigned peak = 0;
    for (uint64_t leaf = share.first; leaf < share.end; leaf++) {
        size_t top = split->exact ? stack.depth : leaf > share.first;
        peak = max_u64(peak, top + 1);
        memmove(slots + top * floats, leaves + leaf * floats, floats * sizeof *slots);
        size_t merges = split->exact ? tree_push(&stack, (struct tree_node){leaf, 1}) : top;
        for (; merges > 0; merges--, top--) {
            float *left = slots + (top - 1) * floats;
            kernels->add(left, left, left + floats, floats);
        }
    }
    cr_assert(!split->exact || peak == tree_peak_depth(share));
}

/* The levels and temporaries are only as many as the plan has counted. */
static void carry_out(const struct sum_plan *sums, const struct kernels *kernels, float **operands,
                      float *levels, unsigned level_count, unsigned temporaries, size_t floats) {
    float *scratch = malloc(temporaries * floats * sizeof *scratch);
    for (unsigned i = 0; i < MOST_LEVELS; i++) {
        operands[FIRST_LEVEL + i] = i < level_count ? levels + i * floats : NULL;
        operands[FIRST_TEMPORARY + i] = i < temporaries ? scratch + i * floats : NULL;
    }
    for (size_t i = 0; i < sums->addition_count; i++) {
        struct addition one = sums->additions[i];
        if (one.right == NO_OPERAND)
            memmove(operands[one.out], operands[one.left], floats * sizeof *scratch);
        else
            kernels->add(operands[one.out], operands[one.left], operands[one.right], floats);
    }
    free(scratch);
}

/* Gives the machine's stack of sums. */
static float *sum_machine(const struct split *split, const struct exchange_plan *plan,
                          const struct kernels *kernels, float *leaves, struct sum_plan *sums,
                          float **operands) {
    float *levels = malloc((plan->levels + 1) * split->floats * sizeof *levels);
    for (uint64_t round = 0; round < plan_rounds(plan, split->micro_batches); round++) {
        plan_within(plan, split->micro_batches, round, sums);
        for (size_t i = 0; i < sums->term_count; i++) {
            struct share share =
                dealt_to_rank(plan->of.topology, split->dealing, split->micro_batches,
                              plan->of.rank + sums->terms[i].holder);
            cr_assert(round + sums->terms[i].slot < share.count &&
                      sums->terms[i].slot < plan->most_slots);
            operands[FIRST_TERM + i] =
                leaves + share_at(share, round + sums->terms[i].slot) * split->floats;
        }
        carry_out(sums, kernels, operands, levels, plan->levels, plan->within.temporaries,
                  split->floats);
    }
    return levels;
}

/* Leaves the mean in the first leaf, and returns the sum of its squares. */
static double exchange(const struct split *split, const struct kernels *kernels, float *leaves,
                       float divisor) {
    int *firsts = calloc(split->workers + 1, sizeof *firsts), machines = 0;
    for (int rank = 0; rank < split->workers; rank++) {
        if (split->per_machine ? rank % split->per_machine == 0 : rank == 0)
            firsts[machines++] = rank;
        if (split->dealing == DEALT_IN_RANGES)
            merge_own_share(split, kernels, rank, leaves);
    }
    firsts[machines] = split->workers;
    struct plan_request request = {.topology = &(struct topology){machines, firsts},
                                   .floats = split->floats,
                                   .dealing = split->dealing,
                                   .window = split->micro_batches,
                                   .last_window = split->micro_batches,
                                   .exact = split->exact};
    struct exchange_plan plan;
    struct sum_plan sums;
    float **operands = calloc(FIRST_TERM + split->micro_batches, sizeof *operands);
    float **stacks = calloc(machines + 1, sizeof *stacks);
    cr_assert(plan_exchange(&plan, &request) && sum_plan_init(&sums, plan.most_terms));
    for (int machine = 0; machine < machines; machine++) {
        request.rank = firsts[machine];
        cr_assert(plan_exchange(&plan, &request));
        stacks[machine] = sum_machine(split, &plan, kernels, leaves, &sums, operands);
    }
    if (machines > 1) {
        plan_across(&plan, split->micro_batches, &sums);
        for (size_t i = 0; i < sums.term_count; i++)
            operands[FIRST_TERM + i] =
                stacks[sums.terms[i].holder] + sums.terms[i].slot * split->floats;
        carry_out(&sums, kernels, operands, stacks[0], 1, plan.across.temporaries, split->floats);
    }
    double squares = 0;
    for (size_t at = 0; at < split->floats; at += BLOCK_FLOATS)
        squares += kernels->mean(leaves + at, stacks[0] + at, NULL, divisor,
                                 min_u64(BLOCK_FLOATS, split->floats - at));
    for (int machine = 0; machine < machines; machine++)
        free(stacks[machine]);
    free((void *)stacks);
    free((void *)operands);
    free(firsts);
    sum_plan_free(&sums);
    return squares;
}

/* Takes `leaves` over. */
static void expect_the_oracles_bits(struct split split, float *leaves) {
    size_t bytes = split.micro_batches * split.floats * sizeof *leaves;
    float *due = malloc(split.floats * sizeof *due), *copy = malloc(bytes);
    float divisor = 3 * (float)split.micro_batches;
    for (size_t i = 0; i < split.floats; i++)
        due[i] = oracle_sum(leaves + i, split.micro_batches, split.floats) / divisor;
    double due_squares = 0;
    for (size_t first = 0; first < split.floats; first += 1024)
        due_squares += oracle_squares(due + first, min_u64(1024, split.floats - first));

    cr_assert(kernels_available(0));
    for (size_t set = 0; kernels_available(set); set++) {
        memcpy(copy, leaves, bytes);
        double squares = exchange(&split, kernels_available(set), copy, divisor);
        cr_expect(same_bits(copy, due, split.floats * sizeof *due) && squares == due_squares,
                  "%s: %zu micro-batches of %zu floats on %d workers", kernels_available(set)->name,
                  split.micro_batches, split.floats, split.workers);
    }
    free(leaves);
    free(copy);
    free(due);
}

static float *filled(struct split split, float value) {
    float *leaves = calloc(split.micro_batches * split.floats, sizeof *leaves);
    for (size_t i = 0; i < split.micro_batches * split.floats; i++)
        leaves[i] = value;
    return leaves;
}

static void check_random_leaves(struct split split, uint64_t *state) {
    float *leaves = filled(split, 0);
    draw_floats(state, leaves, split.micro_batches * split.floats);
    expect_the_oracles_bits(split, leaves);
}

Test(sums, the_oracle_adds_along_the_aligned_tree) {
    const float leaves[] = {0x1p24F, 1, 1, 1, 1, 1, 1};
    cr_expect(oracle_sum(leaves, 3, 1) == 0x1p24F);     /* (a + b) + c */
    cr_expect(oracle_sum(leaves, 4, 1) == 0x1p24F + 2); /* (a + b) + (c + d) */
    cr_expect(oracle_sum(leaves, 6, 1) == 0x1p24F + 4);
}

Test(sums, every_small_split_equals_the_oracle) {
    uint64_t state = 1;
    for (size_t micro_batches = 1; micro_batches <= 40; micro_batches++)
        for (int workers = 1; workers <= 9; workers++)
            for (int per_machine = 0; per_machine <= 4; per_machine++)
                for (int dealing = DEALT_IN_RANGES; dealing <= DEALT_IN_ROUNDS; dealing++)
                    check_random_leaves(
                        (struct split){micro_batches, LANES, workers, true, per_machine, dealing},
                        &state);
}

Test(sums, random_splits_of_several_blocks_equal_the_oracle) {
    uint64_t state = 2;
    for (int trial = 0; trial < 40; trial++) {
        struct split split = {.micro_batches = draw(&state, 1, 130), .exact = true};
        split.floats = LANES * draw(&state, 1, 200);
        split.workers = (int)draw(&state, 1, 70);
        split.per_machine = (int)draw(&state, 0, 8);
        split.dealing = trial % 2;
        check_random_leaves(split, &state);
    }
}

Test(sums, the_deepest_tree_equals_the_oracle) {
    uint64_t state = 3;
    check_random_leaves((struct split){MOST_MICRO_BATCHES, LANES, 1023, true}, &state);
    check_random_leaves((struct split){MOST_MICRO_BATCHES - 1, LANES, 1, true}, &state);
    check_random_leaves((struct split){MOST_MICRO_BATCHES - 1, LANES, 21, true, 7, DEALT_IN_ROUNDS},
                        &state);
}

/* Adding a zero for an idle worker would turn -0 into +0. */
Test(sums, idle_workers_are_absent_rather_than_zero) {
    struct split split = {3, LANES, 8, true};
    expect_the_oracles_bits(split, filled(split, -0.0F));
}

Test(sums, subnormal_and_huge_values_survive) {
    struct split split = {5, LANES, 2, true};
    expect_the_oracles_bits(split, filled(split, 0x1p-140F));
    expect_the_oracles_bits(split, filled(split, 1e37F));
    expect_the_oracles_bits(split, filled(split, INFINITY));
}

/* Small whole numbers add exactly in any order. */
Test(sums, the_fast_reduction_counts_each_micro_batch_once) {
    uint64_t state = 4;
    for (size_t micro_batches = 1; micro_batches <= 12; micro_batches++) {
        for (int workers = 1; workers <= 9; workers++) {
            struct split split = {micro_batches, LANES, workers, false};
            float *leaves = filled(split, 0);
            for (size_t i = 0; i < micro_batches * LANES; i++)
                leaves[i] = (float)draw(&state, 1, 1000);
            expect_the_oracles_bits(split, leaves);
        }
    }
}

Test(sums, losses_follow_the_same_tree) {
    enum { MOST = 40 };
    double leaves[MOST], partials[TREE_DEPTH];
    uint64_t state = 5;
    for (size_t i = 0; i < MOST; i++)
        leaves[i] = 1e9 / (double)draw(&state, 1, 1000);
    for (size_t count = 1; count <= MOST; count++) {
        cr_expect(tree_total(leaves, count) == oracle_sum_f64(leaves, count));
        for (int workers = 1; workers <= 9; workers++) {
            struct tree_sum sum = {.width = 1, .partials = partials};
            for (int rank = 0; rank < workers; rank++) {
                for (struct range own = share_of(count, rank, workers); own.first < own.end;) {
                    struct tree_node node = tree_take_node(&own);
                    tree_sum_push(&sum, node,
                                  &(double){tree_total(leaves + node.first, node.width)});
                }
            }
            double total = 0;
            tree_sum_finish(&sum, &total);
            cr_expect(total == oracle_sum_f64(leaves, count), "%zu on %d", count, workers);
        }
    }
    cr_expect(tree_total(leaves, 0) == 0);
}

Test(sums, every_kernel_set_scales_alike) {
    float values[5 * LANES], due[COUNT_OF(values)], scaled[COUNT_OF(values)];
    draw_floats(&(uint64_t){6}, values, COUNT_OF(values));
    for (size_t i = 0; i < COUNT_OF(values); i++)
        due[i] = values[i] * 0.3F;
    for (size_t set = 0; kernels_available(set); set++) {
        memcpy(scaled, values, sizeof values);
        kernels_available(set)->scale(scaled, scaled, 0.3F, COUNT_OF(values));
        cr_expect(same_bits(scaled, due, sizeof due), "%s", kernels_available(set)->name);
    }
}

Test(sums, only_a_finite_norm_above_the_limit_is_clipped) {
    cr_expect(clip_factor(4, 1) == 0.25F);
    cr_expect(clip_factor(0.5, 1) == 1);
    cr_expect(clip_factor(0, 1) == 1);
    cr_expect(clip_factor(4, 0) == 1);
    cr_expect(clip_factor(INFINITY, 1) == 1);
    cr_expect(clip_factor(NAN, 1) == 1);
}

Test(sums, a_power_of_two_divides_as_any_other_number_does) {
    enum { COUNT = 1024 };
    float left[COUNT], right[COUNT], out[COUNT], due[COUNT];
    uint64_t state = 5;
    draw_floats(&state, left, COUNT);
    draw_floats(&state, right, COUNT);
    for (int exponent = -149; exponent <= 127; exponent++) {
        float divisor = ldexpf(1, exponent);
        for (size_t i = 0; i < COUNT; i++)
            due[i] = (left[i] + right[i]) / divisor;
        for (size_t set = 0; kernels_available(set); set++) {
            kernels_available(set)->mean(out, left, right, divisor, COUNT);
            cr_expect(same_bits(out, due, sizeof due), "2^%d", exponent);
        }
    }
}
