/* Which frozen parameters are constant, as far as a few bytes of each show at a save.
 *
 * A frozen parameter that is seen to change leaves the frozen parts, so that it does not make them
 * be written again. The probe decides only that: a part is linked after a comparison of every byte.
 * Ranks whose replicas agree come to the same view. */
#pragma once

#include "runtime/state/registry.h"

/* Once the state has been loaded. */
void constants_note_start(const struct registry *registry);
/* Before each save. */
void constants_look_again(const struct registry *registry);
