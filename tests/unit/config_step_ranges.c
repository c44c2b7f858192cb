/* Sets of steps, against a plain bit mask. */
#include <inttypes.h>
#include <stdlib.h>

#include "config/step_ranges.h"
#include "config/value.h"
#include "tests/unit/messages.h"
#include "tests/unit/seeded.h"

static uint64_t draw_ranges(uint64_t *state, struct step_ranges *ranges) {
    struct buffer text = {0};
    uint64_t mask = 0;
    for (uint64_t count = draw(state, 1, 5); count > 0; count--) {
        uint64_t first = draw(state, 1, 20), last = first + draw(state, 0, 4);
        buffer_printf(&text, "%" PRIu64 "-%" PRIu64 "%s", first, last, count > 1 ? "," : "");
        mask |= (UINT64_C(2) << last) - (UINT64_C(1) << first);
    }
    cr_assert(step_ranges_parse(ranges, text.data, 24));
    buffer_free(&text);
    return mask;
}

Test(step_ranges, agree_with_a_mask) {
    uint64_t state = 1;
    for (int round = 0; round < 5000; round++) {
        struct step_ranges a, b;
        uint64_t mask = draw_ranges(&state, &a), unlike = mask ^ draw_ranges(&state, &b);
        for (uint64_t step = 0; step < 30; step++)
            cr_assert_eq(step_ranges_run_from(&a, step), (uint64_t)__builtin_ctzll(~mask >> step));
        cr_assert_eq(step_ranges_first_difference(&a, &b),
                     unlike ? (uint64_t)__builtin_ctzll(unlike) : UINT64_MAX);
    }
}

Test(step_ranges, have_one_spelling) {
    static const char *const pairs[][2] = {
        {"7", "7"}, {"7-7", "7"}, {"300, 120 - 135,136", "120-136,300"}, {"none", "off"}};
    for (size_t i = 0; i < COUNT_OF(pairs); i++) {
        struct value value;
        struct fault fault;
        cr_assert_eq(value_parse(TRAINING_SKIP_STEPS, pairs[i][0], &value, &fault), 0);
        cr_expect_str_eq(value.text, pairs[i][1]);
        free(value.text);
    }
}

Test(step_ranges, refuse_what_is_no_range) {
    struct buffer many = {0};
    for (int i = 1; i <= MOST_STEP_RANGES; i++)
        buffer_printf(&many, "%s%d", i > 1 ? "," : "", 2 * i);
    cr_assert(step_ranges_parse(&(struct step_ranges){0}, many.data, 1000));
    buffer_puts(&many, ",999");
    const char *texts[] = {
        "0-3",    "5-4", "5-", "-5", "5,", "1 2", "1-2-3", "1..3", "1-99999999999999999999",
        many.data};
    for (size_t i = 0; i < COUNT_OF(texts); i++) {
        struct value value;
        struct fault fault;
        cr_assert_lt(value_parse(TRAINING_SKIP_STEPS, texts[i], &value, &fault), 0, "%s", texts[i]);
        expect_mention(&fault, "in up to 64 ranges (120-135,300) or off");
    }
    buffer_free(&many);
}
