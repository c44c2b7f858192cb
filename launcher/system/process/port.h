/* MASTER_PORT. Rank 0 binds it much later, so it cannot be held open for it; instead a claim keeps
 * other accel jobs on this machine from choosing it meanwhile. */
#pragma once

struct port {
    int number;
    int claim_fd;
};

/* `wanted` is 0 for any. Returns -1 with errno set on failure. */
int port_claim(struct port *port, int wanted);
void port_release(struct port *port);
