/* From the policy's verdict to the end of the job: the lease is ended first, which fails if there
 * is a successor; then the verdict is spoken, Slurm is told what it must do, and the launchers are
 * let go. */
#pragma once

#include "launcher/coordinator/term.h"

void conclusion_open(struct coordinator *coordinator);
void conclusion_close(struct coordinator *coordinator);
void conclusion_begin(struct coordinator *coordinator, int status);
/* Gives up the lease for another launcher to take. `is_dropped` if this one is to exit. */
void conclusion_resign(struct coordinator *coordinator, bool is_dropped);
/* A stop signal has come, which the policy ignores once it has its verdict. */
void conclusion_hurry(struct coordinator *coordinator);
void conclusion_tick(struct coordinator *coordinator);
/* The lease as its next heartbeat is to have it. */
struct lease conclusion_describe_lease(struct coordinator *coordinator, enum lease_state state);
