/* Looks at this machine's workers: their status pages, processes, cards and saves. */
#pragma once

#include "launcher/agent/attempt.h"

/* Once for the process: starts watching the cards. */
void sampler_watch_cards(struct agent *agent);

void sampler_open(struct agent *agent);
void sampler_close(struct attempt *attempt);
/* On every tick of an attempt that has not begun to fail. Returns whether something outside the
 * program holds the workers up. */
bool sampler_tick(struct agent *agent);
/* The supervisor hears of each save, and the user of long ones, also while the attempt ends. */
void sampler_look_at_disk(struct agent *agent);
/* For COMMAND_SAMPLE, which is answered even between attempts. */
void sampler_answer(struct agent *agent);
/* The last samples, once the workers have ended. */
void sampler_finish(struct agent *agent);
