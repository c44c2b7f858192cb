/* Judges the samples of all ranks, and tells the policy and the user what it finds. */
#pragma once

#include "launcher/coordinator/meter.h"
#include "launcher/coordinator/term.h"

void checkup_open(struct coordinator *coordinator);
void checkup_close(struct coordinator *coordinator);
void checkup_begin_attempt(struct coordinator *coordinator);
void checkup_begin_replacement(struct coordinator *coordinator, int rank);
/* The time that has passed since the last progress is nobody's fault. */
void checkup_forgive(struct coordinator *coordinator);
/* False if they make no sense. Those that our own agent takes on its tick set the judge off. */
bool checkup_take_samples(struct coordinator *coordinator, int member,
                          const struct message *report);
void checkup_tick(struct coordinator *coordinator);
const struct meter *checkup_meter(const struct coordinator *coordinator);
