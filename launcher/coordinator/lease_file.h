/* The files coordinator.TERM in the run folder, each a line of JSON. None is ever removed, or a
 * slow candidate could take a term that is long past. Every function here waits for the disk, and
 * takes the folder's descriptor. */
#pragma once

#include <pthread.h>

#include "launcher/policy/lease.h"

/* The newest. Returns -1 if that cannot be read just now, and then only its term is set. */
int lease_read(int folder, struct lease *lease);
/* Takes `lease->term`. Returns -1 with errno set on failure, to EEXIST if another has taken it. */
int lease_make(int folder, const struct lease *lease);
/* The holder's heartbeat. With `may_restore`, a file that somebody has removed is made again. */
void lease_renew(int folder, const struct lease *lease, bool may_restore);
bool lease_is_superseded(int folder, uint64_t term);
/* Watches the lease for that long. */
bool lease_has_heartbeat(int folder, const struct lease *lease, int64_t patience_ns);
/* Takes the next term for the job's end. False if another has taken it. A disk that cannot take the
 * file is no obstacle, since it would keep a successor out too. */
bool lease_end(int folder, struct lease held);

/* A thread that renews the lease while its holder is busy taking office, which may copy large
 * files. Without it, the next candidate would find the lease stale, and be as slow in its turn. */
struct pulse {
    int folder, stop_fd;
    struct lease lease;
    pthread_t thread;
};

void pulse_start(struct pulse *pulse, int folder, const struct lease *lease);
/* The holder's `lease` gets the last beat. */
void pulse_stop(struct pulse *pulse, struct lease *lease);
