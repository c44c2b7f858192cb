/* Who is in the job, and which ranks each holds. Pure; joining and leaving take constant time.
 *
 * A member is one launcher: a machine, or under srun or mpirun perhaps one task of it. Member 0 is
 * the coordinator's own, and always holds rank 0. Those that ask for a node rank keep their order,
 * and the rest fill the gaps. A member that takes no part in an attempt is a spare. */
#pragma once

#include "launcher/base/support.h"
#include "launcher/plan/placement.h"

enum { ROSTER_FULL = -1, ROSTER_TAKEN = -2, MOST_SPARES = 256 };

/* What a launcher says of itself when it joins. */
struct applicant {
    uint64_t id; /* random, and the same for as long as the launcher lives */
    char host[HOST_BYTES];
    int32_t node_rank;
    int32_t workers, most_workers; /* unless the job is resized, and if it is */
    int32_t leads_machine;         /* false for a machine's second and later tasks */
    /* From follower_introduce: */
    int32_t next_attempt; /* the lowest number that it has not seen */
    int32_t is_proven;    /* it was in the job's first attempt, or has got going since */
};

struct member {
    struct applicant is;
    bool present;
    bool veteran; /* it took part in the last attempt, and so comes before a spare */

    /* In the current attempt: */
    bool taking_part;
    int place; /* among those that are */
    int first_rank, workers, machine;
};

struct roster {
    int most, room; /* node ranks, and members */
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

void roster_init(struct roster *roster, int most);
void roster_free(struct roster *roster);

/* Returns the member's number, ROSTER_FULL, or ROSTER_TAKEN if another has its node rank. */
int roster_join(struct roster *roster, const struct applicant *applicant);
void roster_leave(struct roster *roster, int member);

/* Gives ranks to at most `places` of those who are present. They share `workers` as evenly as they
 * can hold them, or with 0 each has its own number. */
void roster_arrange(struct roster *roster, int places, int workers);
/* The most workers that such an arrangement could have now. */
int roster_capacity(const struct roster *roster, int places);
/* The attempt is over. Only now can a member that left during it be replaced. */
void roster_dismiss(struct roster *roster);

static inline bool member_holds(const struct member *member, int rank) {
    return member->taking_part && rank >= member->first_rank &&
           rank - member->first_rank < member->workers;
}

/* "node ranks 1-2", or "2 more nodes" if some have not said which they are. */
void roster_describe_missing(const struct roster *roster, struct buffer *out);
