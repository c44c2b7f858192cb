#include "runtime/comm/channel.h"

#include <stdlib.h>

bool gathered_init(struct gathered *all, int workers) {
    *all = (struct gathered){.sizes = calloc((size_t)workers, sizeof *all->sizes),
                             .offsets = calloc((size_t)workers, sizeof *all->offsets)};
    return all->sizes && all->offsets;
}

bool gathered_arrange(struct gathered *all, int workers) {
    uint64_t total = 0;
    for (int rank = 0; rank < workers; rank++) {
        all->offsets[rank] = total;
        total += round_up(all->sizes[rank], 8);
    }
    buffer_truncate(&all->bytes, 0);
    return buffer_extend(&all->bytes, total) != NULL;
}

void gathered_free(struct gathered *all) {
    buffer_free(&all->bytes);
    free(all->sizes);
    free(all->offsets);
    *all = (struct gathered){0};
}
