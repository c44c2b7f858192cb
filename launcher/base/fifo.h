/* A queue of items of one size. A zeroed struct is empty. */
#pragma once

#include <string.h>

#include "launcher/base/support.h"

struct fifo {
    struct buffer items;
    size_t taken; /* in bytes */
};

static inline void fifo_push(struct fifo *fifo, const void *item, size_t size) {
    memcpy(must_have(buffer_extend(&fifo->items, size)), item, size);
}

/* False if it is empty. */
static inline bool fifo_pop(struct fifo *fifo, void *item, size_t size) {
    if (fifo->taken == fifo->items.size) {
        buffer_truncate(&fifo->items, 0);
        fifo->taken = 0;
        return false;
    }
    memcpy(item, fifo->items.data + fifo->taken, size);
    fifo->taken += size;
    return true;
}
