/* Comparing the survivors' replicas before one of them makes a rescue. They cannot talk to each
 * other by then, so each sends its digests ahead of its offer. Pure. */
#pragma once

#include "launcher/policy/supervisor.h"

enum { NO_DISSENT = -2, DISSENT_WITHOUT_MAJORITY = -1 };

/* Among the ranks that have offered the same step: one that differs from the majority, or one of
 * the two values above. */
int dissent_find(struct supervisor *supervisor);
