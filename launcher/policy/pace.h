/* Judges where a stretch of steps' time went. Pure. Each kind of slowness is told once. */
#pragma once

#include "launcher/policy/sample.h"

enum slowness_kind {
    NOT_SLOW,
    SLOW_RANK, /* `ratio`: its time for a micro-batch over its peers'; `share`: how much they wait
                */
    SLOW_DATA, /* `share`: of the time */
    SLOWED,    /* `ratio`: a step's time over the best so far */
};

struct slowness {
    enum slowness_kind kind;
    int rank;         /* that is most to blame */
    enum phase phase; /* likewise */
    double ratio, share;
    int64_t step_ns;
};

/* Zero at first. */
struct pace {
    bool told[SLOWED + 1];
    double best[PHASE_COUNT], best_step; /* ns a step, in the fastest stretch */
    int slow_stretches;                  /* in a row */
};

struct slowness pace_review(struct pace *pace, const struct sample *before,
                            const struct sample *now, int workers, int64_t elapsed_ns);
