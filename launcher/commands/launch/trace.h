/* The traces that the ranks of one run of --verify have left; see runtime/protocol/trial.h. */
#pragma once

#include "launcher/base/support.h"

struct trace {
    json_t *about;        /* rank 0's first line; NULL if it left none */
    json_t *steps;        /* by their numbers, in order: {"loss": ..., "tensors": {...}} */
    uint64_t first, last; /* the steps after which it has tensors */
    int other_data;       /* a rank whose data is not rank 0's, or 0 */
    /* The first tensor in which two ranks differ: */
    struct {
        char *tensor; /* NULL if they never do */
        uint64_t step;
        int rank;
    } split;
};

/* Where two runs first differ. */
struct parting {
    uint64_t step;
    const char *tensor; /* NULL if none does, and so only a loss */
    size_t tensors;     /* that differ after that step */
    uint64_t loss_step; /* the first whose loss differs, or 0 */
};

/* A step has a tensor as the lowest rank that holds it had it. */
void trace_read(struct trace *trace, const char *folder, int workers);
void trace_free(struct trace *trace);
/* Whether any tensor is another at the last step than at the first. */
bool trace_has_changed(const struct trace *trace);
/* False if they agree. The parting refers to the traces. */
bool trace_find_parting(const struct trace *one, const struct trace *other,
                        struct parting *parting);

static inline const char *trace_says(const struct trace *trace, const char *key) {
    return json_string_value(json_object_get(trace->about, key));
}
