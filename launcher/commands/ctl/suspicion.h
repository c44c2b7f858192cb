/* Why a run's state may be wrong, as the checks of accel-verify(7) have recorded it. A suspicion is
 * a new JSON string with the reason, or NULL if nothing is suspect. */
#pragma once

#include "runtime/store/manifest.h"

/* The step after which a failed audit has put all checkpoints in doubt, or NO_DOUBT. */
uint64_t suspicion_doubt(const char *folder);
json_t *suspicion_of_checkpoint(const struct manifest *manifest, uint64_t doubt);
/* A run is as suspect as its newest checkpoint. */
json_t *suspicion_of_run(const char *folder);
/* Appends whole sentences for a result of suspicion_of_run, or nothing for NULL. */
void suspicion_explain(const json_t *suspicion, struct buffer *out);
