/* How the loss scale follows overflows. */
#include <criterion/criterion.h>

#include "runtime/math/loss_scale.h"

static void update(enum loss_scaling scaling, struct cursor *cursor, int times) {
    for (int i = 0; i < times; i++)
        loss_scale_after_update(scaling, cursor);
}

Test(loss_scale, halves_on_overflow_and_doubles_after_2000_clean_updates) {
    struct cursor cursor = {.loss_scale = 1024};
    update(LOSS_SCALING_DYNAMIC, &cursor, 1999);
    loss_scale_after_overflow(LOSS_SCALING_DYNAMIC, &cursor);
    cr_expect(cursor.loss_scale == 512 && cursor.overflows == 1);
    update(LOSS_SCALING_DYNAMIC, &cursor, 1999);
    cr_expect(cursor.loss_scale == 512 && cursor.overflows == 0);
    update(LOSS_SCALING_DYNAMIC, &cursor, 1);
    cr_expect(cursor.loss_scale == 1024);
}

Test(loss_scale, never_reaches_zero_or_infinity) {
    struct cursor cursor = {.loss_scale = 1};
    update(LOSS_SCALING_DYNAMIC, &cursor, 2000 * 200);
    cr_expect(cursor.loss_scale == 0x1p40);
    for (int i = 0; i < 2000; i++)
        loss_scale_after_overflow(LOSS_SCALING_DYNAMIC, &cursor);
    cr_expect(cursor.loss_scale == 0x1p-14);
}

Test(loss_scale, a_fixed_one_stays) {
    struct cursor cursor = {.loss_scale = 100};
    loss_scale_after_overflow(LOSS_SCALING_FIXED, &cursor);
    cr_expect(cursor.loss_scale == 100);
    update(LOSS_SCALING_FIXED, &cursor, 2000);
    cr_expect(cursor.loss_scale == 100);
}
