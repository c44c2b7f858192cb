/* The recipe: the settings resolved into the numbers that decide a run's result. Pure. */
#pragma once

#include "config/settings.h"
#include "config/step_ranges.h"
#include "runtime/math/loss_scale.h"
#include "runtime/math/schedule.h"
#include "runtime/store/manifest.h"

struct recipe {
    struct order order;
    struct schedule schedule;
    struct step_ranges skipped; /* training.skip_steps */
    double clip_norm;           /* 0 for none */
    bool exact;
    bool skips_non_finite;
    enum loss_scaling scaling;
    double first_loss_scale;
    json_t *resolved; /* name -> text, for every setting that bears on this run's result */
    json_t *parents;  /* at a fork's start, the same of its parent, and "samples"; or NULL */
};

/* `saved` is the checkpoint being resumed, or NULL. Call recipe_free even if it fails. */
int recipe_resolve(struct recipe *recipe, const struct settings *settings,
                   const accel_options *options, int workers, const struct manifest *saved,
                   struct fault *fault);
/* `factors` is one for each group, or NULL. */
int recipe_add_groups(struct recipe *recipe, const double *factors, struct fault *fault);
void recipe_free(struct recipe *recipe);

/* Refuses what may not change on resume, and appends to `changes` what has changed and may. */
int recipe_compare(const struct recipe *recipe, const struct settings *settings,
                   const struct manifest *saved, struct buffer *changes, struct fault *fault);
/* Where a resume from the checkpoint goes on, in this recipe's order. */
struct cursor recipe_place(const struct recipe *recipe, const struct manifest *saved);
/* Whether the run's length is what the checkpoint was written under. */
bool recipe_has_same_length(const struct recipe *recipe, const struct manifest *saved);

/* Appends " key=value" for each resolved setting of a section such as "training.". */
void recipe_describe(const struct recipe *recipe, const char *section, struct buffer *out);
