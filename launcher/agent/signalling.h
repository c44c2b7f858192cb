/* Signals for the workers, which may be behind wrappers. */
#pragma once

#include "launcher/agent/attempt.h"

void worker_signal(struct attempt *attempt, int rank, int signal);
/* Sends SIGCONT, if the worker is stopped. */
void worker_wake(struct attempt *attempt, int rank);
/* The process that does the rank's work, or 0 if there is none any more. */
pid_t worker_process(const struct attempt *attempt, int rank, int signal);
