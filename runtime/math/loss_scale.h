/* How the loss scale follows overflows. The numbers are PyTorch's GradScaler defaults. */
#pragma once

#include <math.h>

#include "runtime/math/cursor.h"

enum loss_scaling { LOSS_SCALING_OFF, LOSS_SCALING_DYNAMIC, LOSS_SCALING_FIXED };

#define FIRST_DYNAMIC_LOSS_SCALE 65536.0
enum { UPDATES_BEFORE_GROWTH = 2000 };
/* By then no scale is to blame, and skipping on would hide a dead run. */
enum { MOST_OVERFLOWS_IN_A_ROW = 100 };

static inline void loss_scale_after_overflow(enum loss_scaling scaling, struct cursor *cursor) {
    cursor->overflows++;
    cursor->steady_updates = 0;
    if (scaling == LOSS_SCALING_DYNAMIC)
        cursor->loss_scale = fmax(cursor->loss_scale / 2, 0x1p-14);
}

static inline void loss_scale_after_update(enum loss_scaling scaling, struct cursor *cursor) {
    cursor->overflows = 0;
    if (scaling == LOSS_SCALING_DYNAMIC && ++cursor->steady_updates >= UPDATES_BEFORE_GROWTH) {
        cursor->loss_scale = fmin(cursor->loss_scale * 2, 0x1p40);
        cursor->steady_updates = 0;
    }
}
