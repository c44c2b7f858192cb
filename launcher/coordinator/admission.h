/* The coordinator's connections: which of those who dial belong to the job.
 *
 * Until the first attempt starts, a node of this job that cannot fit fails all of them, since
 * somebody has made a mistake and is watching. After that, nothing that connects can harm the run.
 */
#pragma once

#include "launcher/coordinator/term.h"

/* All do nothing on one machine. */
void admission_open(struct coordinator *coordinator);
void admission_tick(struct coordinator *coordinator);
void admission_close(struct coordinator *coordinator);

/* Tells a member that it is one. */
void admission_welcome(struct coordinator *coordinator, int member);
