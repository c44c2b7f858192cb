/* The files coordinator.TERM in the run folder, each a line of JSON. None is ever removed, or a
 * slow candidate could take a term that is long past. Every function here waits for the disk, and
 * takes the folder's descriptor. */
#pragma once

#include "launcher/policy/lease.h"

/* The newest. Returns -1 if that cannot be read just now, and then only its term is set. */
int lease_read(int folder, struct lease *lease);
/* Takes `lease->term`. Returns -1 with errno set on failure, to EEXIST if another has taken it. */
int lease_make(int folder, const struct lease *lease);
/* The holder's heartbeat. With `may_restore`, a file that somebody has removed is made again. */
void lease_renew(int folder, const struct lease *lease, bool may_restore);
bool lease_is_superseded(int folder, uint64_t term);
