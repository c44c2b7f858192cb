/* Carries out what the policy has decided. */
#pragma once

#include "launcher/coordinator/term.h"

/* Due after anything has been given to the policy, and before anything else is. */
void effects_carry_out(struct coordinator *coordinator);
/* Gives it an event that holds for the whole job, and carries the effects out. */
void effects_of(struct coordinator *coordinator, struct event event);
