/* What a few bytes of each tensor show at a save: whether the ranks' copies have drifted apart, and
 * which frozen parameters are constant.
 *
 * A frozen parameter that is seen to change leaves the frozen parts, so that it does not make them
 * be written again. The probe decides only that: a part is linked after a comparison of every byte.
 */
#pragma once

#include "runtime/comm/collective.h"
#include "runtime/state/registry.h"

/* Once the state has been loaded. */
void replicas_note_start(const struct registry *registry);

/* Collective, and all ranks come to the same view. It tells of a difference unless `*has_warned`.
 */
int replicas_compare(const struct registry *registry, struct collective *collective,
                     bool *has_warned, bool *are_equal, struct fault *fault);
/* In its place, for a rescue. */
void replicas_look_alone(const struct registry *registry);
