#include "launcher/policy/roster.h"

#include <stdlib.h>
#include <string.h>

#include "launcher/base/support.h"

void roster_init(struct roster *roster, int most) {
    int room = most > 1 ? most + MOST_SPARES : 1;
    *roster = (struct roster){.most = most,
                              .room = room,
                              .members = allocate((size_t)room, sizeof(struct member)),
                              .claims = allocate((size_t)most, sizeof(int)),
                              .vacant = allocate((size_t)room, sizeof(int)),
                              .vacancies = room,
                              .order = allocate((size_t)room, sizeof(int))};
    for (int i = 0; i < most; i++)
        roster->claims[i] = -1;
    for (int i = 0; i < room; i++)
        roster->vacant[i] = room - 1 - i;
}

void roster_free(struct roster *roster) {
    free(roster->members);
    free(roster->claims);
    free(roster->vacant);
    free(roster->order);
    free(roster->holders);
}

int roster_join(struct roster *roster, const struct applicant *applicant) {
    if (applicant->node_rank != ANY_NODE_RANK && roster->claims[applicant->node_rank] >= 0)
        return ROSTER_TAKEN;
    if (roster->vacancies == 0)
        return ROSTER_FULL;
    int number = roster->vacant[--roster->vacancies];
    roster->members[number] = (struct member){.is = *applicant, .present = true};
    roster->present++;
    if (applicant->node_rank != ANY_NODE_RANK)
        roster->claims[applicant->node_rank] = number;
    return number;
}

void roster_leave(struct roster *roster, int number) {
    struct member *member = &roster->members[number];
    member->present = false;
    roster->present--;
    if (member->is.node_rank != ANY_NODE_RANK)
        roster->claims[member->is.node_rank] = -1;
    if (!member->taking_part)
        roster->vacant[roster->vacancies++] = number;
}

static bool is_unranked(const struct member *member) {
    return member->present && member->is.node_rank == ANY_NODE_RANK;
}

/* Lists all who are present, in the order of their ranks. */
static int line_up(const struct roster *roster, int *line) {
    int count = 0;
    line[count++] = 0;
    for (int node_rank = 0, unranked = 0; count < roster->present; node_rank++) {
        while (unranked < roster->room && !is_unranked(&roster->members[unranked]))
            unranked++;
        int number = node_rank < roster->most ? roster->claims[node_rank] : -1;
        if (number < 0 && unranked < roster->room)
            number = unranked++;
        if (number > 0)
            line[count++] = number;
    }
    return count;
}

/* The same list, without those who would be spares. */
static int choose(const struct roster *roster, int places, int *line) {
    int count = line_up(roster, line), veterans = 0, chosen = 1;
    for (int i = 1; i < count; i++)
        veterans += roster->members[line[i]].veteran;
    int open_places = places - 1 - veterans;
    for (int i = 1; i < count && chosen < places; i++)
        if (roster->members[line[i]].veteran || open_places-- > 0)
            line[chosen++] = line[i];
    return chosen;
}

int roster_capacity(const struct roster *roster, int places) {
    int *line = allocate((size_t)roster->room, sizeof *line), capacity = 0;
    for (int i = choose(roster, places, line) - 1; i >= 0; i--)
        capacity += roster->members[line[i]].is.most_workers;
    free(line);
    return capacity;
}

static void share_workers(struct roster *roster, int workers) {
    for (int place = 0; place < roster->count; place++) {
        struct member *member = &roster->members[roster->order[place]];
        member->workers = workers > 0 ? 0 : member->is.workers;
    }
    for (int before = 0; workers != before;) {
        before = workers;
        for (int place = 0; place < roster->count && workers > 0; place++) {
            struct member *member = &roster->members[roster->order[place]];
            bool has_room = member->workers < member->is.most_workers;
            member->workers += has_room;
            workers -= has_room;
        }
    }
}

/* mpirun may deal a machine's tasks out in turn with the others', and the coordinator, which comes
 * before all, may be any of its machine's tasks. */
static int find_machine(struct roster *roster, int place) {
    const struct applicant *member = &roster->members[roster->order[place]].is;
    int last = !member->leads_machine ? place - 1 : roster->members[0].is.leads_machine ? -1 : 0;
    for (; last >= 0; last--) {
        const struct member *earlier = &roster->members[roster->order[last]];
        if (strcmp(earlier->is.host, member->host) == 0)
            return earlier->machine;
    }
    return roster->machines++;
}

void roster_arrange(struct roster *roster, int places, int workers) {
    roster_dismiss(roster);
    roster->count = choose(roster, places, roster->order);
    share_workers(roster, workers);
    for (int number = 0; number < roster->room; number++)
        roster->members[number].veteran = false;
    for (int place = 0; place < roster->count; place++) {
        struct member *member = &roster->members[roster->order[place]];
        member->taking_part = member->veteran = true;
        member->place = place;
        member->first_rank = roster->world;
        member->machine = find_machine(roster, place);
        roster->world += member->workers;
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
