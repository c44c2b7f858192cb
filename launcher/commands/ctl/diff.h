/* The parts of `accel-ctl diff`. Each comparison returns its findings as the JSON that accel-ctl(1)
 * describes, and the text is made from that, so the two forms cannot disagree. Every pair has the
 * first run's value and then the second's. */
#pragma once

#include "launcher/commands/ctl/ctl.h"
#include "runtime/store/reader.h"

/* Two run folders, and what has kept them from being compared in full. */
struct comparison {
    const char *const *folders;
    json_t *problems; /* sentences */
    bool has_trouble; /* one of the problems may hide a difference */
};

/* diff.c */
/* A problem that is met twice is noted once. */
void diff_note_problem(struct comparison *comparison, const struct fault *fault);

/* diff_steps.c */
json_t *diff_steps(struct comparison *comparison);

/* diff_checkpoints.c */
/* Adds "tensors" and "manifests" to the findings, each as null if there is nothing to compare. */
void diff_checkpoints(struct comparison *comparison, json_t *findings);
/* Opens a run's newest usable checkpoint, and notes those that it passes over as problems. */
bool diff_open_newest(struct comparison *comparison, int run, struct checkpoint *checkpoint);

/* diff_manifests.c */
/* A new object with the settings and the number of samples, each as text. */
json_t *diff_settings(const struct manifest *manifest);
/* Each name whose values differ, with both. An entry that one of the two lacks is null there. */
json_t *diff_entries(json_t *one, json_t *other);
json_t *diff_manifests(const struct manifest *one, const struct manifest *other);

/* diff_tensors.c: of two open checkpoints, which it does not verify. NULL if a read fails. */
json_t *diff_tensors(const struct checkpoint pair[2], struct fault *fault);

/* diff_elements.c: of two tensors with the same type and shape */
struct element_difference {
    uint64_t count; /* of the elements whose bits differ */
    double largest; /* for floats; infinite if a value that differs is not finite */
};
int diff_elements(const struct checkpoint pair[2], const struct stored_tensor tensors[2],
                  struct element_difference *difference, struct fault *fault);

/* diff_text.c */
void diff_print(const char *const *folders, const json_t *findings);

static inline bool type_is_float(accel_type type) {
    return type == ACCEL_F32 || type == ACCEL_F16 || type == ACCEL_BF16 || type == ACCEL_F64;
}

static inline json_t *json_count(uint64_t count) {
    return json_integer((json_int_t)count);
}

/* Takes both over. NULL stands for null. */
static inline json_t *json_pair(json_t *one, json_t *other) {
    return json_pack("[oo]", one ? one : json_null(), other ? other : json_null());
}
