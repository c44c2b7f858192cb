/* One look at a worker. */
#pragma once

#include <stdbool.h>

#include "launcher/system/gpu/reading.h"
#include "runtime/protocol/board.h"

enum presence {
    RANK_UNLINKED,
    RANK_LINKED,
    RANK_GONE,
    RANK_ABSENT, /* the coordinator's to set: it is lost, and its replacement is no member yet */
};

struct sample {
    enum presence presence;
    enum stage stage;
    enum service service;
    enum phase phase;
    bool in_long_work;
    bool stopped;
    bool has_own_state;
    uint64_t step, steps_here, micro_batches, progress, collectives;
    int64_t phase_ns[PHASE_COUNT], caused_ns;
    uint64_t total_steps, samples_here, output_bytes;
    double loss, learning_rate;
    struct card_reading card;
};

/* Whether the worker has no step left once it has finished `step`. It counts as training until its
 * final checkpoint has been compared and saved. A script that keeps its own state also decides by
 * itself when its loop ends. */
static inline bool sample_ends_with(const struct sample *sample, uint64_t step) {
    return sample->service == SERVICE_FULL && sample->total_steps > 0 &&
           step == sample->total_steps;
}
