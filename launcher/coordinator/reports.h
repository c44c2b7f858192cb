/* Takes the agents' reports into the table of ranks, and to the policy. Whatever belongs to an
 * earlier attempt is not heard. */
#pragma once

#include "launcher/coordinator/term.h"

/* False if it makes no sense, as one about a rank that the member does not hold. */
bool reports_take(struct coordinator *coordinator, int member, const struct message *report);
