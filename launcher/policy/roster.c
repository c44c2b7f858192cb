#include "launcher/policy/roster.h"

#include <stdlib.h>
#include <string.h>

#include "launcher/base/support.h"

void roster_init(struct roster *roster, int least, int most) {
    size_t count = (size_t)most;
    *roster = (struct roster){.least = least,
                              .most = most,
                              .members = allocate(count, sizeof(struct member)),
                              .claims = allocate(count, sizeof(int)),
                              .vacant = allocate(count, sizeof(int)),
                              .vacancies = most,
                              .order = allocate(count, sizeof(int))};
    for (int i = 0; i < most; i++) {
        roster->claims[i] = -1;
        roster->vacant[i] = most - 1 - i;
    }
}

void roster_free(struct roster *roster) {
    free(roster->members);
    free(roster->claims);
    free(roster->vacant);
    free(roster->order);
    free(roster->holders);
}

int roster_join(struct roster *roster, const struct member *member) {
    if (member->node_rank != ANY_NODE_RANK && roster->claims[member->node_rank] >= 0)
        return ROSTER_TAKEN;
    if (roster->vacancies == 0)
        return ROSTER_FULL;
    int number = roster->vacant[--roster->vacancies];
    roster->members[number] = *member;
    roster->members[number].present = true;
    roster->present++;
    if (member->node_rank != ANY_NODE_RANK)
        roster->claims[member->node_rank] = number;
    return number;
}

void roster_leave(struct roster *roster, int number) {
    struct member *member = &roster->members[number];
    member->present = false;
    member->peer = NULL;
    roster->present--;
    if (member->node_rank != ANY_NODE_RANK)
        roster->claims[member->node_rank] = -1;
    if (!member->taking_part)
        roster->vacant[roster->vacancies++] = number;
}

static void seat(struct roster *roster, int number) {
    struct member *member = &roster->members[number];
    roster->machines += member->leads_machine;
    member->taking_part = true;
    member->place = roster->count;
    member->first_rank = roster->world;
    member->machine = roster->machines - 1;
    /* mpirun may deal a machine's tasks out in turn with the others'. */
    for (int place = roster->count - 1; !member->leads_machine && place >= 0; place--) {
        const struct member *earlier = &roster->members[roster->order[place]];
        if (strcmp(earlier->host, member->host) == 0) {
            member->machine = earlier->machine;
            break;
        }
    }
    roster->order[roster->count++] = number;
    roster->world += member->workers;
}

static bool is_unranked(const struct member *member) {
    return member->present && member->node_rank == ANY_NODE_RANK;
}

void roster_arrange(struct roster *roster) {
    roster_dismiss(roster);
    for (int node_rank = 0, unranked = 0; node_rank < roster->most; node_rank++) {
        while (unranked < roster->most && !is_unranked(&roster->members[unranked]))
            unranked++;
        if (roster->claims[node_rank] >= 0)
            seat(roster, roster->claims[node_rank]);
        else if (unranked < roster->most)
            seat(roster, unranked++);
    }
    free(roster->holders);
    roster->holders = allocate((size_t)roster->world, sizeof(int));
    for (int place = 0, rank = 0; place < roster->count; place++)
        for (int i = 0; i < roster->members[roster->order[place]].workers; i++)
            roster->holders[rank++] = roster->order[place];
}

void roster_dismiss(struct roster *roster) {
    for (int place = 0; place < roster->count; place++) {
        struct member *member = &roster->members[roster->order[place]];
        member->taking_part = false;
        if (!member->present)
            roster->vacant[roster->vacancies++] = roster->order[place];
    }
    roster->count = roster->world = roster->machines = 0;
}

void roster_describe_missing(const struct roster *roster, struct buffer *out) {
    bool *unclaimed = allocate((size_t)roster->most, sizeof *unclaimed);
    int missing = roster->most - roster->present, claimed = 0;
    for (int node_rank = 0; node_rank < roster->most; node_rank++) {
        unclaimed[node_rank] = roster->claims[node_rank] < 0;
        claimed += !unclaimed[node_rank];
    }
    if (claimed == roster->present) {
        buffer_puts(out, "node ");
        append_ranks(out, unclaimed, roster->most);
    } else {
        buffer_printf(out, "%d more node%s", missing, plural((uint64_t)missing));
    }
    free(unclaimed);
}
