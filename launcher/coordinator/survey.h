/* Looks after the office while the job runs: opens it when a worker first needs it, renews the
 * lease, follows a run folder that is moved, and puts back those of its files that have gone. */
#pragma once

#include "launcher/coordinator/term.h"

void survey_open(struct coordinator *coordinator);
void survey_close(struct coordinator *coordinator);
void survey_tick(struct coordinator *coordinator);
/* For REPORT_WANTS_FOLDER. COMMAND_FOLDER follows. */
void survey_provide_folder(struct coordinator *coordinator);
/* Tells a member that has just joined of the folder, if there is one. */
void survey_introduce_folder(struct coordinator *coordinator, int member);
/* Takes EVENT_SWEPT from our own agent, and hands it to the policy after one more survey, since the
 * summary names the folder, and whether another attempt follows depends on it. */
void survey_then_sweep(struct coordinator *coordinator);
