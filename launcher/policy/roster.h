/* Who is in the job, and which ranks each holds. Pure; joining and leaving take constant time.
 *
 * A member is one launcher: a machine, or under srun or mpirun perhaps one task of it. Member 0 is
 * the coordinator. Those that ask for a node rank keep their order, and the rest fill the gaps. */
#pragma once

#include "launcher/base/support.h"
#include "launcher/plan/placement.h"

enum { ROSTER_FULL = -1, ROSTER_TAKEN = -2 };

struct member {
    char host[HOST_BYTES];
    int node_rank; /* that it asked for */
    int workers;
    bool leads_machine; /* false for a machine's second and later tasks */
    void *peer;         /* the adapter's; NULL for the coordinator itself */
    bool present;

    /* In the current attempt: */
    bool taking_part;
    int place; /* among those that are */
    int first_rank, machine;
};

struct roster {
    int least, most;
    int present;
    struct member *members;
    int *claims; /* node rank -> member, or -1 */
    int *vacant; /* a stack of unused members */
    int vacancies;

    /* The current attempt: */
    int *order;   /* place -> member */
    int *holders; /* rank -> member */
    int count, world, machines;
};

void roster_init(struct roster *roster, int least, int most);
void roster_free(struct roster *roster);

/* Returns the member's number, ROSTER_FULL, or ROSTER_TAKEN if another has its node rank. */
int roster_join(struct roster *roster, const struct member *member);
void roster_leave(struct roster *roster, int member);

/* Gives ranks to all who are present. */
void roster_arrange(struct roster *roster);
/* The attempt is over. Only now can a member that left during it be replaced. */
void roster_dismiss(struct roster *roster);

/* "node ranks 1-2", or "2 more nodes" if some have not said which they are. */
void roster_describe_missing(const struct roster *roster, struct buffer *out);
